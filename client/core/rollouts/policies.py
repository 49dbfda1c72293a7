"""A policy on its way to the workers, with all that it can read of the user's code and data.

It is pickled and loaded anew for each rollout. Its tensors travel beside the pickle, which a
cluster's node then needs again only when something else has changed.
"""

from __future__ import annotations

import copyreg
import enum
import functools
import gc
import importlib
import io
import pickle
import random
import sys
import types
import typing
import weakref
from typing import Any

import numpy as np

from envloom.client.core.rollouts import copies
from envloom.client.core.rollouts.arrays import PackedPolicy
from envloom.client.core.rollouts.bindings import CACHED, Binding, Call, Namespace, Search
from envloom.client.core.rollouts.copies import Copies, Unsent
from envloom.client.core.rollouts.own_code import (
    is_copied,
    is_own_module,
    is_python_class,
    library_place_of,
    reading_of,
)
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.pickling import ScriptPickler

_CURE = (
    "Make it inside the policy, or keep it in an object that leaves it out in __getstate__ and "
    "makes it again in __setstate__. Or run the policy in the learner, with step."
)
_OF_MODULE = "__name__", "__package__", "__file__", "__path__"
_OF_CLASS = "__module__", "__slots__", "__orig_bases__"
_MOST_GARBAGE = 1 << 26  # bytes of earlier policies that may wait for the garbage collector
_COPIES = Copies()  # in a pickle, it stands for the loader's
_NEW = vars(copyreg)["__newobj__"]
_FINDERS = {id(x): x.__name__ for x in (sys, importlib, importlib.import_module)}


def pack(policy: object) -> PackedPolicy:
    """A name whose value cannot be pickled is refused only when the policy comes to use it."""
    unsent: dict[tuple[int, str], str] = {}
    while True:
        pickler = _Pickler(file := io.BytesIO(), unsent)
        try:
            pickler.dump(policy)
        except Exception as error:
            why = f"cannot be sent to the workers: {error}. {_CURE}"
            if not pickler.under_way:
                raise TypeError(f"policy: {policy!r:.80} {why}") from error
            failed = pickler.under_way[-1]
            cells = getattr(policy, "__closure__", None) or ()
            if failed.key in unsent or any(failed.owner is cell for cell in cells):
                raise TypeError(f"policy: {failed.label} {why}") from error
            unsent[failed.key] = f"{failed.label} {why}"
        else:
            return PackedPolicy(hash_bytes(file.getvalue()), file.getvalue(), pickler.weights)


class _End:
    """Follows a binding's value in the pickle, and so tells the pickler that it is through."""


class _Pickler(ScriptPickler):
    def __init__(self, file: io.BytesIO, unsent: dict[tuple[int, str], str]) -> None:
        super().__init__(file)
        self.weights: list[np.ndarray] = []
        self.under_way: list[Binding] = []
        self._unsent, self._search, self._torch = unsent, Search(), sys.modules.get("torch")
        self._generators = _global_generators()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Binding:
            return self._binding(value)
        if kind is _End:
            self.under_way.pop()
            return tuple, ()
        if kind is Call:
            return value.function, value.arguments
        if kind is Namespace:
            basics = {x: value.values[x] for x in _OF_MODULE if x in value.values}
            if "__path__" in basics:
                basics["__path__"] = list(basics["__path__"])
            return Copies.module, (_COPIES, basics, value.is_imported)
        if value is _COPIES:
            return _copies, ()
        if id(value) in _FINDERS:
            return Copies.finder, (_COPIES, _FINDERS[id(value)])
        if id(value) in self._generators:
            return _global_generator, (self._generators[id(value)],)
        if is_copied(value):
            steps = self._search.steps_from(value)
            return *self._empty(value), steps or None, None, None, copies.ignore
        if self._torch and kind in (self._torch.Tensor, self._torch.nn.Parameter):
            return self._tensor(value)
        return self._other(value)

    def _binding(self, binding: Binding) -> Any:
        if binding.is_begun:  # its own value has led back to it
            return tuple, ()
        binding.is_begun, why = True, self._unsent.get(binding.key)
        self.under_way.append(binding)
        value = Call(Unsent, (why,)) if why else binding.value
        return Copies.bind, (_COPIES, binding.owner, binding.name, value, _End())

    def _empty(self, code: Any) -> tuple[Any, tuple[object, ...]]:
        if isinstance(code, type):
            basics = {name: vars(code)[name] for name in _OF_CLASS if name in vars(code)}
            basics["__qualname__"] = code.__qualname__
            return Copies.empty_class, (_COPIES, type(code), code.__name__, code.__bases__, basics)
        if isinstance(code, types.FunctionType):
            parts = reading_of(code.__code__).compiled, self._search.globals_of(code)
            names = code.__name__, code.__qualname__, code.__module__
            return copies.empty_function, (*parts, code.__closure__, *names)
        return _same, (self._search.namespace(vars(code)),)

    def _tensor(self, tensor: Any) -> Any:
        torch = sys.modules["torch"]
        if tensor.layout != torch.strided or tensor.is_quantized:
            return NotImplemented
        self.weights.append(_bytes_of(tensor.detach().cpu().resolve_conj().contiguous()))
        is_parameter = type(tensor) is torch.nn.Parameter
        description = tuple(tensor.shape), tensor.dtype, is_parameter, tensor.requires_grad
        return _blank, description, vars(tensor) or None, None, None, copies.set_state

    def _other(self, value: Any) -> Any:
        """Values that the usual pickle refuses, or would have the worker look up by name."""
        kind = type(value)
        if kind is types.CellType:
            return copies.empty_cell, ()
        if kind is functools.cached_property:
            return kind, (value.func,), {"attrname": value.attrname}
        if kind is weakref.WeakKeyDictionary or kind is weakref.WeakValueDictionary:
            return kind, (dict(value),)
        if kind is CACHED and is_own_module(value.__module__):
            return copies.cached, (value.__wrapped__, value.cache_parameters())
        if kind is typing.TypeVar and is_own_module(value.__module__):
            return kind, (value.__name__,)
        if issubclass(kind, enum.Enum) and is_copied(kind):
            mixed_in = next(x for x in kind.__mro__ if not is_python_class(x))
            arguments = mixed_in.__getnewargs__(value) if mixed_in is not object else ()  # type: ignore[attr-defined]
            made = kind, mixed_in, arguments
            return copies.empty_member, made, vars(value), None, None, copies.set_state
        if issubclass(kind, type | types.FunctionType) or kind in self.dispatch_table:
            return super().reducer_override(value)
        reduced = value.__reduce_ex__(5)
        is_bare = (
            reduced[0] is _NEW and len(reduced[1]) == 1 and all(x is None for x in reduced[2:])
        )
        if is_bare and (place := library_place_of(value)):
            return getattr, place
        home = getattr(value, "__module__", None) if isinstance(reduced, str) else None
        if home is None or not is_own_module(home):
            return reduced
        if kind.__new__ is not object.__new__:
            raise pickle.PicklingError(f"a {kind.__name__} is pickled by its name alone")
        return _NEW, (kind,), vars(value), None, None, copies.set_state


