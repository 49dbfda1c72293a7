"""Reads the state that MuJoCo and ALE keep outside Python. ``loader`` writes it back."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
from blake3 import blake3

from envloom.server.state.kinds import NATIVES
from envloom.server.state.loader import ale_memory

_ASSET_BYTES = 1 << 15  # a model's larger arrays are textures and meshes, saved only if changed
_POINTERS = ("plugin", "plugin_data")
_fields: dict[type, list[str]] = {}


def _array_fields(native: Any) -> list[str]:
    """Those that stay in place. An array in the arena is a new object at each access."""
    if type(native) not in _fields:
        _fields[type(native)] = [
            name
            for name in dir(native)
            if isinstance(array := getattr(native, name), np.ndarray)
            and array is getattr(native, name)
            and name not in _POINTERS
        ]
    return _fields[type(native)]


def _settings(group: Any) -> list[str]:
    if type(group) not in _fields:
        _fields[type(group)] = [name for name in dir(group) if name[0] != "_"]
    return _fields[type(group)]


def _digest(array: np.ndarray) -> bytes:
    return blake3(array.data.cast("B")).digest()


class Native:
    """An ``MjModel``, an ``MjData`` or an ``ALEInterface``."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.kind = NATIVES[type(handle).__name__]
        names = [] if self.kind == "ale" else _array_fields(handle)
        self.arrays = {name: array for name in names if (array := getattr(handle, name)).size}
        self._assets = {
            name: _digest(array)
            for name, array in self.arrays.items()
            if array.nbytes > _ASSET_BYTES and self.kind == "model" and name != "hfield_data"
        }
        self._built = self.save() if self.kind == "model" else None

    def is_as_built(self, saved: tuple[Any, ...]) -> bool:
        return self._built is not None and saved == self._built

    def save(self) -> tuple[Any, ...]:
        """The arguments of the loader's plan for this kind."""
        handle = self.handle
        if self.kind == "ale":
            memory = ale_memory(handle)
            hidden = memory and [zlib.compress(span, 1) for span in memory]
            return handle.cloneState(include_rng=True), hidden
        arrays = dict(self.arrays)
        for name, digest in self._assets.items():
            if _digest(arrays[name]) == digest:
                del arrays[name]
        saved = " ".join(arrays), b"".join(arrays.values())  # type: ignore[arg-type]
        if self.kind == "data":
            return *saved, handle.time, handle.contact.pos.tobytes(), handle.efc_force.tobytes()
        settings = {}
        for group in "opt", "stat":
            for name in _settings(struct := getattr(handle, group)):
                value = getattr(struct, name)
                settings[group, name] = value.tolist() if type(value) is np.ndarray else value
        return *saved, settings
