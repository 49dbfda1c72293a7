"""The one options object behind ``make``, the CLI and the TOML file.

To add an option, add a field here: its check, flag, config key and help text all follow.
"""

from __future__ import annotations

import dataclasses
import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

MAX_ENVS = 1 << 22
MAX_WORKERS = 1024
MAX_SEED = (1 << 64) - (1 << 32)  # leaves room for seed + env_id in a uint64
MAX_COLUMNS = 256

Check = Callable[[str, Any], Any]


def _wrong(name: str, expected: str, value: Any) -> str:
    return f"{name}: expected {expected} but received {value!r:.200}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """`` Did you mean ...?`` with the nearest known word, or nothing."""
    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""


def integer(low: int, high: int) -> Check:
    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(_wrong(name, "an integer", value))
        if not low <= int(value) <= high:
            raise ValueError(_wrong(name, f"an integer from {low:,} to {high:,}", value))
        return int(value)

    return check


def _number(low: float, expected: str) -> Check:
    def check(name: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(_wrong(name, expected, value))
        if not low <= value <= 3e38:  # type: ignore[operator]
            raise ValueError(_wrong(name, expected, value))
        return float(value)

    return check


def _optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def _timeout(name: str, value: Any) -> float | None:
    if value is None or value == math.inf:
        return None
    return _number(1e-3, "at least 0.001 seconds, or None")(name, value)


def _boolean(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(_wrong(name, "true or false", value))
    return bool(value)


def _one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> str:
        if isinstance(value, Enum):  # such as gymnasium.vector.AutoresetMode
            value = value.name.lower()
        if not isinstance(value, str) or value not in choices:
            hint = suggestion(str(value), choices)
            raise ValueError(_wrong(name, f"one of {', '.join(choices)}", value) + f".{hint}")
        return value

    return check


def _byte_count(name: str, value: Any) -> int:
    if isinstance(value, str):
        found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", value.strip().lower())
        if not found:
            raise ValueError(_wrong(name, "bytes, or a size such as '2GB' or '512MiB'", value))
        power = " kmgt".index(found[2] or " ")
        value = int(float(found[1]) * (1024 if found[3] else 1000) ** power)
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return integer(1, 1 << 60)(name, value)


def _folder(name: str, value: Any) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(_wrong(name, "a path", value))
    if "\0" in os.fsdecode(value):
        raise ValueError(_wrong(name, "a path", value))
    return os.path.abspath(os.path.expanduser(os.fsdecode(value)))


def _env_kwargs(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (list, tuple)) and all(isinstance(each, Mapping) for each in value):
        return [dict(each) for each in value]
    raise TypeError(_wrong(name, "a dict, or a list with one dict per env", value))


def _wrappers(name: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, (list, tuple)) or not all(
        callable(each) or (isinstance(each, str) and ":" in each) for each in value
    ):
        raise TypeError(_wrong(name, "a list of callables or 'module:name' strings", value))
    return tuple(value)


def _columns(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(_wrong(name, "a dict from info key to dtype", value))
    if len(value) > MAX_COLUMNS:
        raise ValueError(_wrong(name, f"at most {MAX_COLUMNS} columns", len(value)))
    columns = {}
    for key, wanted in value.items():
        try:
            dtype = np.dtype(wanted)
        except (TypeError, SyntaxError):
            raise TypeError(_wrong(f"{name}[{key!r}]", "a NumPy dtype", wanted)) from None
        if dtype.base.kind not in "biuf":
            raise ValueError(_wrong(f"{name}[{key!r}]", "a numeric or bool dtype", wanted))
        columns[key] = f"{dtype.shape or ''}{dtype.base.name}"
    return columns


def _option(default: Any, check: Check, text: str) -> Any:
    return dataclasses.field(default=default, metadata={"check": check, "help": text})


@dataclass(frozen=True)
class Options:
    """Every keyword of ``make``, checked. docs/options.md describes them."""

    num_envs: int = _option(1, integer(1, MAX_ENVS), "How many envs to run.")
    env_kwargs: Any = _option(None, _optional(_env_kwargs), "Passed to the env's constructor.")
    wrappers: Sequence[Any] = _option((), _wrappers, "Wrappers, applied in order.")
    batched: bool = _option(False, _boolean, "Make each shard one native vector env.")
    num_workers: int | None = _option(
        None, _optional(integer(1, MAX_WORKERS)), "Worker processes. Default: the usable cores."
    )
    seed: int | None = _option(
        None, _optional(integer(0, MAX_SEED)), "Env i first resets with seed + i."
    )
    seeding: str = _option(
        "stream", _one_of("stream", "episode"), "stream: seeded once. episode: a seed each."
    )
    autoreset: str | None = _option(
        None,
        _optional(_one_of("same_step", "next_step", "disabled")),
        "same_step (the default; a batched env's own mode), next_step or disabled.",
    )
    layout: str = _option(
        "minimal",
        _one_of("minimal", "minimal_i16", "minimal_nomask", "debug"),
        "minimal, minimal_i16, minimal_nomask or debug.",
    )
    mask_format: str = _option("dense", _one_of("dense", "bits", "ids"), "dense, bits or ids.")
    check_actions: bool = _option(False, _boolean, "Keep actions that the mask forbids from envs.")
    columns: Mapping[str, Any] | None = _option(
        None, _optional(_columns), "Info keys to carry in shared memory, with their dtypes."
    )
    infos: bool = _option(True, _boolean, "Carry info dicts.")
    fingerprint_every: int = _option(0, integer(0, 1 << 32), "Fingerprint every Nth step.")
    event_capacity: int = _option(0, integer(0, 65_535), "Events kept per env and step.")
    on_fault: str = _option(
        "restart", _one_of("restart", "raise", "retire"), "restart, raise or retire."
    )
    allow_nan: bool = _option(False, _boolean, "Let NaN observations through.")
    fault_reward: float = _option(
        0.0, _number(-3e38, "a finite number"), "The reward of a step that faulted."
    )
    step_timeout: float | None = _option(60.0, _timeout, "Seconds for one env's step.")
    reset_timeout: float | None = _option(300.0, _timeout, "Seconds for one env's reset or call.")
    start_timeout: float | None = _option(600.0, _timeout, "Seconds for one env's constructor.")
    restore_timeout: float = _option(
        30.0, _number(0, "0 or more seconds"), "Seconds for restoring a dead worker's other envs."
    )
    journal_size: int | None = _option(
        None, _optional(integer(0, 1 << 24)), "Actions kept per env. Default: from its time limit."
    )
    memory_limit: int | str | None = _option(
        None, _optional(_byte_count), "Bytes per worker, past which it is recycled."
    )
    fault_budget: int | None = _option(
        10, _optional(integer(0, 1 << 62)), "Faults of one env in a row that are put up with."
    )
    report_dir: str | os.PathLike[str] | None = _option(
        None, _optional(_folder), "Where panic reports go. Default: the user's state folder."
    )
    batch_size: int | None = _option(
        None, _optional(integer(1, MAX_ENVS)), "Envs that recv waits for. Default: all."
    )
    copy: bool = _option(False, _boolean, "Return arrays that the caller owns.")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            checked = field.metadata["check"](field.name, getattr(self, field.name))
            object.__setattr__(self, field.name, checked)
        if isinstance(self.env_kwargs, list) and len(self.env_kwargs) != self.num_envs:
            expected = f"{self.num_envs} dicts, one per env,"
            raise ValueError(_wrong("env_kwargs", expected, len(self.env_kwargs)))
        if self.batch_size is not None and self.batch_size > self.num_envs:
            expected = f"at most num_envs ({self.num_envs})"
            raise ValueError(_wrong("batch_size", expected, self.batch_size))

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Options:
        """Build from keywords, naming the nearest option for a misspelt one."""
        known = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in known:
                hint = suggestion(name, known) or " Arguments for the env go in env_kwargs."
                raise TypeError(f"unknown option {name!r}.{hint}")
        return cls(**keywords)

    def plain(self) -> dict[str, Any]:
        """The options as plain data. The user's own objects travel in the recipe instead."""
        names = (field.name for field in dataclasses.fields(self))
        return {n: getattr(self, n) for n in names if n not in ("env_kwargs", "wrappers")}


@dataclass(frozen=True)
class ResolvedOptions(Options):
    """The options of a running server, which has drawn its seed and counted its workers."""

    num_workers: int = _option(1, integer(1, MAX_WORKERS), "")
    seed: int = _option(0, integer(0, MAX_SEED), "")
