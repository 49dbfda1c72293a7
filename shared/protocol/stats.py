"""The keys of ``Pool.stats``, which docs/operations.md explains."""

from typing import TypedDict

import numpy as np

from envloom.shared.faults.panic_log import SignatureSummary
from envloom.shared.memory.fields import Total


class _Sometimes(TypedDict, total=False):
    node: int  # in a cluster
    load: float  # for a watcher


class WorkerStats(_Sometimes):
    worker: int
    pid: int
    standby_pid: int | None
    no_standby: str | None
    num_envs: int
    env_steps: int
    busy_seconds: float
    memory_bytes: int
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


class Stats(StepStats, _ClusterStats):
    name: str
    env: str
    pid: int
    private: bool
    seed: int
    spec_hash: int
    uptime_seconds: float
    learners: list[int | None]
    panics: int
    panics_by_status: dict[str, int]
    restarts: int
    recycles: int
    collateral: int
    restored: int
    state_lost: int
    signatures: list[SignatureSummary]
    report_dir: str
    workers: list[WorkerStats]


def step_stats(totals: np.ndarray, sizes: list[int]) -> StepStats:
    """From each worker's totals and number of envs."""
    summed = totals.sum(axis=0)
    episodes = int(summed[Total.EPISODES])
    return {
        "num_envs": sum(sizes),
        "num_workers": len(sizes),
        "env_steps": int(totals[:, Total.STEPS] @ sizes - summed[Total.HELD]),
        "episodes": episodes,
        "mean_return": float(summed[Total.RETURN] / episodes) if episodes else None,
        "mean_length": float(summed[Total.LENGTH] / episodes) if episodes else None,
        "i16_overflows": int(summed[Total.I16_OVERFLOWS]),
        "event_overflows": int(summed[Total.EVENT_OVERFLOWS]),
    }
