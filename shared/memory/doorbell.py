"""How one process waits until another has changed a word in shared memory.

Waking a sleeping core costs more than a small step, so a waiter polls first, and yields its core
between two looks. If the word does not come soon, it sleeps at a doorbell.

    publisher                            waiter
    write the data                       poll the word; if it does not come:
    order()                                  set the flag "asleep"
    write the word                           fence()
    fence()                                  look at the word again, and read the bell
    if the flag is set, ring             order(), once it has seen the word
                                         read the data

``order`` on both sides means that whoever sees the word sees the data. ``fence`` on both sides
means that the publisher sees the flag or the waiter sees the word, so nobody sleeps through it.
A ring only ends a sleep, and proves nothing: it may be left from an earlier command. The same
pair of calls protects a slot that is used again, since each side has read it before it publishes
its next word. x86 lets only a read pass a write, so there ``order`` is None. Elsewhere it is
``fence``.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from envloom.shared import speedups, system
from envloom.shared.speedups import poll_word

RING = (1).to_bytes(8, "little")
POLL_NS = 1_000_000  # longer than a small policy takes to answer
_LONGEST_PAUSE, _MOST_POLLS = 255, 8
_WAYS_GIVEN = 3  # since the learner's waking, or a time slice's end, may hand the core back
_poll_any = speedups.IN_PYTHON["poll_word"]  # for what only reads as a word

fence = speedups.fence
order = None if system.ORDERS_MEMORY else fence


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
        os.set_blocking(bells.done_wait, False)
        return bells


def ring(bell: int) -> None:
    try:  # noqa: SIM105
        system.own_writes[0] += os.write(bell, RING)
    except (BlockingIOError, BrokenPipeError):  # full of rings already, or nobody is left
        pass


def give_way() -> None:
    """Let whatever this process has just taken the core from go on first.

    That is the learner, which would be held up within ``send``, or a worker with an earlier step.
    Two steps that share a core end together, and leave it idle while the learner answers both.
    """
    for _ in range(_WAYS_GIVEN):
        os.sched_yield()


class Poller:
    """Each poll that runs out doubles the pause before the next.

    It was burnt for nothing, or it yielded to a thread that kept the core, as torch's do. A sleeper
    would have had the core back at once. But a poll goes on for a while if ``is_mid_step``: the
    word cannot come before the slowest worker is done, and two sleepers may wake on one core.
    """

    def __init__(self, is_mid_step: Callable[[], bool] = lambda: False) -> None:
        self._is_mid_step = is_mid_step
        self._penalty = 0  # the length of the next pause, in waits
        self._pause = 0

    def poll(self, word: memoryview, past: int) -> bool:
        """Whether the word rose above ``past`` in time."""
        if self._pause:
            self._pause -= 1
            return False
        poll = poll_word if type(word) is memoryview else _poll_any
        if poll(word, past, POLL_NS) or self._polls_on(partial(poll, word, past, POLL_NS)):
            if self._penalty:
                self._penalty -= 1 + self._penalty // 16
            return True
        self._pause = self._penalty
        self._penalty = min(2 * self._penalty + 1, _LONGEST_PAUSE)
        return False

    def _polls_on(self, poll: Callable[[], bool]) -> bool:
        for polls in range(_MOST_POLLS):
            if not self._is_mid_step():  # the learner has yet to have its time to answer
                return polls > 0 and poll()
            if poll():
                return True
        return False
