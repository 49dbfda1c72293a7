"""Stores an env's observation in its row, exactly or not at all."""

from typing import Any

import numpy as np

from envloom.server.slots.rows import Rows
from envloom.shared.memory.fields import Values
from envloom.shared.memory.mailbox import dumps
from envloom.shared.spaces.casting import exact_array
from envloom.shared.spaces.spec import Spec


class ObsWriter:
    def __init__(self, spec: Spec) -> None:
        self._floats = [(k, x) for k, x in enumerate(spec.obs_leaves) if x.dtype.kind == "f"]
        self._leaves = [
            (leaf, leaf.opaque, leaf.dtype, leaf.shape, _integers(leaf.dtype, leaf.shape))
            for leaf in spec.obs_leaves
        ]
        self.store = self._store_agents if spec.agents else self._store

    def store_row(self, out: Rows, i: int, obs: Any) -> None:
        row = out.obs_rows[i]
        if (
            type(obs) is type(row)
            and row is not None
            and obs.dtype is row.dtype
            and obs.shape == row.shape
        ):
            row[...] = obs
        else:
            self.store(out.obs, i, obs)

    def _store(self, leaves: list[Values], i: int | tuple[int, int], obs: Any) -> None:
        for target, (leaf, opaque, dtype, shape, fits) in zip(leaves, self._leaves, strict=False):
            value = leaf.pick(obs, "obs") if leaf.path else obs
            kind = type(value)
            if opaque:
                target[i] = dumps(value)
            elif (
                (kind is np.ndarray and value.dtype == dtype and value.shape == shape)
                or (kind is int and value in fits)
                or (kind is dtype.type and not shape)
            ):
                target[i] = value
            else:
                target[i] = exact_array(value, dtype, shape, leaf.label("obs"))

    def _store_agents(self, leaves: list[Values], i: int, obs: dict[int, Any]) -> None:
        for target in leaves:
            target[i] = 0
        for agent, value in obs.items():
            self._store(leaves, (i, agent), value)

    def refuse_nan(self, leaves: list[Values], i: int) -> None:
        for k, leaf in self._floats:
            if has_nan(leaves[k][i]):
                raise ValueError(f"{leaf.label('obs')} holds NaN; allow_nan=True lets it through")


def has_nan(values: np.ndarray) -> bool:
    """Looks for NaN in the sum of squares, which is far quicker than ``isnan().any()``."""
    total = np.vdot(values, values)
    return bool(total != total)


def _integers(dtype: np.dtype, shape: tuple[int, ...]) -> range:
    if shape or dtype.kind not in "iu":
        return range(0)
    return range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
