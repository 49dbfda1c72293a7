"""All that one pool has handed out of its shared memory."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Mapping

import numpy as np

from envloom.client.frames import Frame
from envloom.client.keeping.batches import Handout
from envloom.client.keeping.rollouts import RolloutBuffer, Spares
from envloom.client.keeping.views import Habits, lock

_MAX_HANDOUTS = 4096
_keepers: weakref.WeakSet[Keeper] = weakref.WeakSet()


class Keeper:
    """Hands out a pool's batches and rollouts, and takes each back before it is overwritten."""

    def __init__(self, *, copies: bool) -> None:
        self._habits = Habits(copies=copies)
        self._handouts: dict[Frame, Handout] = {}  # of the frames that serve many batches
        self.latest: list[dict[int, Handout]] = [{}, {}]  # by slot and worker
        of_rollouts = Habits(copies=copies)
        self._buffers = [RolloutBuffer(of_rollouts), RolloutBuffer(of_rollouts)]
        self._last_buffer = 0
        self.spares = Spares()
        _keepers.add(self)

    def handout(self, source: Frame, places: Iterable[tuple[int, int]]) -> Handout:
        """``places`` has the slot and the worker of each part of the source."""
        handout = self._handouts.get(source) or Handout(source, self._habits)
        if source.is_shared:
            if len(self._handouts) >= _MAX_HANDOUTS:
                self._handouts.clear()
            self._handouts[source] = handout
        for slot, worker in places:
            self.latest[slot][worker] = handout
        return handout

    def free_slot(self, slot: int, worker: int) -> None:
        if handout := self.latest[slot].get(worker):
            handout.take_back()
            self.latest[slot].pop(worker, None)

    def free_slots(self) -> None:
        for handouts in self.latest:
            for handout in list(handouts.values()):
                handout.take_back()

    def free_a_buffer(self) -> int:
        """Choose where the next rollout goes.

        ``rollout = pool.rollout(...)`` holds the last one during the call, and so alternates. A
        learner that holds none needs the memory of just one.
        """
        self._last_buffer ^= self._buffers[self._last_buffer].is_held()
        self._buffers[self._last_buffer].take_back()
        return self._last_buffer

    def rollout_arrays(self, shared: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        return self._buffers[self._last_buffer].hand_out(shared)

    def free_buffers(self) -> None:
        for buffer in self._buffers:
            buffer.take_back()

    def give_up(self) -> None:
        """Refuse to read what has not been copied, since it will be another learner's."""
        for handouts in self.latest:
            for handout in handouts.values():
                handout.frame.lose_the_slot()
            handouts.clear()
        for buffer in self._buffers:
            buffer.lose()


def _before_a_fork() -> None:
    """A child, such as a data loader's worker, would share the pages and see them change."""
    lock.acquire()
    for keeper in list(_keepers):
        keeper.free_slots()
        keeper.free_buffers()


os.register_at_fork(
    before=_before_a_fork, after_in_parent=lock.release, after_in_child=lock.release
)
