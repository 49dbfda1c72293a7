"""The deep pickle. Its persistent ids are what ``loader``'s ``load_*`` methods take."""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
from blake3 import blake3
from gymnasium.utils import EzPickle

from envloom.server.state.handles import HIGH, is_address
from envloom.server.state.kinds import ATOMS, Kind, kind_of
from envloom.server.state.loader import Path

Own = dict[int, tuple[Path, Any]]
Whole = tuple[np.ndarray, Any, str | None]  # an array, and the owner and name by which it is found
_REFUSED = (Kind.RESOURCE, Kind.BINDING, Kind.DISPLAY, Kind.NATIVE)
_SIMPLE = ATOMS | {tuple}


class TooLarge(Exception):
    pass


class HoldsAddress(Exception):
    pass


def _fill() -> None:
    """Stands for the loader's function of that name, which the pickle must not import."""


@functools.lru_cache(256)
def _script_class_id(cls: type) -> tuple[Any, ...] | None:
    """None for a class that can be imported."""
    found: Any = None if cls.__module__ == "__main__" else sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        found = getattr(found, name, None)
    by_value = cls.__module__.partition(".")[0] in cloudpickle.list_registry_pickle_by_value()
    if (found is cls and not by_value) or cls.__module__ == "builtins":
        return None
    pickled = b""  # if it holds a lock, say, it loads only where the script has defined it
    with contextlib.suppress(Exception):
        pickled = cloudpickle.dumps(cls)
    return "class", cls.__qualname__, cls.__bases__[0], hex(id(cls)), pickled


def root_of(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


class DeepPickler(cloudpickle.Pickler):
    """``own`` objects go by their paths, and ``met`` says which of them did."""

    def __init__(
        self,
        write: Callable[[Any], Any],
        own: Own,
        ids: dict[int, tuple[Any, ...]],
        wholes: Callable[[bool], list[Whole]] | None = None,
    ) -> None:
        super().__init__(types.SimpleNamespace(write=write), 5)
        self._own, self._ids, self._wholes = own, ids, wholes
        self.met: Own = {}

    def persistent_id(self, value: Any) -> Any:
        cls = type(value)
        if cls in _SIMPLE and id(value) not in self._own:
            if cls is int and value >= HIGH and is_address(value):
                raise HoldsAddress
            return None
        if (entry := self._own.get(id(value))) is not None:
            self.met[id(value)] = entry
            return "own", entry[0], cls.__name__
        if cls is dict or cls is list:
            return None
        if cls is np.ndarray:
            return None if value.base is None else self._view_id(value)
        if issubclass(cls, type):
            return _script_class_id(value)
        if cls is types.MethodType:
            name = getattr(value.__func__, "__name__", "")
            if getattr(type(value.__self__), name, None) is value.__func__:
                return "method", value.__self__, name
        return ("fill",) if value is _fill else self._ids.get(id(value))

    def _view_id(self, view: np.ndarray) -> Any:
        """A view of another attribute, or of MuJoCo's memory, stays a view."""
        if self._wholes is None or view.dtype.hasobject or not view.size:
            return None
        root = root_of(view)
        is_foreign = root.base is not None and not isinstance(
            root.base, (bytes, bytearray, memoryview)
        )
        for whole, owner, name in self._wholes(is_foreign):
            if whole is view and name is None:
                return None
            if (
                np.may_share_memory(whole, view)
                if name
                else root_of(whole) is root and whole.nbytes == root.nbytes
            ):
                offset = _address(view) - _address(whole)
                layout = {"shape": view.shape, "dtype": view.dtype, "strides": view.strides}
                return "view", owner, name, {**layout, "offset": offset}
        return None

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if kind_of(value) in _REFUSED and not cls.__module__.startswith(
            ("logging", "gymnasium.envs.reg")
        ):
            raise pickle.PicklingError(f"it holds a {cls.__name__} that was made after the build")
        if issubclass(cls, EzPickle):  # which would keep only the constructor's arguments
            return object.__new__, (cls,), vars(value), None, None, _fill
        return super().reducer_override(value)


def digest(value: Any, own: Own) -> bytes | None:
    """Of the pickle, which is not kept. None if there is none."""
    hasher = blake3()

    def write(chunk: Any) -> None:
        hasher.update(chunk.raw() if isinstance(chunk, pickle.PickleBuffer) else chunk)

    try:
        DeepPickler(write, {key: x for key, x in own.items() if x[1] is not value}, {}).dump(value)
    except Exception:
        return None
    return hasher.digest()
