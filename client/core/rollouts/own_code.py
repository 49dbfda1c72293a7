"""Which code is the user's own, and which names a piece of code reads."""

from __future__ import annotations

import dis
import functools
import importlib.machinery
import importlib.metadata
import marshal
import operator
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

# A policy gets and returns their objects, so they are never copied, however they are installed.
_SHARED = {"envloom", "gymnasium", "numpy", "torch"}
_INSTALLED = {"site-packages", "dist-packages"}
_STANDARD = {Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "platstdlib")}
_BY_COMPUTED_NAME = {"getattr", "attrgetter", "vars", "__dict__", "globals", "eval", "exec"}
_HEAP_TYPE = 1 << 9  # in `type.__flags__`: the class was made while the program ran


def is_own_module(name: object) -> bool:
    """Whether a module is the script, or Python code that is not installed as a library."""
    if not isinstance(name, str) or (top := name.partition(".")[0]) in _SHARED:
        return False
    module = sys.modules.get(name)
    if name == "__main__" or module is None:
        return True
    for chosen in cloudpickle.list_registry_pickle_by_value():
        if f"{name}.".startswith(f"{chosen}."):
            return True
    found = getattr(module, "__dict__", {})
    if place := found.get("__file__") or next(iter(found.get("__path__", ())), None):
        return _is_own_place(place)
    # With no file, it is built in, a part of a library, or made by the program itself.
    return is_own_module(top) if top != name else top not in sys.stdlib_module_names


@functools.cache
def _is_own_place(place: str) -> bool:
    path = Path(place)
    is_compiled = place.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
    is_standard = _STANDARD.intersection(path.resolve().parents)
    if is_compiled or is_standard or _INSTALLED.intersection(path.parts):
        return False
    return not any(path in _installed_in(folder) for folder in path.parents)


@functools.cache
def _installed_in(folder: Path) -> set[Path]:
    """What ``pip install --target`` has put there. An editable install has no such record."""
    records = map(importlib.metadata.PathDistribution, folder.glob("*.dist-info"))
    return {folder / file for record in records for file in record.files or ()}


def is_copied(value: object) -> bool:
    """Whether it is a module, class or function that a worker is not to import by its name."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return is_own_module(vars(value).get("__name__"))
    if kind is not types.FunctionType and not issubclass(kind, type):
        return False
    # An exception keeps its class, by which the learner catches it.
    if isinstance(value, type) and (not is_python_class(value) or issubclass(value, BaseException)):
        return False
    return is_own_module(value.__module__) or not _is_found_by_name(value)


def is_python_class(kind: type) -> bool:
    return bool(kind.__flags__ & _HEAP_TYPE)


def _is_found_by_name(value: Any) -> bool:
    try:
        return operator.attrgetter(value.__qualname__)(sys.modules[value.__module__]) is value
    except (AttributeError, KeyError):
        return False


def library_place_of(marker: object) -> tuple[types.ModuleType, str] | None:
    """A library's module and name for an object with no state, of which a copy would be useless."""
    if type(marker) is object:
        return _place_anywhere(marker)
    return _place_in([type(marker).__module__], marker)


@functools.lru_cache(maxsize=1024)
def _place_anywhere(marker: object) -> tuple[types.ModuleType, str] | None:
    return _place_in(list(sys.modules), marker)


def _place_in(modules: list[str], marker: object) -> tuple[types.ModuleType, str] | None:
    for name in modules:
        if type(module := sys.modules.get(name)) is types.ModuleType:
            for key, value in list(vars(module).items()):
                if value is marker and not is_own_module(name):
                    return module, key
    return None


class Reading(NamedTuple):
    """What a function's code reads, with the code of the functions that it defines."""

    compiled: bytes
    globals: tuple[str, ...]
    names: tuple[str, ...]  # globals, attributes, and strings that could be either
    imports: tuple[tuple[str, int], ...]  # each module's name, and its leading dots
    computes_names: bool


def reading_of(code: types.CodeType) -> Reading:
    return _reading_of(code, code.co_filename)  # which two equal codes need not share


@functools.lru_cache(maxsize=8192)
def _reading_of(code: types.CodeType, _: str) -> Reading:
    found, names, imports = list[str](), list(code.co_names), list[tuple[str, int]]()
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for k, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            found.append(step.argval)
        elif step.opname == "IMPORT_NAME":
            imports.append((step.argval, steps[k - 2].argval))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = reading_of(constant)
            found += inner.globals
            names += inner.names
            imports += inner.imports
        for text in constant if isinstance(constant, tuple) else [constant]:
            if isinstance(text, str) and text.replace(".", "_").isidentifier():
                names += [text, *text.split(".")]
    return Reading(
        marshal.dumps(code),
        tuple(dict.fromkeys(found)),
        tuple(dict.fromkeys(names)),
        tuple(imports),
        not _BY_COMPUTED_NAME.isdisjoint(names),
    )
