"""What the coordinator knows of one shard, and of the process that serves it now."""

import socket

from envloom.server.coordinator.events import Link
from envloom.shared import system
from envloom.shared.memory.doorbell import Doorbells
from envloom.shared.protocol import messages


class ShardState:
    """This is one shard's place in the pool, which outlives the processes that fill it."""

    def __init__(self, index: int, envs: range) -> None:
        self.index, self.envs = index, envs
        self.bells = Doorbells.create()
        # Its standby sleeps on the second until it is sent a link, or the coordinator has ended.
        self.waker, self.sleeper = socket.socketpair()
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
