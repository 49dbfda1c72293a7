"""One array of a store's observations, in which each frame is kept once.

A frame is a whole observation, or one entry of a stack. Frames are numbered, and a transition holds
the numbers of its ``obs`` and its ``next_obs``. No counts are kept: when the free numbers run out,
a sweep finds those that nothing holds any more.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

# Each is `target[key] = value`, so carrying a list out twice gives what carrying it out once does.
Writes = list[tuple[Any, Any, Any]]
UNKNOWN = -1
_NEW_AT_ONCE = 4096  # numbers that have never been used
_SLACK = 32  # a sweep leaves about one frame in this many free, so that sweeps are rare


class StoredObservations:
    """Room for ``capacity`` transitions' observations, shaped as the rows of ``like`` are."""

    def __init__(self, capacity: int, like: np.ndarray, frame_stack: int | None) -> None:
        self.dtype, self.shape = like.dtype, like.shape[1:]
        self.is_stack = self.shape[:1] == (frame_stack,)
        self.depth = self.shape[0] if self.is_stack else 1
        self._frame_shape = self.shape[self.is_stack :]
        self.numbers = np.zeros((capacity, 2, self.depth), np.int64)
        # Episodes' first frames need more room than one a transition. That room is apart, so that
        # growing it never copies the large array.
        self._main = np.zeros((capacity, *self._frame_shape), self.dtype)
        self._extra = self._main[:0].copy()
        self._free = np.zeros(0, np.int64)  # in rising order
        self._never_used = 0  # the first such number

    @property
    def nbytes(self) -> int:
        return self.numbers.nbytes + self._main.nbytes + self._extra.nbytes

    def plan(
        self,
        obs: np.ndarray,
        next_obs: np.ndarray,
        known: np.ndarray,
        follows: np.ndarray | None,
        held: Callable[[], list[np.ndarray]],
        writes: Writes,
    ) -> np.ndarray:
        """Add the new frames of some transitions to ``writes``, and return all their numbers.

        Args:
            obs: The observations before them.
            next_obs: Those after them.
            known: The numbers of each ``obs`` that the store has already, or ``UNKNOWN``.
            follows: For each, the one among them whose ``next_obs`` is its ``obs``, or -1.
            held: Gives the numbers that stay in use.
            writes: What the caller will carry out. Until then, no transition changes.
        """
        count, depth = len(obs), self.depth
        if not self.is_stack:
            obs, next_obs = obs[:, None], next_obs[:, None]
        is_new = np.zeros((count, 2, depth), bool)
        begins = known[:, 0] == UNKNOWN
        if follows is not None:
            begins &= follows < 0
        is_new[:, 0, 0], is_new[:, 1, -1] = begins, True
        if depth > 1:
            # Frames are shared only where their bytes are equal, whatever the user has declared.
            old, new = _as_words(obs), _as_words(next_obs)
            shifted = (old[:, 1:] == new[:, :-1]).all(axis=(1, 2))
            for side, words, whole in (0, old, begins), (1, new, ~shifted):
                if whole.any():
                    stacks = words[whole]
                    is_new[whole, side, 0] = True
                    is_new[whole, side, 1:] = (stacks[:, 1:] != stacks[:, :-1]).any(axis=2)

        places = is_new.ravel().nonzero()[0]
        taken = self._take_free(len(places), held, writes)
        numbers = np.empty((count, 2, depth), np.int64)
        numbers[:, 0] = known
        if len(places) == count and (depth == 1 or shifted.all()):  # the usual step
            numbers[:, 1, -1], frames = taken, next_obs[:, -1]
        else:
            # A frame that repeats the one before it, as a stack's padding does, gets its number.
            latest = taken[is_new.ravel().cumsum() - 1].reshape(is_new.shape)
            numbers[begins, 0], numbers[:, 1] = latest[begins, 0], latest[:, 1]
            frames = np.empty((len(places), *self._frame_shape), self.dtype)
            is_next = places // depth % 2 == 1
            frames[~is_next], frames[is_next] = obs[is_new[:, 0]], next_obs[is_new[:, 1]]
        if follows is not None:
            later = (follows >= 0).nonzero()[0]
            for entry in reversed(range(depth)):  # a frame moves down one entry at each step
                numbers[later, 0, entry] = numbers[follows[later], 1, entry]
                if entry:
                    numbers[shifted, 1, entry - 1] = numbers[shifted, 0, entry]
        elif depth > 1:
            numbers[shifted, 1, :-1] = numbers[shifted, 0, 1:]
        self._plan_frames(taken, frames, writes)
        return numbers

    def gather(self, slots: np.ndarray, side: int) -> np.ndarray:
        """A copy of some transitions' ``obs`` for side 0, or of their ``next_obs`` for side 1."""
        return self.frames(self.numbers[slots, side].ravel()).reshape(len(slots), *self.shape)

    def frames(self, numbers: np.ndarray) -> np.ndarray:
        frames = self._main.take(numbers, 0, mode="clip")
        if len(self._extra) and len(beyond := (numbers >= len(self._main)).nonzero()[0]):
            frames[beyond] = self._extra.take(numbers[beyond] - len(self._main), 0)
        return frames

    def in_use(self, held: list[np.ndarray]) -> np.ndarray:
        """A flag for each frame: whether its number is among these."""
        flags = np.zeros(len(self._main) + len(self._extra) + 1, bool)  # the last is UNKNOWN's
        for numbers in held:
            flags[numbers] = True
        return flags[:-1]

    def fill(self, numbers: np.ndarray, *parts: np.ndarray) -> None:
        """Give a new store its transitions' numbers, and its frames, which are numbered from 0."""
        self.numbers[: len(numbers)] = numbers.reshape(len(numbers), 2, self.depth)
        total, capacity = sum(map(len, parts)), len(self._main)
        self._never_used = min(total, capacity)
        self._extra = np.zeros((total - self._never_used, *self._frame_shape), self.dtype)
        start = 0
        for frames in parts:
            fit, beyond = np.split(frames, [max(capacity - start, 0)])
            self._main[start : start + len(fit)] = fit
            self._extra[max(start - capacity, 0) :][: len(beyond)] = beyond
            start += len(frames)

    def _take_free(
        self, count: int, held: Callable[[], list[np.ndarray]], writes: Writes
    ) -> np.ndarray:
        free = self._free
        if len(free) < count:
            start, capacity = self._never_used, len(self._main)
            stop = min(start + max(count, _NEW_AT_ONCE), capacity)
            free = np.concatenate([free, np.arange(start, stop)])
            if len(free) < count:
                free = self._sweep(count, held())
            writes.append((vars(self), "_never_used", stop))
        writes.append((vars(self), "_free", free[count:]))
        return free[:count]

    def _sweep(self, count: int, held: list[np.ndarray]) -> np.ndarray:
        in_use = self.in_use(held)
        free, size = (~in_use).nonzero()[0], len(in_use)
        slack = size // _SLACK
        if len(free) < count + slack // 2:
            more = count + slack - len(free)
            extra = np.zeros((len(self._extra) + more, *self._frame_shape), self.dtype)
            extra[: len(self._extra)] = self._extra
            self._extra, free = extra, np.concatenate([free, np.arange(size, size + more)])
        return free

    def _plan_frames(self, numbers: np.ndarray, frames: np.ndarray, writes: Writes) -> None:
        capacity = len(self._main)
        if numbers[-1] >= capacity:
            first = numbers.searchsorted(capacity)
            writes.append((self._extra, numbers[first:] - capacity, frames[first:]))
            numbers, frames = numbers[:first], frames[:first]
        writes.append((self._main, numbers, frames))


def _as_words(stacks: np.ndarray) -> np.ndarray:
    """Each frame's bytes as the widest integers that fit, so that NaN equals itself."""
    size = math.prod(stacks.shape[2:])
    frames = np.ascontiguousarray(stacks).reshape(*stacks.shape[:2], size)
    return frames.view(f"u{math.gcd(size * stacks.itemsize, 8)}")
