"""An async pool's template. It forks each worker, and ends all that a dead one has started."""

import contextlib
import gc
import os
import signal
import socket
import struct
import traceback
from typing import NoReturn

from setproctitle import setproctitle

from envloom.server import exiting
from envloom.server.asynchronous.worker import AsyncWorker, Inheritance, Words, join_the_template
from envloom.server.logs import forward_records
from envloom.server.processes import close_all_but, end_children, kill_group
from envloom.server.tracebacks import DUMP_SIGNAL
from envloom.server.worker.template import preload
from envloom.shared import errors, system
from envloom.shared.asynchronous.folders import Folders, remove
from envloom.shared.memory.control import PID, Control
from envloom.shared.protocol.channel import Channel, readable
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.protocol.messages import Died, Done, Error, Message, Spawn
from envloom.shared.system.lineage import signal_reader, unblock_signals
from envloom.shared.system.mappings import shared_mappings
from envloom.shared.system.memory_cap import reap_with_peak
from envloom.shared.system.mounts import can_mount_privately

_ORDER = struct.Struct("QQ")
_LOOK_SECONDS = 0.01
_BLOCKED = signal.SIGCHLD, signal.SIGTERM  # the coordinator ends the template in good order


def run_template(
    launch: ResolvedLaunch, words: Control, folders: Folders, logs: int, line: socket.socket
) -> None:
    """Under ``start_method="spawn"`` it imports nothing, and each worker does that for itself."""
    setproctitle(f"envloom template [{launch.name}]")
    channel, builder = Channel(line), None
    close_all_but(kept := {logs, channel.fileno()})
    exiting.disown_inherited()
    forward_records(launch, logs)
    can_mount = launch.recipe.workdir and can_mount_privately(folders.envs)
    if launch.options.start_method != "spawn":
        if not (loaded := preload(launch, channel, kept)):
            return
        builder = loaded[0]
    system.adopt_orphans()
    system.die_with_parent(False)  # from here on it watches the channel, and cleans up first
    signal.signal(DUMP_SIGNAL, signal.SIG_DFL)
    shared = system.open_descriptors() - {channel.fileno()}, set(shared_mappings())
    rows = Words.of(words.notices), Words.of(words.progress), Words.of(words.step_ns)
    inheritance = Inheritance(launch, builder, rows, folders, can_mount, *shared)
    template = _Template(inheritance, words, channel)
    try:
        template.serve()
        exiting.run_finalizers()
    except EOFError:  # the coordinator has died
        end_children()
        remove(folders.root)
    finally:
        end_children()


class _Template:
    def __init__(self, inheritance: Inheritance, words: Control, channel: Channel) -> None:
        self._inheritance, self._channel = inheritance, channel
        self._pids = words.notices[:, PID]
        self._pid, self._of_imports = os.getpid(), set(system.own_children())
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._wakeup = signal_reader(_BLOCKED)
        self._spare: tuple[int, socket.socket] | None = None  # a worker that has no env yet

    def serve(self) -> None:
        """Returns when it is told to leave."""
        self._channel.send(Done())
        # A harmless thread that an import has left may take a SIGCHLD, which then wakes nobody.
        pause = _LOOK_SECONDS if len(system.thread_names()) > 1 else None
        while True:
            ready = readable([self._channel.fileno(), self._wakeup], pause)
            if self._wakeup in ready:
                os.read(self._wakeup, 4096)
            if self._wakeup in ready or pause:
                self._reap()
            if self._channel.fileno() in ready:
                self._channel.fill()
                while message := self._channel.take():
                    if not isinstance(message, Spawn):
                        return
                    self._start_worker(message)

    def _start_worker(self, request: Spawn) -> None:
        """Hands the request to the spare, and forks the next while that builds its env."""
        answer: Message = Done()
        try:
            try:
                self._hand_over(request)
            except ConnectionError:  # something has killed it
                self._hand_over(request)
        except OSError as error:
            answer = Error.of(errors.StartError(f"cannot fork: {error}. {errors.ROOM_TO_FORK}"))
        os.close(request.fds[0])
        answer.id = request.id
        self._channel.send(answer)
        with contextlib.suppress(OSError):  # the next request will tell
            self._spare = self._fork_spare([])

    def _hand_over(self, request: Spawn) -> None:
        (pid, line), self._spare = self._spare or self._fork_spare(request.fds), None
        with line:  # the request's id is also the number of the new process
            order = _ORDER.pack(request.worker, request.id)
            socket.send_fds(line, [order], request.fds, system.NO_SIGPIPE)
        self._pids[request.worker] = pid

    def _fork_spare(self, unwanted: list[int]) -> tuple[int, socket.socket]:
        ours, theirs = socket.socketpair()
        with theirs:
            gc.freeze()
            if not (pid := os.fork()):
                self._work(theirs, [*unwanted, ours.detach(), self._wakeup])
        return pid, ours

    def _work(self, line: socket.socket, unwanted: list[int]) -> NoReturn:
        """It does less than ``processes.fork``, since each page that it touches costs each env."""
        try:
            join_the_template(self._pid)
            unblock_signals()
            self._channel.close()
            for descriptor in unwanted:
                os.close(descriptor)
            exiting.disown_inherited()
            line.settimeout(None)
            order, descriptors, _, _ = socket.recv_fds(line, _ORDER.size, 1)
            if order:
                # The link takes the line's number, and so its socket object.
                os.dup2(descriptors[0], line.fileno(), inheritable=False)
                os.close(descriptors[0])
                AsyncWorker(self._inheritance, line, *_ORDER.unpack(order)).serve()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        deaths = []
        with contextlib.suppress(ChildProcessError):
            while pid := system.ended_child():
                if is_worker := pid in self._pids:
                    kill_group(pid)  # until it is reaped, its group cannot be a stranger's
                code, peak = reap_with_peak(pid)
                deaths += [Died(pid, code, peak)] * is_worker
        if deaths:
            known, dead = {*self._pids.tolist(), *self._of_imports}, {x.pid for x in deaths}
            spare = self._spare and self._spare[0]

            def is_in_use(pid: int) -> bool:  # a new branch bears its source's mark, then its own
                if pid in known or pid == spare:
                    return True
                owner = system.owner_of(pid)
                return pid in self._pids or bool(owner and owner not in dead and owner in known)

            end_children(is_in_use)
        for death in deaths:
            self._channel.send(death)
