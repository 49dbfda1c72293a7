"""Fills in ``Stats`` from counters. A pool, an async pool and a cluster all do it by these."""

import functools
import time
from collections.abc import Mapping

import numpy as np

from envloom.shared import system
from envloom.shared.faults.panic_log import PanicLog, PanicTally
from envloom.shared.memory.control import BUSY_NS, PID, STANDBY, Control
from envloom.shared.options import MAX_WORKERS
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.protocol.stats import Figures, Stats, WorkerStats

_BYTES_READ_PER_SECOND = 200 << 20


def snapshot(
    launch: ResolvedLaunch,
    pid: int,
    log: PanicLog,
    figures: Figures,
    workers: list[WorkerStats],
    *,
    panics: PanicTally | None = None,
    counts: Mapping[str, int] | None = None,
) -> Stats:
    """Returns those of a private server with this pid, and by default of all that ``log`` has."""
    panics = panics or log
    counts = counts or panics.counts
    return {
        "name": launch.name or f"private-{pid}",
        "env": launch.recipe.name,
        "pid": pid,
        "private": True,
        "seed": launch.options.seed,
        "spec_hash": 0,
        "uptime_seconds": time.monotonic() - log.began,
        "learners": [launch.owner[0]] if launch.owner else [],
        "leases": [],
        **figures,
        "panics_by_status": dict(panics.by_status),
        "restarts": counts.get("restarts", 0),
        "recycles": counts.get("recycles", 0),
        "collateral": counts.get("collateral", 0),
        "restored": counts.get("restored", 0),
        "state_lost": counts.get("state_lost", 0),
        "signatures": panics.summaries(),
        "report_dir": str(log.folder),
        "workers": workers,
    }


def worker_stats(
    words: Control, worker: int, tasks: list[str], num_envs: int, env_steps: int
) -> WorkerStats:
    pid, standby = int(words.notices[worker, PID]), int(words.progress[worker, STANDBY])
    memory, ring = system.private_memory(pid), words.step_ns[worker]
    period = time.monotonic() * _BYTES_READ_PER_SECOND // (memory + 1)
    of_standby, times = standby and _standby_memory(standby, period), np.sort(ring[ring > 0])
    return {
        "worker": worker,
        "pid": pid,
        "standby_pid": standby or None,
        "no_standby": None,
        "tasks": tasks,
        "num_envs": num_envs,
        "env_steps": env_steps,
        "busy_seconds": int(words.progress[worker, BUSY_NS]) / 1e9,
        "memory_bytes": memory + of_standby,
        "standby_memory_bytes": of_standby,
        "step_seconds": {
            f"p{rank}": int(times[len(times) * rank // 100]) / 1e9 if len(times) else None
            for rank in (50, 90, 99)
        },
    }


@functools.lru_cache(MAX_WORKERS)
def _standby_memory(pid: int, period: float) -> int:
    """The kernel walks every page for this, so a large standby is measured once in a period."""
    return system.unshared_memory(pid)
