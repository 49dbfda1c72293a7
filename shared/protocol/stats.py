"""The keys of ``Pool.stats``, which docs/operations.md explains."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypedDict

import numpy as np

from envloom.shared.faults.panic_log import SignatureSummary
from envloom.shared.memory.fields import Total


class _Sometimes(TypedDict, total=False):
    node: int  # in a cluster
    load: float  # for a watcher
    env_id: int  # in an async pool, where each worker has one env


class WorkerStats(_Sometimes):
    worker: int
    pid: int
    standby_pid: int | None
    no_standby: str | None
    tasks: list[str]  # one for all its envs, or one for each
    num_envs: int
    env_steps: int
    busy_seconds: float
    memory_bytes: int  # with its standby's
    standby_memory_bytes: int
    step_seconds: dict[str, float | None]


class NodeStats(TypedDict, total=False):
    node_id: str
    host: str
    actor_pid: int
    server_pid: int | None
    first_env_id: int
    num_envs: int
    messages: int
    bytes_sent: int
    bytes_received: int


class _ClusterStats(TypedDict, total=False):
    lost_nodes: int
    nodes: list[NodeStats]


class StepStats(TypedDict):
    num_envs: int
    num_workers: int
    env_steps: int
    episodes: int
    mean_return: float | None
    mean_length: float | None
    i16_overflows: int
    event_overflows: int


class EpisodeSums(NamedTuple):
    """Of some envs: over all their ended episodes, and over the latest."""

    envs: float = 0
    episodes: float = 0
    returns: float = 0
    lengths: float = 0
    recent_episodes: float = 0
    recent_returns: float = 0
    recent_lengths: float = 0


class TaskStats(TypedDict):
    num_envs: int
    episodes: int
    mean_return: float | None
    mean_length: float | None
    recent_episodes: int
    recent_return: float | None
    recent_length: float | None


class RecentStats(TypedDict):
    recent_return: float | None
    recent_length: float | None
    tasks: dict[str, TaskStats]
    seats: list[TaskStats]


class Figures(StepStats, RecentStats):
    """What both a whole pool and each of its leases have."""

    panics: int


class _Watched(TypedDict, total=False):
    steps_per_second: float


class LeaseStats(Figures, _Watched):
    learner: int | None  # its pid
    first_env_id: int
    seconds: float


class Stats(Figures, _ClusterStats):
    name: str
    env: str
    pid: int
    private: bool
    seed: int
    spec_hash: int
    uptime_seconds: float
    learners: list[int | None]
    leases: list[LeaseStats]
    panics_by_status: dict[str, int]
    restarts: int
    recycles: int
    collateral: int
    restored: int
    state_lost: int
    signatures: list[SignatureSummary]
    report_dir: str
    workers: list[WorkerStats]


def env_span(lease: LeaseStats) -> str:
    """The ids of a lease's envs, such as "16-31"."""
    return f"{lease['first_env_id']}-{lease['first_env_id'] + lease['num_envs'] - 1}"


def step_stats(totals: np.ndarray, sizes: list[int]) -> StepStats:
    """From each worker's totals and number of envs."""
    total = totals.sum(axis=0)
    episodes = int(total[Total.EPISODES])
    return {
        "num_envs": sum(sizes),
        "num_workers": len(sizes),
        "env_steps": int(totals[:, Total.STEPS] @ sizes - total[Total.HELD]),
        "episodes": episodes,
        "mean_return": float(total[Total.RETURN] / episodes) if episodes else None,
        "mean_length": float(total[Total.LENGTH] / episodes) if episodes else None,
        "i16_overflows": int(total[Total.I16_OVERFLOWS]),
        "event_overflows": int(total[Total.EVENT_OVERFLOWS]),
    }


def recent_stats(
    tasks: Mapping[str, EpisodeSums], seats: Iterable[Iterable[EpisodeSums]]
) -> RecentStats:
    """``seats`` has the parts of each seat's sums, in a turn-based game."""
    whole = _task_stats(summed(tasks.values()))
    return {
        "recent_return": whole["recent_return"],
        "recent_length": whole["recent_length"],
        "tasks": {task: _task_stats(sums) for task, sums in tasks.items()},
        "seats": [_task_stats(summed(parts)) for parts in seats],
    }


def summed(parts: Iterable[EpisodeSums]) -> EpisodeSums:
    return EpisodeSums(*map(sum, zip(*parts, strict=True)))


def sums_behind(task: TaskStats) -> EpisodeSums:
    count, recent = task["episodes"], task["recent_episodes"]
    every = (count * (x or 0) for x in (task["mean_return"], task["mean_length"]))
    latest = (recent * (x or 0) for x in (task["recent_return"], task["recent_length"]))
    return EpisodeSums._make([task["num_envs"], count, *every, recent, *latest])


def _task_stats(sums: EpisodeSums) -> TaskStats:
    count, recent = int(sums.episodes), int(sums.recent_episodes)
    return {
        "num_envs": int(sums.envs),
        "episodes": count,
        "mean_return": sums.returns / count if count else None,
        "mean_length": sums.lengths / count if count else None,
        "recent_episodes": recent,
        "recent_return": sums.recent_returns / recent if recent else None,
        "recent_length": sums.recent_lengths / recent if recent else None,
    }
