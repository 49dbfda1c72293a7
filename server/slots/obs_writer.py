"""Storing an env's observation in its row, exactly or not at all."""

from typing import Any

import numpy as np

from envloom.server.slots.rows import FEW, Rows, is_flat
from envloom.shared.memory.fields import Values
from envloom.shared.memory.mailbox import dumps
from envloom.shared.spaces.casting import exact_array
from envloom.shared.spaces.spec import Spec


class ObsWriter:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._leaves = [
            (leaf, leaf.opaque, leaf.dtype, leaf.shape, _integers(leaf.dtype, leaf.shape))
            for leaf in spec.obs_leaves
        ]
        self.store = self._store_agents if spec.agents else self._store
        whole = spec.obs_leaves[0] if len(spec.obs_leaves) == 1 else None
        plain = whole and not (whole.path or whole.opaque or spec.agents)
        # An array of this dtype and shape is a whole observation, and needs no more checks.
        self.dtype: np.dtype | None = whole.dtype if whole and plain else None
        self.shape: tuple[int, ...] = whole.shape if whole else ()
        self.flat = is_flat(spec)

    def store_checked(self, out: Rows, i: int, obs: Any, checks_nan: bool) -> None:
        if self.flat:
            row = out.obs_rows[i]
            try:
                row[:] = obs
                if not checks_nan or (len(row) <= FEW and (total := sum(row)) == total):
                    return
            except Exception:
                pass
        self.store(out.obs, i, obs)
        if checks_nan:
            self.refuse_nan(out.obs, i)

    def _store(self, leaves: list[Values], i: int | tuple[int, int], obs: Any) -> None:
        for target, (leaf, opaque, dtype, shape, fits) in zip(leaves, self._leaves, strict=False):
            value = leaf.pick(obs, "obs") if leaf.path else obs
            kind = type(value)
            if opaque:
                target[i] = dumps(value)
            elif (
                (kind is np.ndarray and value.dtype is dtype and value.shape == shape)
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

    def scratch(self) -> list[Values]:
        """The leaves of one row, outside shared memory."""
        agents = (len(self._spec.agents),) if self._spec.agents else ()
        leaves = self._spec.obs_leaves
        return [[b""] if x.opaque else np.zeros((1, *agents, *x.shape), x.dtype) for x in leaves]

    def refuse_nan(self, leaves: list[Values], i: int) -> None:
        for target, leaf in zip(leaves, self._spec.obs_leaves, strict=True):
            if leaf.dtype.kind == "f" and has_nan(target[i]):
                raise ValueError(f"{leaf.label('obs')} holds NaN; allow_nan=True lets it through")


def has_nan(values: np.ndarray) -> bool:
    """A sum of squares is NaN only if a term is, and is far quicker than ``isnan().any()``."""
    total = np.vdot(values, values)
    return bool(total != total)


def _integers(dtype: np.dtype, shape: tuple[int, ...]) -> range:
    if shape or dtype.kind not in "iu":
        return range(0)
    return range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
