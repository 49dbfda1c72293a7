"""The one options object behind ``make``, the CLI and the TOML file.

To add an option, add a field and its type in ``AdapterOptions``: its flag and config key follow.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from envloom.shared import checks
from envloom.shared.checks import Flag, Integer, Number, boolean, integer, one_of, optional, timeout
from envloom.shared.checks import suggestion as suggestion

if TYPE_CHECKING:
    from gymnasium.vector import AutoresetMode
    from numpy.typing import DTypeLike

ENVPOOL = "envpool/"  # how the ids of EnvPool's envs begin
MAX_ENVS = 1 << 22
MAX_WORKERS = 1024
MAX_SEED = (1 << 64) - (1 << 32)  # leaves room for seed + env_id in a uint64
_EXIT_STAGES = 4  # threads, exit handlers, files, and the finalizers of imports

Seeding = Literal["stream", "episode"]
Autoreset = Literal["same_step", "next_step", "disabled"]
LayoutName = Literal["minimal", "minimal_i16", "minimal_nomask", "debug"]
MaskFormat = Literal["dense", "bits", "ids"]
OnFault = Literal["restart", "raise", "retire"]
StateBy = Literal["auto", "capture", "replay"]
StartMethod = Literal["template", "spawn", "fork", "inline"]
EnvKwargs = Mapping[str, Any] | Sequence[Mapping[str, Any]]
Wrappers = Sequence[Callable[..., Any] | str]


class CommonOptions(TypedDict, total=False):
    """What a user may pass for each of ``Options``, but for those that a drop-in names."""

    env_kwargs: EnvKwargs | None
    wrappers: Wrappers
    batched: Flag
    pad: Flag
    num_workers: Integer | None
    isolate: Flag
    seed: Integer | None
    seeding: Seeding
    autoreset: Autoreset | AutoresetMode | None
    layout: LayoutName
    mask_format: MaskFormat
    check_actions: Flag
    columns: Mapping[str, DTypeLike] | None
    infos: Flag
    fingerprint_every: Integer
    event_capacity: Integer
    on_fault: OnFault
    allow_nan: Flag
    fault_reward: Number
    step_timeout: Number | None
    reset_timeout: Number | None
    start_timeout: Number | None
    close_timeout: Number | None
    restore_timeout: Number
    standby: Flag
    repeatable: Flag
    state_by: StateBy
    pin: Flag | Sequence[Integer]
    journal_size: Integer | None
    memory_limit: Number | str | None
    memory_cap: Number | str | None
    fault_budget: Integer | None
    report_dir: str | os.PathLike[str] | None
    batch_size: Integer | None
    groups: Integer


class AdapterOptions(CommonOptions, total=False):
    start_method: StartMethod


class VecEnvOptions(CommonOptions, total=False):
    copy: Flag


class MakeOptions(AdapterOptions, VecEnvOptions): ...


def _option(default: object, check: checks.Check[object], text: str) -> Any:
    check = optional(check) if default is None else check
    return dataclasses.field(default=default, metadata={"check": check, "help": text})


@dataclass(frozen=True)
class Options:
    """Every keyword of ``make``, checked. docs/options.md describes them."""

    num_envs: int = _option(1, integer(1, MAX_ENVS), "How many envs to run.")
    env_kwargs: Any = _option(None, checks.keyword_dicts, "Passed to the env's constructor.")
    wrappers: Wrappers = _option((), checks.wrapper_list, "Wrappers, applied in order.")
    batched: bool = _option(False, boolean, "Make each shard one native vector env.")
    pad: bool = _option(False, boolean, "Pad unlike agents and tasks to spaces that hold them all.")
    num_workers: int | None = _option(
        None, integer(1, MAX_WORKERS), "Worker processes. Default: the usable cores."
    )
    isolate: bool = _option(False, boolean, "Give each env a process of its own.")
    start_method: StartMethod = _option(
        "template", one_of(StartMethod), "How workers come to be: template, spawn, fork or inline."
    )
    pin: bool | Sequence[int] = _option(
        False, checks.cores, "Pin the workers: true, or a list of cores."
    )
    seed: int | None = _option(None, integer(0, MAX_SEED), "Env i first resets with seed + i.")
    seeding: Seeding = _option(
        "stream", one_of(Seeding), "stream: seeded once. episode: a seed each."
    )
    autoreset: Autoreset | None = _option(
        None,
        one_of(Autoreset),
        "same_step (the default; a batched env's own mode), next_step or disabled.",
    )
    layout: LayoutName = _option(
        "minimal", one_of(LayoutName), "minimal, minimal_i16, minimal_nomask or debug."
    )
    mask_format: MaskFormat = _option("dense", one_of(MaskFormat), "dense, bits or ids.")
    check_actions: bool = _option(False, boolean, "Keep actions that the mask forbids from envs.")
    columns: Mapping[str, str] | None = _option(
        None, checks.column_dtypes, "Info keys to carry in shared memory, with their dtypes."
    )
    infos: bool = _option(True, boolean, "Carry info dicts.")
    fingerprint_every: int = _option(0, integer(0, 1 << 32), "Fingerprint every Nth step.")
    event_capacity: int = _option(0, integer(0, 65_535), "Events kept per env and step.")
    on_fault: OnFault = _option("restart", one_of(OnFault), "restart, raise or retire.")
    allow_nan: bool = _option(False, boolean, "Let NaN observations through.")
    fault_reward: float = _option(
        0.0, checks.number(-3e38, "a finite number"), "The reward of a step that faulted."
    )
    step_timeout: float | None = _option(60.0, timeout, "Seconds for one env's step.")
    reset_timeout: float | None = _option(300.0, timeout, "Seconds for one env's reset or call.")
    start_timeout: float | None = _option(600.0, timeout, "Seconds for one env's constructor.")
    close_timeout: float | None = _option(30.0, timeout, "Seconds for one env's close.")
    restore_timeout: float = _option(
        30.0,
        checks.number(0, "0 or more seconds"),
        "Seconds for restoring a dead worker's other envs.",
    )
    standby: bool = _option(True, boolean, "Keep a dormant copy of each worker to recover from.")
    repeatable: bool = _option(
        False, boolean, "Vouch that a step may be taken twice, whatever it touches."
    )
    state_by: StateBy = _option(
        "auto", one_of(StateBy), "How a state brings an env to its point: auto, capture or replay."
    )
    journal_size: int | None = _option(
        None, integer(0, 1 << 24), "Actions kept per env. Default: from its time limit."
    )
    memory_limit: int | str | None = _option(
        None, checks.byte_count, "Bytes per worker, past which it is recycled."
    )
    memory_cap: int | str | None = _option(
        None, checks.byte_count, "Bytes that a worker may never pass."
    )
    fault_budget: int | None = _option(
        10, optional(integer(0, 1 << 62)), "Faults of one env in a row that are put up with."
    )
    report_dir: str | os.PathLike[str] | None = _option(
        None, checks.folder, "Where panic reports go. Default: the user's state folder."
    )
    batch_size: int | None = _option(
        None, integer(1, MAX_ENVS), "Envs that recv waits for. Default: all."
    )
    groups: int = _option(1, integer(1, MAX_WORKERS), "Equal groups of envs that step in turn.")
    copy: bool = _option(False, boolean, "Copy even large fields out of shared memory.")
    # No keyword of `make`: the user gave `fault_reward` or `fault_budget`, if only its default.
    chose_fault_terms: dataclasses.InitVar[bool] = False

    def __post_init__(self, chose_fault_terms: bool) -> None:
        object.__setattr__(self, "chose_fault_terms", chose_fault_terms)
        for field in dataclasses.fields(self):
            checked = field.metadata["check"](field.name, getattr(self, field.name))
            object.__setattr__(self, field.name, checked)
        if self.state_by == "replay":
            object.__setattr__(self, "repeatable", True)
        if isinstance(self.env_kwargs, list) and len(self.env_kwargs) != self.num_envs:
            expected = f"{self.num_envs} dicts, one per env,"
            raise ValueError(checks.wrong("env_kwargs", expected, len(self.env_kwargs)))
        if self.batch_size is not None and self.batch_size > self.num_envs:
            expected = f"at most num_envs ({self.num_envs})"
            raise ValueError(checks.wrong("batch_size", expected, self.batch_size))
        if self.num_envs % self.groups:
            expected = f"a number that divides num_envs ({self.num_envs})"
            raise ValueError(checks.wrong("groups", expected, self.groups))
        if self.groups > 1 and self.batch_size is not None:
            raise ValueError("groups does not go with batch_size: a batch is one group")
        if self.pad and self.batched:
            raise ValueError("batched=True does not go with pad=True: that needs single envs")
        if self.isolate and self.num_envs > MAX_WORKERS:
            expected = f"at most {MAX_WORKERS:,} with isolate=True"
            raise ValueError(checks.wrong("num_envs", expected, self.num_envs))
        of_workers = "isolate", "pin", "memory_limit", "memory_cap"
        for name in of_workers if self.start_method == "inline" else ():
            if getattr(self, name):
                raise ValueError(f"{name} is for worker processes: start_method='inline' has none")

    @property
    def inherits(self) -> bool:
        """Whether the envs are built from the learner's own objects."""
        return self.start_method in ("fork", "inline")

    def time_to_close(self, envs: int) -> float:
        """The most that a worker with so many envs may take, with its exit and its template's."""
        return (envs + _EXIT_STAGES) * (self.close_timeout or math.inf)

    def refuse_inheriting(self, by: str) -> None:
        if self.inherits:
            raise ValueError(
                f"start_method: expected 'template' or 'spawn' but received {self.start_method!r}, "
                f"which needs the learner's own process. {by} runs its envs elsewhere."
            )

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Options:
        """Build from keywords, naming the nearest option for a misspelt one."""
        known = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in known:
                hint = suggestion(name, known) or " Arguments for the env go in env_kwargs."
                raise TypeError(f"unknown option {name!r}.{hint}")
        chose = not keywords.keys().isdisjoint(("fault_reward", "fault_budget"))
        options = cls(**keywords, chose_fault_terms=chose)
        if options.isolate and options.num_workers not in (None, options.num_envs):
            raise ValueError("isolate=True does not go with num_workers: each env is given one")
        return options

    def plain(self) -> dict[str, Any]:
        """The options as plain data. The user's own objects travel in the recipe instead."""
        names = [*(field.name for field in dataclasses.fields(self)), "chose_fault_terms"]
        return {n: getattr(self, n) for n in names if n not in ("env_kwargs", "wrappers")}


@dataclass(frozen=True)
class ResolvedOptions(Options):
    """The options of a running server, which has drawn its seed and counted its workers."""

    num_workers: int = _option(1, integer(1, MAX_WORKERS), "")
    seed: int = _option(0, integer(0, MAX_SEED), "")

    def shards(self) -> list[range]:
        """Split each group's envs among its own workers. All callers get one list."""
        return _shards(self.num_envs, self.num_workers, self.groups)


@functools.lru_cache(16)  # so that a thousand workers inherit it, and do not each make their own
def _shards(num_envs: int, num_workers: int, groups: int) -> list[range]:
    within = shard_ranges(size := num_envs // groups, num_workers // groups)
    return [range(k + x.start, k + x.stop) for k in range(0, num_envs, size) for x in within]


def shard_ranges(num_envs: int, num_workers: int) -> list[range]:
    """Split the envs as evenly as they go, the larger shards first."""
    size, extra = divmod(num_envs, num_workers)
    starts = [worker * size + min(worker, extra) for worker in range(num_workers + 1)]
    return [range(starts[worker], starts[worker + 1]) for worker in range(num_workers)]
