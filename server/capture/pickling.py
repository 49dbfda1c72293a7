"""Pickles an env's layers in depth. The persistent ids are what ``loader``'s methods take."""

from __future__ import annotations

import contextlib
import functools
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
import numpy as np
from blake3 import blake3
from gymnasium.utils import EzPickle

from envloom.server.capture.kinds import (
    ATOMS,
    Kind,
    has_finalizer,
    kind_of,
    package_of,
    why_left_out,
)
from envloom.server.capture.loader import Path
from envloom.shared.state.env_state import Reason

Own = dict[int, tuple[Path, Any]]
Memory = tuple[np.ndarray, Any, str | None]  # an array that the target has, and how it is found
_REFUSED = (Kind.RESOURCE, Kind.BINDING, Kind.DISPLAY, Kind.NATIVE)
_SIMPLE = ATOMS | {tuple}


class LeftOut(pickle.PicklingError):
    """A value cannot go into the state, for this reason."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason, self.detail = reason, detail


def _fill() -> None:
    """Stands for the loader's function of that name, which the pickle must not import."""


@functools.lru_cache(256)
def _script_class_id(cls: type) -> tuple[Any, ...] | None:
    """Returns None for a class that can be imported."""
    found: Any = None if cls.__module__ == "__main__" else sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        found = getattr(found, name, None)
    by_value = package_of(cls) in cloudpickle.list_registry_pickle_by_value()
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


def is_namespace(value: Any) -> bool:
    """Tells whether code has run in this dict. Its functions would go on using the old one."""
    return type(value) is dict and "__builtins__" in value


def _view_id(view: np.ndarray, whole: np.ndarray, owner: Any, name: str | None) -> tuple[Any, ...]:
    offset = view.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
    layout = {"shape": view.shape, "dtype": view.dtype, "strides": view.strides, "offset": offset}
    return "view", owner, name, layout


class DeepPickler(cloudpickle.Pickler):
    """This pickles the ``own`` objects as their paths, and keeps each view of an array a view.

    Afterwards ``met`` says which own objects it met, and ``classes`` what else.
    """

    def __init__(
        self,
        file: Any,
        own: Own,
        ids: dict[int, tuple[Any, ...]],
        memories: Callable[[], Iterable[Memory]] = tuple,
        limit: float = 0,
        digests: bool = False,
    ) -> None:
        """A view of an array past ``limit`` bytes is copied, unless ``memories`` has that."""
        super().__init__(file, 5)
        self._digests = digests  # the pickle will only be compared
        self._own, self._ids, self._memories, self._limit = own, ids, memories, limit
        self._wholes: dict[int, np.ndarray] = {}  # by the id of a root: what its views refer to
        self.met: Own = {}
        self.classes: set[type] = set()

    def persistent_id(self, value: Any) -> Any:
        cls = type(value)
        if (entry := self._own.get(id(value))) is not None:
            self.met[id(value)] = entry
            return "own", entry[0], cls.__name__
        if cls in _SIMPLE or cls is list:
            return None
        if cls is dict:
            if "__builtins__" in value:
                raise LeftOut(Reason.UNPICKLABLE, "it holds a namespace in which code has run")
            return None
        if cls is np.ndarray:
            return self._array_id(value) if value.size and not value.dtype.hasobject else None
        if issubclass(cls, type):
            return _script_class_id(value)
        self.classes.add(cls)
        if cls is types.MethodType:
            name = getattr(value.__func__, "__name__", "")
            if getattr(type(value.__self__), name, None) is value.__func__:
                return "method", value.__self__, name
        return ("fill",) if value is _fill else self._ids.get(id(value))

    def _array_id(self, array: np.ndarray) -> Any:
        root = root_of(array)
        is_foreign = not isinstance(root.base, (type(None), bytes, bytearray, memoryview))
        for whole, owner, name in (
            self._memories() if is_foreign or root.nbytes > self._limit else ()
        ):
            if np.may_share_memory(whole, array) and (name or root.nbytes == whole.nbytes):
                return _view_id(array, whole, owner, name)
        covers = array.nbytes == root.nbytes and array.flags.forc
        whole = self._wholes.setdefault(id(root), array if covers else root)
        fits = type(whole) is np.ndarray and whole.flags.forc and whole.nbytes <= self._limit
        return _view_id(array, whole, whole, None) if fits and whole is not array else None

    def reducer_override(self, value: Any) -> Any:
        cls, kind = type(value), kind_of(value)
        if kind in _REFUSED and not cls.__module__.startswith(("logging", "gymnasium.envs.reg")):
            is_box2d = kind is Kind.RESOURCE and why_left_out(value)[0] is Reason.BOX2D
            reason = Reason.BOX2D if is_box2d else Reason.UNPICKLABLE
            raise LeftOut(reason, f"it holds a {cls.__name__} that was made after the build")
        if kind is Kind.OBJECT and has_finalizer(cls):
            raise LeftOut(Reason.UNPICKLABLE, f"a copy of its {cls.__name__} would run __del__ too")
        if issubclass(cls, EzPickle):  # which would keep only the constructor's arguments
            return object.__new__, (cls,), vars(value), None, None, _fill
        if package_of(cls) == "pandas":  # its views are copied on writing, and so must not share
            pandas = sys.modules["pandas"]
            if self._digests and isinstance(value, (pandas.DataFrame, pandas.Series, pandas.Index)):
                labels = list(map(str, getattr(value, "columns", ())))  # its pickle holds caches
                return tuple, ((labels, pandas.util.hash_pandas_object(value).to_numpy()),)
            return pickle.loads, (cloudpickle.dumps(value, 5),)
        return super().reducer_override(value)


def digest(value: Any, own: Own) -> bytes | None:
    """Returns a digest of the value's pickle, or None if it has none."""
    hasher = blake3()

    def write(chunk: Any) -> None:
        hasher.update(chunk.raw() if isinstance(chunk, pickle.PickleBuffer) else chunk)

    others = {key: x for key, x in own.items() if x[1] is not value}
    try:
        DeepPickler(types.SimpleNamespace(write=write), others, {}, digests=True).dump(value)
    except Exception:
        return None
    return hasher.digest()
