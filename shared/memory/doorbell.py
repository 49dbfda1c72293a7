"""Doorbells: how one process waits until another has changed a word in shared memory."""

from __future__ import annotations

import os
from dataclasses import dataclass
from os import sched_yield
from time import perf_counter_ns

from envloom.shared import system
from envloom.shared.memory.control import RING

SPIN_NS = 100_000
_LONGEST_PAUSE = 255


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
        bells = cls(*system.counter_pair(), *os.pipe())
        os.set_blocking(bells.done_ring, False)
        return bells


def ring(bell: int) -> None:
    try:  # noqa: SIM105
        os.write(bell, RING)
    except BlockingIOError:  # full of rings already
        pass


def has_spare_core(workers: int) -> bool:
    """If not, a spinner would keep the process that it waits for from running."""
    return workers < system.usable_cores()


class Spinner:
    """Waking a sleeping core costs tens of microseconds, so a short wait is best spun out.

    A spin that runs out has burnt time for nothing, so each one doubles the pause before the next.
    """

    def __init__(self, word: memoryview) -> None:
        self._word = word
        self._penalty = 0  # the length of the next pause, in waits
        self._pause = 0

    def spin(self, target: int) -> None:
        word = self._word
        if self._pause:
            self._pause -= 1
        elif word[0] < target:
            deadline = perf_counter_ns() + SPIN_NS
            while word[0] < target and perf_counter_ns() < deadline:
                sched_yield()
            if perf_counter_ns() < deadline:
                self._penalty //= 2
            else:
                self._pause = self._penalty
                self._penalty = min(2 * self._penalty + 1, _LONGEST_PAUSE)
