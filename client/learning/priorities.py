"""A store's priorities, and drawing transitions in proportion to them."""

import numpy as np

_BRANCHES = 32  # a wide tree has few levels, and each level costs several NumPy calls
_DRAWS_AT_ONCE = 2**14


class Priorities:
    """A priority for each slot of a store. A new transition has the highest given so far.

    It learns of new transitions only when it is used, so adding them costs nothing here.
    """

    def __init__(self, capacity: int) -> None:
        self.values = np.zeros(capacity)
        self.highest = 1.0
        self.added = 0  # how many transitions the store had been given at the last `catch_up`
        # Level 0 is `values ** alpha`, and each row of a level has its sum in the next.
        self._levels: list[np.ndarray] = []
        self._alpha: float | None = None  # None unless the levels are right, so also after Ctrl-C

    def catch_up(self, added: int) -> None:
        if added > self.added:
            capacity = len(self.values)
            self._write(
                np.arange(max(self.added, added - capacity), added) % capacity, self.highest
            )
            self.added = added

    def set(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self.highest = float(priorities.max(initial=self.highest))
        self._write(slots, priorities)

    def draw(
        self, size: int, rng: np.random.Generator, alpha: float, beta: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Slots, and their importance weights, of which the largest is 1."""
        if alpha != self._alpha:
            self._build(alpha)
        if not self._levels[-1].any():
            raise ValueError("expected a priority above 0 to draw by, but all are 0")
        slots = np.zeros(size, np.int64)
        for start in range(0, size, _DRAWS_AT_ONCE):
            nodes = slots[start : start + _DRAWS_AT_ONCE]
            for level in reversed(self._levels):
                # A draw of its own at each level, so that no rounding leads to an empty slot.
                sums = level.take(nodes, 0).cumsum(axis=1)
                points = rng.random(len(nodes)) * sums[:, -1]
                nodes[:] = nodes * _BRANCHES + (sums > points[:, None]).argmax(axis=1)
        shares = self._levels[0].take(slots)
        return slots, ((shares.min(initial=np.inf) / shares) ** beta).astype(np.float32)

    def _write(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        alpha, self._alpha = self._alpha, None
        self.values[slots] = priorities
        if alpha is not None:
            sums = self.values[slots] ** alpha
            for level in self._levels:
                level.put(slots, sums)
                slots = np.unique(slots // _BRANCHES) if len(slots) > 1024 else slots // _BRANCHES
                sums = level.take(slots, 0).sum(axis=1)
            self._alpha = alpha

    def _build(self, alpha: float) -> None:
        self._alpha, self._levels, sums = None, [], self.values**alpha
        while not self._levels or len(sums) > 1:
            self._levels.append(np.pad(sums, (0, -len(sums) % _BRANCHES)).reshape(-1, _BRANCHES))
            sums = self._levels[-1].sum(axis=1)
        self._alpha = alpha
