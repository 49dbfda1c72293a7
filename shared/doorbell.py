"""Doorbells: how one process waits until another has changed a word in shared memory."""

from __future__ import annotations

import os
from dataclasses import dataclass
from os import read, sched_yield
from time import perf_counter_ns

from envloom.shared import kernel
from envloom.shared.control import RING

SPIN_NS = 100_000


@dataclass(frozen=True)
class Doorbells:
    """One worker's two bells, as the coordinator holds them.

    The way back is a pipe. Only the server's processes can write to it, so a learner that is
    blocked on it reads an end of file when the server dies, with no second thing to watch.
    """

    go_wait: int
    go_ring: int
    done_wait: int
    done_ring: int

    @classmethod
    def create(cls) -> Doorbells:
        bells = cls(*kernel.counter_pair(), *os.pipe())
        os.set_blocking(bells.done_ring, False)
        return bells


def ring(bell: int) -> None:
    try:  # noqa: SIM105
        os.write(bell, RING)
    except BlockingIOError:  # full of rings already
        pass


class Waiter:
    """Waits for a ring. It spins first, but only while recent waits were short enough to pay."""

    def __init__(self, bell: int, word: memoryview) -> None:
        self._bell, self._word = bell, word
        self._spins = False

    def wait(self, target: int) -> bool:
        """False if every ringer has gone. A ring does not prove that ``target`` is reached."""
        began = perf_counter_ns()
        if self._spins:
            word, deadline = self._word, began + SPIN_NS
            while word[0] < target and perf_counter_ns() < deadline:
                sched_yield()
        rung = read(self._bell, 4096)
        self._spins = perf_counter_ns() - began < SPIN_NS
        return bool(rung)
