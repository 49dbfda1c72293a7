"""Random actions for any pool, legal ones where it has masks."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom.client.batch import Batch, frame_of
from envloom.client.learning.sampling import sample_legal
from envloom.shared.spaces.leaves import assemble, leaves_of


class RandomPolicy:
    def __init__(self, space: spaces.Space, seed: int | None) -> None:
        self._space = copy.deepcopy(space)
        self._space.seed(seed)
        self._leaves = leaves_of(self._space)
        self._rng = np.random.default_rng(seed)

    def __call__(self, batch: Batch) -> Any:
        if frame_of(batch).dense_masks() is not None:
            return sample_legal(batch, rng=self._rng)
        return assemble(self._space, [self._draw(x.space, len(batch)) for x in self._leaves])

    def _draw(self, space: spaces.Space, rows: int) -> Any:
        if isinstance(space, spaces.Discrete):
            return self._rng.integers(space.n, size=rows) + space.start
        if isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.is_bounded():
            share = self._rng.random((rows, *space.shape))
            return space.low * (1 - share) + space.high * share
        return [space.sample() for _ in range(rows)]
