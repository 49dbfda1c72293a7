"""In a worker: a policy's own copies of the user's modules, classes and functions.

No copy is in ``sys.modules``, so the envs, which may use the same modules, never see one. Each
begins empty, and the policy's pickle then binds its names one by one.
"""

from __future__ import annotations

import abc
import builtins
import collections
import contextlib
import functools
import importlib
import importlib.util
import marshal
import sys
import types
from collections.abc import Sequence
from typing import Any, NoReturn

from envloom.client.core.rollouts.own_code import is_own_module
from envloom.shared.pickling import by_name, unpickle

_code_of = functools.lru_cache(maxsize=8192)(marshal.loads)


class Unsent:
    """Stands for a value that did not come to the worker. Any use of it raises, and says why."""

    def __init__(self, why: str) -> None:
        self.why = why

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"policy: {object.__getattribute__(self, 'why')}")


_BINARY = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
_OTHERS = (
    "getattribute get call bool int float index len iter next contains getitem setitem enter exit "
    "eq ne lt le gt ge neg abs invert round repr str format"
)
for _name in *_OTHERS.split(), *(side + x for x in _BINARY.split() for side in ("", "r")):
    setattr(Unsent, f"__{_name}__", Unsent._refuse)  # noqa: SLF001


class _Overlay:
    """A library's module, with other values for some of its names."""

    def __init__(self, module: types.ModuleType, **others: object) -> None:
        vars(self).update(others, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class Copies:
    """The copies of one policy, for one rollout."""

    def __init__(self) -> None:
        self._modules: dict[str, types.ModuleType] = {}
        self._classes: dict[tuple[str, str], type] = {}
        self._namespaces: list[dict[str, Any]] = []
        self._attributes: list[tuple[type, str]] = []
        self._libraries: set[str] = set()
        self._builtins = vars(builtins) | {"__import__": self._import}

    def module(self, basics: dict[str, Any], is_imported: bool) -> types.ModuleType:
        module = types.ModuleType(basics.get("__name__", ""))
        vars(module).update(basics, __builtins__=self._builtins)
        self._namespaces.append(vars(module))
        if is_imported:
            self._modules[module.__name__] = module
        return module

    def empty_class(
        self, meta: type, name: str, bases: tuple[type, ...], basics: dict[str, Any]
    ) -> type:
        """Its metaclass's Python code is not run again: what that did comes as attributes."""
        makers = (x for x in meta.__mro__ if x is abc.ABCMeta or _is_built_in(x.__new__))
        make: Any = next(makers).__new__
        made: type = make(meta, name, bases, basics)
        self._classes[made.__module__, made.__qualname__] = made
        return made

    def bind(self, owner: Any, name: Any, value: object, *_: object) -> None:
        if isinstance(owner, types.ModuleType):
            vars(owner)[name] = value
        elif isinstance(owner, type):
            _without_hooks(owner, "__setattr__")(owner, name, value)
            self._attributes.append((owner, name))
        else:
            setattr(owner, name, value)

    def finder(self, name: str) -> object:
        """What finds the copies, in place of a library's way to find a module by its name."""
        if name == "sys":
            return _Overlay(sys, modules=collections.ChainMap(self._modules, sys.modules))
        if name == "importlib":
            return _Overlay(importlib, import_module=self._import_module)
        return self._import_module

    def _import_module(self, name: str, package: str | None = None) -> types.ModuleType:
        name = importlib.util.resolve_name(name, package)
        if name in self._modules:
            return self._modules[name]
        module = importlib.import_module(name)
        if is_own_module(name):
            raise TypeError(
                f"policy: it imports {name!r} as it runs, which would not be the learner's. "
                "Import that at the top of the policy's file."
            )
        self._libraries.add(name)
        return module

    def _import(
        self,
        name: str,
        globals: dict[str, Any] | None = None,
        locals: object = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> types.ModuleType:
        if not level and name in self._libraries:  # compiled code comes here, even at each call
            return __import__(name, None, None, fromlist)
        module = self._import_module("." * level + name, (globals or {}).get("__package__"))
        if not fromlist:
            return self._import_module(name.partition(".")[0])
        is_copy = module.__name__ in self._modules
        return module if is_copy else __import__(name, globals, None, fromlist, level)

    def adopt(self, value: object) -> Any:
        """An env's value, remade of the policy's classes so that ``isinstance`` holds."""
        if not self._classes:
            return value
        code: list[object] = []

        def refer(x: object) -> int | None:
            if not isinstance(x, type | types.FunctionType):
                return None
            code.append(self._classes.get((x.__module__, x.__qualname__), x))
            return len(code) - 1

        return unpickle(by_name(value, refer=refer), code.__getitem__)

    def clear(self) -> None:
        """The copies form cycles, which would keep their weights until a full collection."""
        for namespace in self._namespaces:
            namespace.clear()
        for owner, name in self._attributes:
            with contextlib.suppress(AttributeError, TypeError):
                _without_hooks(owner, "__delattr__")(owner, name)


def _is_built_in(method: object) -> bool:
    return not isinstance(method, types.FunctionType)


def _without_hooks(owner: type, name: str) -> Any:
    return next(filter(_is_built_in, (getattr(x, name) for x in type.mro(type(owner)))))


def empty_function(
    compiled: bytes, module: types.ModuleType, cells: Any, *names: str
) -> types.FunctionType:
    function = types.FunctionType(_code_of(compiled), vars(module), None, None, cells)
    function.__name__, function.__qualname__, function.__module__ = names
    return function


def empty_cell() -> types.CellType:
    return types.CellType()


def empty_member(kind: Any, mixed_in: Any, arguments: tuple[object, ...]) -> object:
    return mixed_in.__new__(kind, *arguments)


def cached(function: Any, parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def open_module(module: types.ModuleType, plain: dict[str, object], others: list[str]) -> None:
    """Give a module all of its names, so that none that the learner has seems to be missing."""
    vars(module).update(plain)
    for name in others:
        if name not in vars(module):
            whole = f"{module.__name__}.{name}"
            why = f"{whole} was not sent to the workers, since no code names it. Write {whole}."
            vars(module)[name] = Unsent(why)


def set_state(value: object, state: dict[str, object]) -> None:
    vars(value).update(state)


def ignore(*_: object) -> None:
    """Takes the values that a pickle holds only for what loading them does."""
