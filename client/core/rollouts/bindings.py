"""In the learner: finding all that a policy's code can read of the user's code and data.

A *binding* is one name and its value: a global, a class's attribute, a closure's variable or a
function's defaults. From a function, the search follows the globals that its code loads. From a
class it follows every attribute. From a module it follows the names that any code found has in it.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import importlib.util
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from envloom.client.core.rollouts import copies
from envloom.client.core.rollouts.own_code import Reading, is_copied, is_own_module, reading_of

PLAIN = frozenset({int, float, complex, bool, str, type(None)})
CACHED = type(functools.lru_cache(len))
# What a new class has by itself, and hooks that have done their work.
_NOT_BOUND = {
    *("__module__", "__slots__", "__orig_bases__", "__dict__", "__weakref__", "_abc_impl"),
    *("__init_subclass__", "__annotate_func__"),
}
_SLOTS = types.MemberDescriptorType, types.GetSetDescriptorType


@dataclass(eq=False)
class Namespace:
    """A module's or a function's globals. The worker makes a module of them."""

    values: dict[str, Any]
    is_open: bool = False  # code holds the module itself, and may read any of its names

    @property
    def name(self) -> str:
        return str(self.values.get("__name__"))

    @property
    def is_imported(self) -> bool:
        return getattr(sys.modules.get(self.name), "__dict__", None) is self.values


@dataclass(eq=False)
class Binding:
    owner: object
    name: str
    value: object
    label: str
    is_begun: bool = False

    @property
    def key(self) -> tuple[int, str]:
        """The same for every search, as long as the program does not run on."""
        return id(self.owner.values if isinstance(self.owner, Namespace) else self.owner), self.name


@dataclass(eq=False)
class Call:
    """A call that loading the pickle makes."""

    function: Callable[..., object]
    arguments: tuple[object, ...]


class Search:
    """The search for one policy. It goes on whenever the pickler meets code that is new."""

    def __init__(self) -> None:
        self._namespaces: dict[int, Namespace] = {}
        self._open: list[Namespace] = []
        self._seen: dict[int, object] = {}
        self._bindings: dict[tuple[int, str], Binding] = {}
        self._names: dict[str, None] = {"__getattr__": None}
        self._due: deque[object] = deque()
        self._code: list[Binding | Call] = []
        self._data: dict[Binding, None] = {}

    def namespace(self, values: dict[str, Any]) -> Namespace:
        if id(values) not in self._namespaces:
            self._namespaces[id(values)] = Namespace(values)
        return self._namespaces[id(values)]

    def globals_of(self, function: types.FunctionType) -> Namespace | types.ModuleType:
        """A function that a library made, such as a decorator's, keeps the library's globals."""
        found = self.namespace(function.__globals__)
        is_librarys = found.is_imported and not is_own_module(found.name)
        return sys.modules[found.name] if is_librarys else found

    def steps_from(self, code: object) -> list[Binding | Call]:
        """What fills in this module, class or function, and all that it newly leads to.

        Code comes before data, and the user's own objects last, since loading them runs code.
        """
        self._due.append(code)
        while self._due:
            if id(value := self._due.popleft()) in self._seen:
                continue
            self._seen[id(value)] = value
            if isinstance(value, type):
                self._search_class(value)
            elif isinstance(value, types.FunctionType):
                self._search_function(value)
            else:
                self._open_up(self.namespace(vars(value)))
        steps = [*self._code, *sorted(self._data, key=lambda x: is_copied(type(x.value)))]
        self._code, self._data = [], {}
        return steps

    def _bind(self, owner: object, name: str, value: object, label: str) -> None:
        new = Binding(owner, name, value, label)
        binding = self._bindings.setdefault(new.key, new)
        code = _code_in(value)
        if code is None:
            if not binding.is_begun:  # though it is due later: this code may run before then
                self._data[binding] = None
        elif binding is new:
            self._code.append(binding)
            self._due.extend(filter(is_copied, code))

    def _bind_globals(self, namespace: Namespace, names: Iterable[str]) -> None:
        for name in names:
            if name in namespace.values and name != "__builtins__":
                self._bind(namespace, name, namespace.values[name], f"{namespace.name}.{name}")

    def _search_class(self, kind: type) -> None:
        self._due.extend(filter(is_copied, [type(kind), *kind.__bases__]))
        for name, value in list(vars(kind).items()):
            is_slot = type(value) in _SLOTS and value.__objclass__ is kind
            if name not in _NOT_BOUND and not is_slot:
                self._bind(kind, name, value, f"{kind.__qualname__}.{name}")
        if isinstance(kind, abc.ABCMeta):
            for registered in abc._get_dump(kind)[0]:  # type: ignore[attr-defined]  # noqa: SLF001
                self._code.append(Call(abc.ABCMeta.register, (kind, registered())))

    def _search_function(self, function: types.FunctionType) -> None:
        label, held = function.__qualname__, []
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):  # noqa: B905
            with contextlib.suppress(ValueError):  # it has no value yet
                held.append(cell.cell_contents)
                self._bind(cell, "cell_contents", held[-1], f"{name}, which {label} holds,")
        for name in "__defaults__", "__kwdefaults__":
            if defaults := getattr(function, name):
                self._bind(function, name, defaults, f"a default argument of {label}")
        for name, value in list(vars(function).items()):
            self._bind(function, name, value, f"{label}.{name}")
        if isinstance(namespace := self.globals_of(function), Namespace):
            self._search_code(reading_of(function.__code__), namespace, held)

    def _search_code(self, reading: Reading, namespace: Namespace, held: list[Any]) -> None:
        self._bind_globals(namespace, reading.globals)
        new = [name for name in reading.names if name not in self._names]
        self._names |= dict.fromkeys(new)
        for each in self._open:
            self._bind_globals(each, new)
        held = held + [namespace.values.get(name) for name in reading.globals]
        for module in _imported_by(reading, namespace):
            self._code.append(Call(copies.ignore, (module,)))
            self._due.append(module)
            held.append(module)
        for module in (x for x in held if issubclass(type(x), types.ModuleType)):
            if not is_copied(module):
                self._code += [Call(copies.ignore, (x,)) for x in _submodules(module, reading)]
            elif reading.computes_names:
                self._bind_all(self.namespace(vars(module)))
        if "globals" in reading.globals or "eval" in reading.globals:
            self._open_up(namespace)
            self._bind_all(namespace)

    def _bind_all(self, namespace: Namespace) -> None:
        self._bind_globals(namespace, [x for x in namespace.values if not x.startswith("__")])

    def _open_up(self, namespace: Namespace) -> None:
        if namespace.is_open:
            return
        namespace.is_open = True
        self._open.append(namespace)
        values = {name: x for name, x in namespace.values.items() if not name.startswith("__")}
        plain = {name: x for name, x in values.items() if type(x) in PLAIN}
        self._code.append(Call(copies.open_module, (namespace, plain, list(values))))
        self._bind_globals(namespace, [x for x in namespace.values if x in self._names])


def _code_in(value: Any) -> list[object] | None:
    """The modules, classes and functions that a value is made of; None if it may hold data."""
    kind = type(value)
    if kind in PLAIN:
        return []
    if kind is types.FunctionType or issubclass(kind, type | types.ModuleType):
        return [value]
    if kind in (staticmethod, classmethod, CACHED):
        return _code_in(value.__wrapped__)
    if kind is property:
        parts = [_code_in(x) for x in (value.fget, value.fset, value.fdel)]
        return None if None in parts else [x for part in parts for x in part or ()]
    return None


def _imported_by(reading: Reading, namespace: Namespace) -> list[types.ModuleType]:
    """The user's modules that code imports as it runs, with their packages."""
    names = []
    for name, dots in reading.imports:
        with contextlib.suppress(ImportError):
            package = namespace.values.get("__package__")
            parts = importlib.util.resolve_name("." * dots + name, package).split(".")
            names += [".".join(parts[: k + 1]) for k in range(len(parts))]
    if {"import_module", "__import__", "modules"}.intersection(reading.names):
        names += [namespace.name, *reading.names]
    return [sys.modules[name] for name in names if is_copied(sys.modules.get(name))]


def _submodules(package: Any, reading: Reading) -> list[types.ModuleType]:
    """Those that code may reach through a library's package, which need not import them."""
    found = []
    for name in reading.names if "__path__" in vars(package) else ():
        if module := sys.modules.get(f"{package.__name__}.{name}"):
            found += [module, *(_submodules(module, reading) if module is not package else ())]
    return found
