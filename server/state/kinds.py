"""Sorts the objects that an env holds by how they are captured."""

from __future__ import annotations

import copyreg
import enum
import functools
import io
import types
from typing import Any

import cloudpickle
import numpy as np

from envloom.server.state.loader import SEQUENCES


class Kind(enum.Enum):
    VALUE = enum.auto()  # pickled, and not looked into
    CONTAINER = enum.auto()  # pickled, but may hold any of these
    OBJECT = enum.auto()  # the same, unless it holds a resource or a native: then loaded in place
    FUNCTION = enum.auto()  # the target's own, with its cells loaded
    SPACE = enum.auto()  # the target's own, with its generator loaded
    DISPLAY = enum.auto()  # no state
    RESOURCE = enum.auto()  # cannot leave its process
    NATIVE = enum.auto()  # has a handler
    BINDING = enum.auto()  # a view of MuJoCo's natives, or dm_control's shell around them


ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, np.float64, np.int64})
NATIVES = {"MjModel": "model", "MjData": "data", "ALEInterface": "ale"}
# Some of these pickle without complaint, as a handle's number or a copy of a file's text.
_RESOURCE_PACKAGES = {
    *("_thread", "threading", "multiprocessing", "subprocess", "socket", "concurrent"),
    *("asyncio", "selectors", "tempfile", "mmap", "Box2D"),
}
_STATELESS = {"lock", "RLock", "Lock", "Condition", "writer", "ReferenceType", "ProxyType"}
_DISPLAYS = {"pygame": ("Surface", "Clock", "Font", "Window"), "gymnasium": ("EnvSpec",)}
_BINDINGS = ("dm_control.mujoco.", "mujoco._structs")
_LEAVES = (type, enum.Enum, types.ModuleType, np.ndarray, np.generic, io.BytesIO, io.StringIO)
_kinds: dict[type, Kind] = {}


class _Plain:
    pass


def is_plain(cls: type) -> bool:
    """Whether an instance keeps everything in its ``__dict__``."""
    return cls.__dictoffset__ != 0 and cls.__basicsize__ <= _Plain.__basicsize__


def kind_of(value: Any) -> Kind:
    cls = type(value)
    if cls not in _kinds:
        _kinds[cls] = _classify(cls, value)
    return _kinds[cls]


def _classify(cls: type, value: Any) -> Kind:
    lineage = [(str(x.__module__).partition(".")[0], x.__name__) for x in cls.__mro__]
    if cls in ATOMS or issubclass(cls, _LEAVES):
        return Kind.VALUE
    if cls is types.FunctionType:
        return Kind.FUNCTION
    if issubclass(cls, (dict, *SEQUENCES, functools.partial, types.MethodType)):
        return Kind.CONTAINER
    if ("gymnasium", "Space") in lineage:
        return Kind.SPACE
    if lineage[0][0] in ("mujoco", "ale_py") and cls.__name__ in NATIVES:
        return Kind.NATIVE
    if any(str(x.__module__).startswith(_BINDINGS) for x in cls.__mro__):
        return Kind.BINDING
    for package, name in lineage:
        if name in _DISPLAYS.get(package, ()) or name.endswith(("Renderer", "Viewer")):
            return Kind.DISPLAY
        if package in ("logging", "pyglet", "matplotlib"):
            return Kind.DISPLAY
        if package in _RESOURCE_PACKAGES or issubclass(cls, io.IOBase):
            return Kind.RESOURCE
    if is_plain(cls) or cls is types.SimpleNamespace:
        return Kind.OBJECT
    try:
        if cls not in cloudpickle.Pickler.dispatch_table and cls not in copyreg.dispatch_table:
            value.__reduce_ex__(5)
    except Exception:
        return Kind.RESOURCE
    return Kind.VALUE


def may_be_state(resource: Any) -> bool:
    """A lock, or a file that is only written to, has no say in what the env does next."""
    if isinstance(resource, io.IOBase):
        return not resource.closed and resource.readable()
    return type(resource).__name__ not in _STATELESS


def is_display(value: Any) -> bool:
    """Also a list or a dict of nothing else, such as sprites loaded at the first render."""
    if type(value) in (list, tuple, dict) and value:
        return all(
            kind_of(x) is Kind.DISPLAY for x in (value.values() if type(value) is dict else value)
        )
    return kind_of(value) is Kind.DISPLAY
