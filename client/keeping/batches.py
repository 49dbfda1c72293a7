"""Batches that read a slot's rows when asked, and get a copy of them before the slot is reused."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from sys import getrefcount
from types import MappingProxyType
from typing import cast

import numpy as np

from envloom.client.batch import Batch
from envloom.client.frames import Frame, InfoBlobs, OwnedFrame
from envloom.client.keeping.views import SMALL_BYTES, Habits, Lost, Views, lock
from envloom.shared.memory.fields import Values


class HandedFrame(Frame):
    """A batch's frame. Each field is taken from the source when it is first read."""

    def __init__(self, source: Frame, views: Views) -> None:
        super().__init__(source.layout, source.discovered, source.size)
        self.source, self.views = source, views
        spec = self.layout.spec
        # By env. Mostly that is by row too.
        self.taken: dict[str, Values] = {} if spec.agents or spec.reward_shape else self.rows
        self._large: dict[str, np.ndarray] = {}  # the source's arrays of those that are views

    def per_row(self, name: str) -> Values:
        # A small step reads several fields, so this takes no lock, and calls no more Python code.
        if name in self.rows:
            return self.rows[name]
        if copier := self.copiers.get(name):
            rows = copier()
            if self.copiers:  # else another thread has let the slot go meanwhile
                return self.rows.setdefault(name, rows)
        elif name in self._large:
            with lock:
                if name in self._large and name not in self.rows:
                    rows = self.rows[name] = self.views.hand_out(name, self._large[name])
                    return rows
        return super().per_row(name)

    def copy_of(self, name: str) -> Values:
        if name not in self.rows and (copier := self.copiers.get(name)):
            rows = copier()
            if self.copiers:
                return rows
        return super().copy_of(name)

    def per_env(self, name: str) -> Values:
        with lock:
            if name not in self.taken:
                self.taken[name] = self._take(name)
            return self.taken[name]

    def _take(self, name: str) -> Values:
        values = self.source.per_env(name)
        if not self.source.is_shared:
            return values
        if not isinstance(values, np.ndarray):
            return list(values)
        may_write = not self.layout.slot_fields[name].readonly
        if self.taken is self.rows and may_write and values.nbytes > SMALL_BYTES:
            self._large[name] = values
        elif self.taken is self.rows:
            self.copiers[name] = values.copy
        return self.views.hand_out(name, values, may_write=may_write)

    def info_blobs(self, kind: str) -> InfoBlobs:
        with lock:
            return self.source.info_blobs(kind)

    def is_quiet(self) -> bool:
        return self.source.is_quiet()

    def copy(self, given: Mapping[str, Values] = MappingProxyType({})) -> OwnedFrame:
        with lock:  # with what the learner has written to the fields that it took
            owned = self.source.copy({name: x.copy() for name, x in self.taken.items()} | {**given})
        owned.timelines_by_id, owned.steps_taken = self.timelines_by_id, copy(self.steps_taken)
        return owned

    def leave_the_slot(self) -> None:
        """Copy all that has not been taken. Call this under ``lock``."""
        if self.rows is not self.taken:
            self.rows.clear()
        self.views.drop_unheld(self.taken)
        owned = self.source.copy(self.taken)
        self.copiers.clear()
        self._large.clear()
        self.source, self.discovered = owned, owned.discovered

    def lose_the_slot(self) -> None:
        if self.source.is_shared:
            self.copiers.clear()
            self._large, self.source = {}, cast(Frame, Lost())

    def forget(self) -> None:
        """Make ready for the slot's next batch, since nothing holds the last one."""
        self.rows.clear()
        self.taken.clear()
        self.decoded.clear()


class Handout:
    """The batches that show one source, one after another."""

    def __init__(
        self,
        source: Frame,
        habits: Habits,
        kind: Callable[[Frame, Views], HandedFrame] = HandedFrame,
    ) -> None:
        self.source, self._views, self._kind = source, Views(habits), kind
        self.frame = kind(source, self._views)
        self._alone = self._when_alone = getrefcount(self.frame)

    def batch(self, timelines: np.ndarray | None = None) -> Batch:
        frame = self.frame
        frame.timelines_by_id, frame.steps_taken = timelines, None
        return Batch(frame)

    def take_back(self) -> None:
        """Call this before the source's rows are written. It may be interrupted, and repeated."""
        # One frame serves batch after batch, since a new one and a weak reference to it would
        # cost a small step a twentieth of its time. A count that is too high only costs a copy.
        if getrefcount(self.frame) > self._alone or self._views.out:
            self._take_back_slowly()
        else:
            self.frame.forget()

    def _take_back_slowly(self) -> None:
        with lock:
            if getrefcount(self.frame) > self._alone:
                self._alone = 0  # should an interrupt come, the frame still counts as held
                self.frame.leave_the_slot()
                self.frame = self._kind(self.source, self._views)
                self._alone = self._when_alone
            else:
                self.frame.forget()
            self._views.take_back()
