"""A pool's counters, read from shared memory without disturbing the workers."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from envloom.server.coordinator.fault_recorder import FaultRecorder
from envloom.server.slots.episode_book import sums_by_task
from envloom.shared import system
from envloom.shared.faults.panic_log import PanicLog
from envloom.shared.memory import control
from envloom.shared.memory.fields import Total
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.protocol.stats import Stats, WorkerStats, recent_stats, step_stats


class _Shard(Protocol):
    envs: range
    no_standby: str | None


class Supervising(Protocol):
    """The supervisor, or the inline server."""

    launch: ResolvedLaunch
    log: PanicLog
    counts: Counter[str]
    control: control.Control
    recorder: FaultRecorder

    @property
    def shards(self) -> Sequence[_Shard]: ...


def snapshot(
    supervisor: Supervising, workers: range, learners: list[int | None], uptime: float
) -> Stats:
    """Fault counts other than ``panics`` are the whole server's."""
    launch, log, counts = supervisor.launch, supervisor.log, supervisor.counts
    totals = np.array([supervisor.recorder.committed(worker).totals for worker in workers])
    each = [_worker(supervisor, index, row) for index, row in zip(workers, totals, strict=True)]
    envs = range(supervisor.shards[workers[0]].envs.start, supervisor.shards[workers[-1]].envs.stop)
    tasks = launch.recipe.tasks
    tasks = tasks[envs.start : envs.stop] if len(tasks) > 1 else tasks
    book = supervisor.recorder.buffers.part("episode_book", envs)
    return {
        "name": launch.name or "",
        "env": launch.recipe.name,
        "pid": os.getpid(),
        "private": launch.owner is not None or launch.options.inherits,
        "seed": launch.options.seed,
        "spec_hash": supervisor.recorder.layout.spec_hash,
        "uptime_seconds": uptime,
        "learners": learners,
        **step_stats(totals, [worker["num_envs"] for worker in each]),
        **recent_stats(sums_by_task(book, tasks)),
        "panics": sum(log.by_worker[worker] for worker in workers),
        "panics_by_status": dict(log.by_status),
        "restarts": counts["restarts"],
        "recycles": counts["recycles"],
        "collateral": counts["collateral"],
        "restored": counts["restored"],
        "state_lost": counts["state_lost"],
        "signatures": log.summaries(),
        "report_dir": str(log.folder),
        "workers": each,
    }


def _worker(supervisor: Supervising, index: int, totals: np.ndarray) -> WorkerStats:
    words, envs = supervisor.control, supervisor.shards[index].envs
    pid, tasks = int(words.notices[index, control.PID]), supervisor.launch.recipe.tasks
    durations = words.step_ns[index][words.step_ns[index] > 0] / 1e9
    ranks = (50, 90, 99)
    times = np.percentile(durations, ranks).tolist() if len(durations) else [None] * len(ranks)
    return {
        "worker": index,
        "pid": pid,
        "standby_pid": int(words.progress[index, control.STANDBY]) or None,
        "no_standby": supervisor.shards[index].no_standby,
        "tasks": tasks[envs.start : envs.stop] if len(tasks) > 1 else tasks,
        "num_envs": len(envs),
        "env_steps": int(totals[Total.STEPS] * len(envs) - totals[Total.HELD]),
        "busy_seconds": int(words.progress[index, control.BUSY_NS]) / 1e9,
        "memory_bytes": system.private_memory(pid),
        "step_seconds": {f"p{rank}": time for rank, time in zip(ranks, times, strict=True)},
    }
