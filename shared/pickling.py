"""These are the picklers. One that only treats some values apart is a function passed to these.

The script's own functions and classes, which no other process can import, go by value. cloudpickle
does that, with two changes. Code keeps its file's name, for tracebacks. And a class that the
loading process has already is left alone, where cloudpickle would overwrite its attributes.

Panic reports hold such pickles, so ``_find_or_make`` and ``_fill`` must keep their names.
"""

import io
import pickle
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
from cloudpickle.cloudpickle import _DYNAMIC_CLASS_TRACKER_BY_ID as _KNOWN_CLASSES

Hook = Callable[[Any], Any]
_NO_FILE = "<dynamic-code>"
_empty_classes: weakref.WeakSet[type] = weakref.WeakSet()


class ScriptPickler(cloudpickle.Pickler):
    """This pickles the script's functions and classes by value."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:
            make, args = self.dispatch_table[types.CodeType](value)
            return make, tuple(value.co_filename if x == _NO_FILE else x for x in args)
        reduced = super().reducer_override(value)
        if issubclass(type(value), type) and reduced is not NotImplemented and len(reduced) == 6:
            make, args, state, _, _, set_state = reduced
            return _find_or_make, (make, args), (set_state, state), None, None, _fill
        return reduced


class _Pickler(pickle.Pickler):
    """This is the usual pickler, with room for hooks."""


class _Unpickler(pickle.Unpickler):
    """This is the usual unpickler, with room for hooks."""


def by_name(value: object, *, reduce: Hook | None = None, refer: Hook | None = None) -> bytes:
    """Pickles it with ``reduce`` as ``reducer_override``, and ``refer`` as ``persistent_id``."""
    pickler: Any = _Pickler(file := io.BytesIO(), 5)
    if reduce:
        pickler.reducer_override = reduce
    if refer:
        pickler.persistent_id = refer
    pickler.dump(value)
    return file.getvalue()


def by_value(value: object, *, reduce: Hook | None = None) -> bytes:
    """Pickles the script's code too. ``reduce`` is asked first about each object."""
    pickler: Any = ScriptPickler(file := io.BytesIO())
    if reduce:
        usual = pickler.reducer_override
        pickler.reducer_override = lambda x: usual(x) if (y := reduce(x)) is NotImplemented else y
    pickler.dump(value)
    return file.getvalue()


def unpickle(data: bytes, resolve: Hook) -> Any:
    """Loads a pickle, with ``resolve`` as its ``persistent_load``."""
    unpickler: Any = _Unpickler(io.BytesIO(data))
    unpickler.persistent_load = resolve
    return unpickler.load()


def _find_or_make(make: Callable[..., type], args: tuple[Any, ...]) -> type:
    cls = _KNOWN_CLASSES.get(args[-2])  # the id that cloudpickle gave the class
    if cls is None:
        _empty_classes.add(cls := make(*args))
    return cls


def _fill(cls: type, filling: tuple[Callable[[type, Any], object], Any]) -> None:
    if cls in _empty_classes:
        set_state, state = filling
        set_state(cls, state)
        _empty_classes.discard(cls)
