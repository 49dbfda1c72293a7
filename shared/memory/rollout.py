"""How a learner and its workers meet for a rollout.

The learner leaves an ``Order`` in each worker's mailbox, and raises the ROLLOUT word. The worker
then gives itself one ordinary STEP command after another, so that faults, the journal and standbys
know nothing of rollouts. It raises ROLLED when it has ended, with its ``Outcome`` in its mailbox.
"""

from __future__ import annotations

import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from envloom.shared import limits, system
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import Reply
from envloom.shared.memory.segment import map_segment

MAX_ROLLOUT_BYTES = 1 << 40


class Actor(Protocol):
    """Chooses one worker's actions and records its rows. It lasts from rollout to rollout."""

    def begin(self, order: Order) -> None:
        """Also in the middle of a rollout, in a worker that replaces another."""

    def record(self, step: int, slot: int) -> None:
        """What that step of the rollout led to, which is in ``slot``."""

    def act(self, step: int, slot: int) -> None:
        """Write the actions for the rows in ``slot``."""


class Order(NamedTuple):
    # The learner supplies the actor, since a policy takes a `Batch`, which is the client's.
    make_actor: Callable[[Buffers, int, RolloutMemory], Actor]
    lease: range  # the workers that take part
    first_step: int  # this worker's count of steps when the rollout began
    steps: int
    details: Any  # for the actor


class Outcome(NamedTuple):
    extras: tuple[tuple[str, str, tuple[int, ...]], ...] = ()  # each one's name, dtype and shape
    failure: Reply | None = None


class Stretches(NamedTuple):
    """One lease's parts of the file. A rollout need not overwrite the arrays of the one before."""

    policy: range
    chunk: range
    first_arrays: range
    second_arrays: range


_STRETCHES = len(Stretches._fields)


class RolloutMemory:
    """A server's sparse file, in which each lease has stretches that grow and never shrink."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._mapped: dict[int, np.ndarray] = {}

    @staticmethod
    def stretches(lease: range) -> Stretches:
        """Where a lease's stretches lie. The learner decides that, and tells the workers."""
        start = lease.start * _STRETCHES * MAX_ROLLOUT_BYTES
        size = min(MAX_ROLLOUT_BYTES, max(limits.largest_file() - start, 0) // _STRETCHES)
        size -= size % mmap.ALLOCATIONGRANULARITY
        places = (start + k * size for k in range(_STRETCHES))
        return Stretches(*(range(place, place + size) for place in places))

    def mapped(self, stretch: range) -> int:
        """How many of a stretch's bytes this process has taken."""
        return len(self._mapped.get(stretch.start, ()))

    def take(self, stretch: range, size: int) -> np.ndarray:
        """The first ``size`` bytes of a stretch. Raises MemoryError if they do not fit."""
        if size > self.mapped(stretch):
            require_memory(size, held=os.fstat(self._descriptor).st_blocks * 512)
            if size > len(stretch) or stretch.start + size > limits.largest_file():
                needed = stretch.start + _STRETCHES * (size + mmap.ALLOCATIONGRANULARITY)
                raise MemoryError(f"this rollout needs `ulimit -f` to allow {needed:,} bytes")
            system.grow(self._descriptor, stretch.start + size)
            self._mapped[stretch.start] = map_segment(self._descriptor, stretch.start, size)
        return self._mapped[stretch.start][:size]


def require_memory(size: int, held: int = 0) -> None:
    room = min(system.available_memory() + held, MAX_ROLLOUT_BYTES)
    if size > room:
        raise MemoryError(
            f"this rollout needs {size:,} bytes ({size / 2**30:,.1f} GiB) of memory, and "
            f"{room:,} are free. Take fewer steps at a time, or let go of the rollout before."
        )
