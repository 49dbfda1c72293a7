"""What the coordinator knows of one shard, and of the process that serves it now."""

import contextlib
import socket
from dataclasses import dataclass, field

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


@dataclass
class Process:
    link: Link
    parent: int  # which it dies with: its template, or the coordinator if it has outlived that
    ready: bool = False
    leaving: bool = False
    began_near_cap: bool = False
    paused: messages.Paused | None = None  # it waits for an answer to this


@dataclass
class ShardState:
    """One shard's place in the pool, which outlives the processes that fill it."""

    index: int
    envs: range
    bells: Doorbells = field(default_factory=Doorbells.create)
    stack_file: int = field(default_factory=lambda: system.scratch_file("envloom-stack"))
    process: Process | None = None
    generation: int = 0
    deaths_unready: int = 0
    wake: Wake = field(default_factory=Wake)
    no_standby: str | None = None  # why it has none
    _lost: set[tuple[int, int]] = field(default_factory=set)  # envs and episodes, counted already

    def drop_process(self) -> Process:
        process, self.process = self.process, None
        assert process is not None
        process.link.close()
        return process

    def tell(self, message: messages.Message) -> None:
        if self.process:
            self.process.link.send(message)

    @property
    def paused(self) -> messages.Paused | None:
        return self.process.paused if self.process else None

    def answer_pause(self, message: messages.Message) -> None:
        if self.process and self.process.paused:
            self.process.paused = None
            self.tell(message)

    def newly_lost(self, recovery: messages.Recovery, episodes: memoryview) -> set[int]:
        """An episode that two deaths in a row have lost counts once."""
        lost = {(i, episodes[i]) for i in recovery.lost}
        newly, self._lost = {i for i, _ in lost - self._lost}, lost
        return newly
