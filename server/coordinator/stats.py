"""A pool's counters, read from shared memory without disturbing the workers."""

import functools
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from envloom.server.coordinator.fault_recorder import FaultRecorder
from envloom.server.slots.episode_book import sums_by_task
from envloom.shared import system
from envloom.shared.faults.panic_log import PanicLog, PanicTally
from envloom.shared.memory import control
from envloom.shared.memory.fields import Total
from envloom.shared.options import MAX_WORKERS
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.protocol.stats import (
    Figures,
    LeaseStats,
    Stats,
    WorkerStats,
    recent_stats,
    step_stats,
)

_BYTES_READ_PER_SECOND = 200 << 20


class _Shard(Protocol):
    envs: range
    no_standby: str | None


class Supervising(Protocol):
    """The supervisor, or the inline server."""

    launch: ResolvedLaunch
    log: PanicLog
    control: control.Control
    recorder: FaultRecorder

    @property
    def shards(self) -> Sequence[_Shard]: ...


class Scope(NamedTuple):
    """What statistics cover: some workers, since their counters stood at the last three values."""

    workers: range
    envs: range
    panics: PanicTally
    learner: int | None = None
    began: float = 0
    totals: Any = 0
    books: Any = 0
    busy_ns: Any = 0


def begin_lease(supervisor: Supervising, workers: range, learner: int | None) -> Scope:
    """Count anew for a learner whose workers are idle."""
    envs = range(supervisor.shards[workers[0]].envs.start, supervisor.shards[workers[-1]].envs.stop)
    supervisor.log.of_leases |= dict.fromkeys(workers, panics := PanicTally())
    supervisor.recorder.streaks.forget(envs)
    supervisor.control.step_ns[workers] = 0
    counters = _counters(supervisor, workers, envs)
    return Scope(workers, envs, panics, learner, time.monotonic(), *counters)


def _counters(supervisor: Supervising, workers: range, envs: range) -> tuple[np.ndarray, ...]:
    totals = np.array([supervisor.recorder.committed(worker).totals for worker in workers])
    buffers = supervisor.recorder.buffers
    books = np.array([buffers.part(name, envs) for name in buffers.layout.episode_books])
    return totals, books, supervisor.control.progress[workers, control.BUSY_NS]


def _tasks(supervisor: Supervising, envs: range) -> list[str]:
    tasks = supervisor.launch.recipe.task_names
    return tasks[envs.start : envs.stop] if len(tasks) > 1 else tasks


def _figures(
    supervisor: Supervising, scope: Scope, totals: np.ndarray, books: np.ndarray
) -> Figures:
    sizes = [len(supervisor.shards[worker].envs) for worker in scope.workers]
    tasks, seats = _tasks(supervisor, scope.envs), supervisor.recorder.layout.spec.seats
    sums = [sums_by_task(x, tasks, y) for x, y in zip(books, books - scope.books, strict=True)]
    return {
        **step_stats(totals - scope.totals, sizes),
        **recent_stats(sums[0], [x.values() for x in sums[:seats]]),
        "panics": scope.panics.total,
    }


def _lease(supervisor: Supervising, scope: Scope) -> LeaseStats:
    totals, books, _ = _counters(supervisor, scope.workers, scope.envs)
    return {
        "learner": scope.learner,
        "first_env_id": scope.envs.start,
        "seconds": time.monotonic() - scope.began,
        **_figures(supervisor, scope, totals, books),
    }


def snapshot(
    supervisor: Supervising,
    learners: list[int | None],
    uptime: float,
    leases: Sequence[Scope] = (),
    scope: Scope | None = None,
) -> Stats:
    """With no ``scope`` it is of the whole server, since its start."""
    launch, log = supervisor.launch, supervisor.log
    scope = scope or Scope(range(len(supervisor.shards)), range(launch.options.num_envs), log)
    counts = scope.panics.counts
    totals, books, busy_ns = _counters(supervisor, scope.workers, scope.envs)
    each = zip(scope.workers, totals - scope.totals, busy_ns - scope.busy_ns, strict=True)
    return {
        "name": launch.name or "",
        "env": launch.recipe.name,
        "pid": os.getpid(),
        "private": launch.owner is not None or launch.options.inherits,
        "seed": launch.options.seed + scope.envs.start,
        "spec_hash": supervisor.recorder.layout.spec_hash,
        "uptime_seconds": uptime,
        "learners": learners,
        "leases": [_lease(supervisor, lease) for lease in leases],
        **_figures(supervisor, scope, totals, books),
        "panics_by_status": dict(scope.panics.by_status),
        "restarts": counts["restarts"],
        "recycles": counts["recycles"],
        "collateral": counts["collateral"],
        "restored": counts["restored"],
        "state_lost": counts["state_lost"],
        "signatures": scope.panics.summaries(),
        "report_dir": str(log.folder),
        "workers": [_worker(supervisor, *x) for x in each],
    }


@functools.lru_cache(MAX_WORKERS)
def _standby_memory(pid: int, period: float) -> int:
    """The kernel walks every page for this, so a large standby is measured once in a period."""
    return system.unshared_memory(pid)


def _worker(supervisor: Supervising, index: int, totals: np.ndarray, busy_ns: int) -> WorkerStats:
    words, envs = supervisor.control, supervisor.shards[index].envs
    pid = int(words.notices[index, control.PID])
    standby, memory = int(words.progress[index, control.STANDBY]), system.private_memory(pid)
    of_standby = _standby_memory(standby, time.monotonic() * _BYTES_READ_PER_SECOND // (memory + 1))
    durations = words.step_ns[index][words.step_ns[index] > 0] / 1e9
    ranks = (50, 90, 99)
    times = np.percentile(durations, ranks).tolist() if len(durations) else [None] * len(ranks)
    return {
        "worker": index,
        "pid": pid,
        "standby_pid": standby or None,
        "no_standby": supervisor.shards[index].no_standby,
        "tasks": _tasks(supervisor, envs),
        "num_envs": len(envs),
        "env_steps": int(totals[Total.STEPS] * len(envs) - totals[Total.HELD]),
        "busy_seconds": int(busy_ns) / 1e9,
        "memory_bytes": memory + of_standby,
        "standby_memory_bytes": of_standby,
        "step_seconds": {f"p{rank}": x for rank, x in zip(ranks, times, strict=True)},
    }
