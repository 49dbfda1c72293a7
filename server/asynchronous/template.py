"""An async pool's template. It keeps a spare worker, so that no new env waits for a fork."""

import contextlib
import os
import signal
import socket
import struct
from typing import Any

from envloom.server.asynchronous.worker import AsyncWorker, Inheritance, Words
from envloom.server.tracebacks import DUMP_SIGNAL
from envloom.server.worker.template import Template
from envloom.shared import system
from envloom.shared.asynchronous.folders import Folders, remove
from envloom.shared.protocol.messages import Spawn
from envloom.shared.system.mappings import shared_mappings
from envloom.shared.system.mounts import can_mount_privately

_ORDER = struct.Struct("QQ")  # a worker's row, and the number of its process


class AsyncTemplate(Template):
    def __init__(self, *args: Any, folders: Folders) -> None:
        super().__init__(*args)
        self._folders = folders
        self._can_mount = self._launch.recipe.workdir and can_mount_privately(folders.envs)
        self._spare: tuple[int, socket.socket] | None = None  # a worker that has no env yet

    def run(self, logs: int, inherited: set[int]) -> None:
        try:
            super().run(logs, inherited)
        except EOFError:  # the coordinator has died
            remove(self._folders.root)

    def _prepare(self) -> None:
        signal.signal(DUMP_SIGNAL, signal.SIG_DFL)
        words = self._control
        rows = Words.of(words.notices), Words.of(words.progress), Words.of(words.step_ns)
        shared = system.open_descriptors() - {self._channel.fileno()}, set(shared_mappings())
        given = self._launch, self._builder, rows, self._folders, self._can_mount
        self._inheritance = Inheritance(*given, *shared)

    def _answer(self, request: Spawn) -> None:
        super()._answer(request)
        with contextlib.suppress(OSError):  # the next request will tell
            self._spare = self._fork_spare([])

    def _start_worker(self, request: Spawn) -> int:
        with contextlib.suppress(ConnectionError):  # something has killed the spare
            return self._hand_over(request)
        return self._hand_over(request)

    def _hand_over(self, request: Spawn) -> int:
        (pid, line), self._spare = self._spare or self._fork_spare(request.fds), None
        self._spared.discard(pid)
        with line:
            order = _ORDER.pack(request.worker, request.id)
            socket.send_fds(line, [order], request.fds, system.NO_SIGPIPE)
        return pid

    def _fork_spare(self, unwanted: list[int]) -> tuple[int, socket.socket]:
        def work(line: socket.socket) -> None:
            for descriptor in (*unwanted, ours.detach()):
                os.close(descriptor)
            order, descriptors, _, _ = socket.recv_fds(line, _ORDER.size, 1)
            if order:  # the link takes the line's number, and so its socket object
                system.move_descriptor(descriptors[0], line.fileno())
                AsyncWorker(self._inheritance, line, *_ORDER.unpack(order)).serve()

        ours, theirs = socket.socketpair()
        with theirs:
            self._spared.add(pid := self._fork(theirs.fileno(), work))
        return pid, ours
