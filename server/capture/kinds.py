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
from gymnasium.utils import EzPickle

from envloom.server.capture.loader import HANDLERS, SEQUENCES
from envloom.shared.sharing import is_shared_memory
from envloom.shared.state.env_state import Reason


class Kind(enum.Enum):
    VALUE = enum.auto()  # pickled, and not looked into
    CONTAINER = enum.auto()  # pickled, but may hold any of these
    OBJECT = enum.auto()  # the same, unless it owns a resource or a native: then loaded in place
    FUNCTION = enum.auto()  # the target's own, with its cells loaded
    SPACE = enum.auto()  # the target's own, with its generator loaded
    DISPLAY = enum.auto()  # no state
    RESOURCE = enum.auto()  # cannot leave its process
    NATIVE = enum.auto()  # has a handler
    BINDING = enum.auto()  # a view of MuJoCo's natives, or dm_control's shell around them


ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, np.float64, np.int64})
# Some of their objects pickle without complaint, as a handle's number or a copy of a file's text.
_RESOURCE_PACKAGES = {
    *("_thread", "threading", "multiprocessing", "subprocess", "socket", "concurrent"),
    *("asyncio", "selectors", "tempfile", "mmap"),
}
_STATELESS = {
    *(("_thread", "lock"), ("_thread", "RLock"), ("threading", "Condition"), ("_csv", "writer")),
    *(("weakref", "ReferenceType"), ("weakref", "ProxyType")),
}
_DISPLAY_PACKAGES = {"logging", "pyglet", "matplotlib"}
_DISPLAYS = {
    *(("pygame", name) for name in ("Surface", "Clock", "Font", "Window")),
    *(("gymnasium", name) for name in ("EnvSpec", "MujocoRenderer", "BaseRender")),
    ("mujoco", "Renderer"),
}
_BINDINGS = ("dm_control.mujoco.", "mujoco._structs")
_LEAVES = (type, enum.Enum, types.ModuleType, np.ndarray, np.generic, io.BytesIO, io.StringIO)
_kinds: dict[type, Kind] = {}


class _Plain:
    pass


def is_plain(cls: type) -> bool:
    """Tells whether an instance keeps everything in its ``__dict__``."""
    return cls.__dictoffset__ != 0 and cls.__basicsize__ <= _Plain.__basicsize__


def has_finalizer(cls: type) -> bool:
    """Tells whether an instance gives something back when it goes, as a copy of it would too."""
    return isinstance(getattr(cls, "__del__", None), types.FunctionType)


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _lineage(cls: type) -> set[tuple[str, str]]:
    return {(package_of(x), x.__name__) for x in cls.__mro__}


def kind_of(value: Any) -> Kind:
    cls = type(value)
    if cls not in _kinds:
        _kinds[cls] = _classify(cls, value)
    return _kinds[cls]


def _classify(cls: type, value: Any) -> Kind:
    lineage, packages = _lineage(cls), set(map(package_of, cls.__mro__))
    if cls in ATOMS or issubclass(cls, _LEAVES):
        return Kind.VALUE
    if cls is types.FunctionType:
        return Kind.FUNCTION
    if issubclass(cls, (dict, *SEQUENCES, functools.partial, types.MethodType)):
        return Kind.CONTAINER
    if ("gymnasium", "Space") in lineage:
        return Kind.SPACE
    if package_of(cls) in ("mujoco", "ale_py") and cls.__name__ in HANDLERS:
        return Kind.NATIVE
    if any(str(x.__module__).startswith(_BINDINGS) for x in cls.__mro__):
        return Kind.BINDING
    if lineage & _DISPLAYS or packages & _DISPLAY_PACKAGES:
        return Kind.DISPLAY
    if packages & {*_RESOURCE_PACKAGES, "Box2D"} or issubclass(cls, io.IOBase):
        return Kind.RESOURCE
    if is_plain(cls) or cls is types.SimpleNamespace:
        return Kind.VALUE if _pickles_itself(cls) and not has_finalizer(cls) else Kind.OBJECT
    try:
        if cls not in cloudpickle.Pickler.dispatch_table and cls not in copyreg.dispatch_table:
            value.__reduce_ex__(5)
    except Exception:
        return Kind.RESOURCE
    return Kind.VALUE


def _pickles_itself(cls: type) -> bool:
    """Tells whether a class says what its state is, as a DataFrame does. EzPickle says wrong."""
    return not issubclass(cls, EzPickle) and any(
        "__getstate__" in vars(x) for x in cls.__mro__[:-1]
    )


def why_left_out(resource: Any) -> tuple[Reason, str]:
    """Gives the reason and the detail for an object that cannot be pickled as it is."""
    cls = type(resource)
    name, packages = cls.__name__, set(map(package_of, cls.__mro__))
    is_log = isinstance(resource, io.IOBase) and (resource.closed or not resource.readable())
    if is_log or _lineage(cls) & _STATELESS:
        return Reason.STATELESS, name
    if "Box2D" in packages:
        return Reason.BOX2D, name
    if packages & _RESOURCE_PACKAGES or is_shared_memory(resource):
        return Reason.RESOURCE, name
    return Reason.UNPICKLABLE, f"it is a {name}"


def is_box2d_world(value: Any) -> bool:
    """Tells whether it is one. No world can be copied, and a used one remembers its old bodies."""
    return ("Box2D", "b2World") in _lineage(type(value))


def is_connection(value: Any) -> bool:
    """Tells whether it is a thread, a process, a socket or the like."""
    return kind_of(value) is Kind.RESOURCE and why_left_out(value)[0] is Reason.RESOURCE


def is_display(value: Any) -> bool:
    """Tells whether it only serves to draw, as a window or a list of sprites does."""
    if type(value) in (list, tuple, dict) and value:
        return all(
            kind_of(x) is Kind.DISPLAY for x in (value.values() if type(value) is dict else value)
        )
    return kind_of(value) is Kind.DISPLAY
