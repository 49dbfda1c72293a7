"""A recurrent policy's state: checked, and carried through a rollout as plain arrays."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from envloom.client.core.rollouts.outputs import without_tensors


class StateForm(NamedTuple):
    """How the user gave the state, which is how the policy and the rollout give it back."""

    keys: tuple[str, ...] | None  # None for a lone array
    devices: tuple[str | None, ...]  # of each part that is a tensor

    @classmethod
    def of(cls, state: Any) -> StateForm:
        keys = tuple(state) if isinstance(state, Mapping) else None
        parts = [state] if keys is None else list(state.values())
        if not all(isinstance(key, str) for key in keys or ()) or not all(map(_is_array, parts)):
            raise TypeError(
                f"state: expected an array or a dict of named arrays but received {state!r:.80}"
            )
        return cls(keys, tuple(str(x.device) if hasattr(x, "detach") else None for x in parts))

    def on_cpu(self) -> StateForm:
        return self._replace(devices=tuple(x and "cpu" for x in self.devices))

    def arrays(self, state: Any, rows: int) -> list[np.ndarray]:
        """Take a state apart. Each part must have an entry for each of so many rows."""
        given = set(state) if isinstance(state, Mapping) else None
        if given != (None if self.keys is None else set(self.keys)):
            expected = "an array" if self.keys is None else f"the keys {list(self.keys)}"
            received = type(state).__name__ if given is None else f"the keys {list(state)}"
            raise ValueError(f"state: expected {expected} but received {received}")
        parts = [state] if self.keys is None else [state[key] for key in self.keys]
        arrays = [np.asarray(without_tensors(part)) for part in parts]
        for k, array in enumerate(arrays):
            if array.dtype.kind not in "biufc" or array.shape[:1] != (rows,):
                raise ValueError(
                    f"{self._label(k)}: expected numbers for {rows} rows but received "
                    f"{array.dtype} of shape {array.shape}"
                )
        return arrays

    def write(self, state: Any, targets: list[np.ndarray]) -> None:
        """Store what a policy returned. A cast would make the rollout differ from a plain loop."""
        arrays = self.arrays(state, len(targets[0]) if targets else 0)
        for k, (array, target) in enumerate(zip(arrays, targets, strict=True)):
            if (array.dtype, array.shape) != (target.dtype, target.shape):
                raise ValueError(
                    f"{self._label(k)}: expected {target.dtype} of shape {target.shape}, as it was "
                    f"given, but the policy returned {array.dtype} of shape {array.shape}"
                )
            target[...] = array

    def build(self, arrays: list[np.ndarray]) -> Any:
        """Put a state together, of these very arrays where they are to stay on the CPU."""
        parts = [
            array
            if device is None
            else importlib.import_module("torch").from_numpy(array).to(device)
            for array, device in zip(arrays, self.devices, strict=True)
        ]
        return parts[0] if self.keys is None else dict(zip(self.keys, parts, strict=True))

    def _label(self, k: int) -> str:
        return "state" if self.keys is None else f"state[{self.keys[k]!r}]"


def _is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")
