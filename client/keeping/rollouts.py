"""Rollouts that read their shared arrays when asked, and get copies before those are reused."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Mapping
from typing import cast

import numpy as np

from envloom.client.keeping.views import SMALL_BYTES, Habits, Lost, Views, Window, lock


class HandedArrays(Mapping[str, np.ndarray]):
    """A rollout's arrays. Each is taken from shared memory when it is first read."""

    def __init__(self, shared: Mapping[str, np.ndarray], views: Views) -> None:
        self._names, self._shared, self._views = list(shared), shared, views
        self._taken: dict[str, np.ndarray] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> np.ndarray:
        with lock:
            if name not in self._taken:
                self._taken[name] = self._views.hand_out(name, self._shared[name])
            return self._taken[name]

    def leave_the_buffer(self) -> None:
        """Copy all that has not been taken. Call this under ``lock``."""
        self._views.drop_unheld(self._taken)
        for name in self._shared.keys() - self._taken.keys():
            self._taken[name] = self._shared[name].copy()
        self._shared = {}

    def lose_the_buffer(self) -> None:
        self._shared = cast(Mapping[str, np.ndarray], Lost())


class RolloutBuffer:
    """One of the two places for a rollout's arrays, and what was last handed out of it."""

    def __init__(self, habits: Habits) -> None:
        self._views = Views(habits)
        self._handed: weakref.ref[HandedArrays] | None = None

    def hand_out(self, shared: Mapping[str, np.ndarray]) -> HandedArrays:
        arrays = HandedArrays(shared, self._views)
        self._handed = weakref.ref(arrays)
        return arrays

    def is_held(self) -> bool:
        return (self._handed is not None and self._handed() is not None) or self._views.are_held()

    def lose(self) -> None:
        if self._handed and (arrays := self._handed()) is not None:
            arrays.lose_the_buffer()
        self._handed = None

    def take_back(self) -> None:
        """Call this before the buffer is written. It may be interrupted, and repeated."""
        with lock:
            if self._handed and (arrays := self._handed()) is not None:
                arrays.leave_the_buffer()
            self._handed = None
            self._views.take_back()


class Spares:
    """Private memory for rollouts, used again once nothing holds it: new pages are slow to get."""

    def __init__(self) -> None:
        # For each name, two stretches of memory at most, each with the array last made of it.
        self._rooms: dict[str, list[tuple[np.ndarray, weakref.ref[np.ndarray]]]] = {}

    def room_for(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size, rooms = math.prod(shape) * dtype.itemsize, self._rooms.get(name, [])
        if size <= SMALL_BYTES:
            return np.empty(shape, dtype)
        free = [memory for memory, user in rooms if len(memory) == size and user() is None]
        memory = free[0] if free else np.empty(size, np.uint8)
        window = Window(memory.view(dtype).reshape(shape), memory, is_reused=bool(free))
        array = np.asarray(window)
        others = [room for room in rooms if room[0] is not memory]
        self._rooms[name] = [*others[-1:], (memory, weakref.ref(array))]
        return array
