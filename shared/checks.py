"""Checks of a user's arguments. Each names the argument, what it expects and what it received."""

import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any, TypeVar, get_args

import numpy as np

MAX_COLUMNS = 256

Integer = int | np.integer
Number = float | np.floating | Integer
Flag = bool | np.bool_
_T = TypeVar("_T")
Check = Callable[[str, object], _T]  # takes a name and a value, and returns the plain value


def wrong(name: str, expected: str, value: object) -> str:
    return f"{name}: expected {expected} but received {value!r:.200}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """`` Did you mean ...?`` with the nearest known word, or nothing."""
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""


def any_integer(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(wrong(name, "an integer", value))
    return int(value)


def integer(low: int, high: int) -> Check[int]:
    def check(name: str, value: object) -> int:
        if not low <= (whole := any_integer(name, value)) <= high:
            raise ValueError(wrong(name, f"an integer from {low:,} to {high:,}", value))
        return whole

    return check


def number(low: float, expected: str) -> Check[float]:
    def check(name: str, value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(wrong(name, expected, value))
        if not low <= value <= 3e38:  # type: ignore[operator]
            raise ValueError(wrong(name, expected, value))
        return float(value)

    return check


def optional(check: Check[_T]) -> Check[_T | None]:
    return lambda name, value: None if value is None else check(name, value)


def timeout(name: str, value: object) -> float | None:
    if value is None or value == math.inf:
        return None
    return number(1e-3, "at least 0.001 seconds, or None")(name, value)


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(wrong(name, "true or false", value))
    return bool(value)


def one_of(literal: object) -> Check[str]:
    choices = get_args(literal)

    def check(name: str, value: object) -> str:
        if isinstance(value, Enum):  # such as gymnasium.vector.AutoresetMode
            value = value.name.lower()
        if not isinstance(value, str) or value not in choices:
            hint = suggestion(str(value), choices)
            raise ValueError(wrong(name, f"one of {', '.join(choices)}", value) + f".{hint}")
        return value

    return check


def byte_count(name: str, value: object) -> int:
    if isinstance(value, str):
        found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", value.strip().lower())
        if not found:
            raise ValueError(wrong(name, "bytes, or a size such as '2GB' or '512MiB'", value))
        power = " kmgt".index(found[2] or " ")
        value = int(float(found[1]) * (1024 if found[3] else 1000) ** power)
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return integer(1, 1 << 60)(name, value)


def folder(name: str, value: object) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(wrong(name, "a path", value))
    if "\0" in os.fsdecode(value):
        raise ValueError(wrong(name, "a path", value))
    return os.path.abspath(os.path.expanduser(os.fsdecode(value)))


def keyword_dicts(name: str, value: object) -> dict[str, Any] | list[dict[str, Any]]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (list, tuple)) and all(isinstance(each, Mapping) for each in value):
        return [dict(each) for each in value]
    raise TypeError(wrong(name, "a dict, or a list with one dict per env", value))


def wrapper_list(name: str, value: object) -> tuple[object, ...]:
    if not isinstance(value, (list, tuple)) or not all(
        callable(each) or (isinstance(each, str) and ":" in each) for each in value
    ):
        raise TypeError(wrong(name, "a list of callables or 'module:name' strings", value))
    return tuple(value)


def column_dtypes(name: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(wrong(name, "a dict from info key to dtype", value))
    if len(value) > MAX_COLUMNS:
        raise ValueError(wrong(name, f"at most {MAX_COLUMNS} columns", len(value)))
    dtypes = {}
    for key, wanted in value.items():
        try:
            dtype = np.dtype(wanted)
        except (TypeError, SyntaxError):
            raise TypeError(wrong(f"{name}[{key!r}]", "a NumPy dtype", wanted)) from None
        if dtype.base.kind not in "biuf":
            raise ValueError(wrong(f"{name}[{key!r}]", "a numeric or bool dtype", wanted))
        dtypes[key] = f"{dtype.shape or ''}{dtype.base.name}"
    return dtypes


def cores(name: str, value: object) -> bool | list[int]:
    if isinstance(value, (bool, np.bool_)):
        return bool(value)
    if not isinstance(value, (list, tuple, range, np.ndarray)) or not len(value):
        raise TypeError(wrong(name, "true, false or a list of cores", value))
    return [integer(0, 1 << 16)(name, core) for core in value]
