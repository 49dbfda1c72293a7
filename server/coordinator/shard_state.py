"""What the coordinator knows of one shard, and of the process that serves it now."""

import contextlib
import socket

from envloom.server.coordinator.events import Link
from envloom.shared import system
from envloom.shared.memory.doorbell import Doorbells
from envloom.shared.protocol import messages


class Wake:
    """The socket on which a shard's standby sleeps. It ends when the coordinator does."""

    def __init__(self) -> None:
        self._ours, self.theirs = socket.socketpair()

    def send(self, link: socket.socket) -> None:
        socket.send_fds(self._ours, [b"!"], [link.fileno()])

    def clear(self) -> None:
        """A standby may have died before it took its link."""
        with contextlib.suppress(BlockingIOError):
            self.theirs.recv(1, socket.MSG_DONTWAIT)


class ShardState:
    """This is one shard's place in the pool, which outlives the processes that fill it."""

    def __init__(self, index: int, envs: range) -> None:
        self.index, self.envs = index, envs
        self.bells, self.wake = Doorbells.create(), Wake()
        self.stack_file = system.scratch_file("envloom-stack")
        self.generation = self.deaths_unready = 0
        self.no_standby: str | None = None  # why it has none
        self._lost: set[tuple[int, int]] = set()  # envs and episodes, counted already

    def take_process(self, link: Link, parent: int) -> None:
        """It dies with ``parent``: its template, or the coordinator if it has outlived that."""
        self.link, self.parent = link, parent
        self.ready = self.leaving = self.began_near_cap = False
        self.paused: messages.Paused | None = None  # it waits for an answer to this

    def answer_pause(self, message: messages.Message) -> None:
        if self.paused:
            self.paused = None
            self.link.send(message)

    def newly_lost(self, recovery: messages.Recovery, episodes: memoryview) -> set[int]:
        """An episode that two deaths in a row have lost counts once."""
        lost = {(i, episodes[i]) for i in recovery.lost}
        newly, self._lost = {i for i, _ in lost - self._lost}, lost
        return newly