def _global_generators() -> dict[int, int]:
    """By id, each one's number. ``from random import random`` must draw from the worker's."""
    count = 3 if "torch" in sys.modules else 2
    return {id(_global_generator(k)): k for k in range(count)}


def _global_generator(number: int) -> object:
    if number == 2:
        return importlib.import_module("torch").default_generator
    return typing.cast(Any, (random.random, np.random.rand)[number]).__self__


def _same(value: object) -> object:
    return value


def _copies() -> Copies:
    """A ``LoadedPolicy`` gives its own in place of these."""
    return Copies()


def _bytes_of(tensor: Any) -> np.ndarray:
    uint8 = sys.modules["torch"].uint8
    return tensor.reshape(-1).view(uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)


def _blank(shape: tuple[int, ...], dtype: Any, is_parameter: bool, requires_grad: bool) -> Any:
    torch = sys.modules["torch"]  # which the dtype has imported
    tensor = torch.empty(shape, dtype=dtype)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor


class _Unpickler(pickle.Unpickler):
    """The tensors are the worker's own, since a policy may write to them."""

    def __init__(self, structure: np.ndarray, weights: np.ndarray, own: Copies) -> None:
        super().__init__(io.BytesIO(structure.data))
        self._weights, self._copies = weights, own
        self.tensors: list[weakref.ref[Any]] = []

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name == _blank.__name__:
            return self._tensor
        if module == __name__ and name == _copies.__name__:
            return functools.partial(_same, self._copies)
        return super().find_class(module, name)

    def _tensor(self, *description: Any) -> Any:
        own = _bytes_of((tensor := _blank(*description)).detach())
        own[:], self._weights = self._weights[: len(own)], self._weights[len(own) :]
        self.tensors.append(weakref.ref(tensor))
        return tensor


class LoadedPolicy:
    """A worker's policy of the moment. Nothing of one is left for the next."""

    def __init__(self) -> None:
        self.function: Any = None
        self.copies = Copies()
        self._parts: list[weakref.ref[Any]] = []
        self._size = self._garbage = 0

    def load(self, structure: np.ndarray, weights: np.ndarray) -> None:
        self._unload()
        unpickler = _Unpickler(structure, weights, self.copies)
        self._parts, self._size = unpickler.tensors, len(structure) + len(weights)
        try:
            self.function = unpickler.load()
        finally:
            unpickler.memo.clear()  # which holds everything, and the unpickler's own method
        if type(self.function).__weakrefoffset__:
            self._parts.append(weakref.ref(self.function))

    def _unload(self) -> None:
        self.function = None
        self.copies.clear()
        self.copies = Copies()
        if any(part() is not None for part in self._parts):  # in a cycle of the user's
            self._garbage += self._size
        if self._garbage > _MOST_GARBAGE:
            gc.collect()
            self._garbage = 0
