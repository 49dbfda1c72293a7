"""A snapshot of a pool's counters, read from shared memory without disturbing the workers."""

from __future__ import annotations

from typing import Any

import numpy as np

from envloom.server.coordinator.supervisor import Supervisor
from envloom.shared import system
from envloom.shared.faults.panic import replay_command
from envloom.shared.faults.panic_log import PanicLog
from envloom.shared.memory import control
from envloom.shared.memory.layout import Total


def snapshot(supervisor: Supervisor, log: PanicLog, workers: range) -> dict[str, Any]:
    """docs/operations.md lists the keys. Fault counts other than ``panics`` are the server's."""
    totals = np.array([supervisor.recorder.committed(worker).totals for worker in workers])
    each = [_worker(supervisor, index, row) for index, row in zip(workers, totals, strict=True)]
    summed = totals.sum(axis=0)
    episodes = int(summed[Total.EPISODES])
    return {
        "num_envs": sum(worker["num_envs"] for worker in each),
        "num_workers": len(each),
        "env_steps": sum(worker["env_steps"] for worker in each),
        "episodes": episodes,
        "mean_return": float(summed[Total.RETURN] / episodes) if episodes else None,
        "mean_length": float(summed[Total.LENGTH] / episodes) if episodes else None,
        "i16_overflows": int(summed[Total.I16_OVERFLOWS]),
        "event_overflows": int(summed[Total.EVENT_OVERFLOWS]),
        "panics": sum(log.by_worker[worker] for worker in workers),
        "panics_by_status": dict(log.by_status),
        **{name: supervisor.counts[name] for name in ("restarts", "recycles", "collateral")},
        "signatures": [
            {
                "signature": signature,
                "count": bug.count,
                "status": bug.first.code.name,
                "message": bug.first.message[:200],
                "last_time": bug.latest.time,
                "replay": replay_command(bug.first),
            }
            for signature, bug in log.bugs.items()
        ],
        "report_dir": str(log.folder),
        "workers": each,
    }


def _worker(supervisor: Supervisor, index: int, totals: np.ndarray) -> dict[str, Any]:
    words, envs = supervisor.control, supervisor.posts[index].envs
    pid = int(words.notices[index, control.PID])
    durations = words.step_ns[index][words.step_ns[index] > 0] / 1e9
    ranks = (50, 90, 99)
    times = np.percentile(durations, ranks).tolist() if len(durations) else [None] * len(ranks)
    return {
        "worker": index,
        "pid": pid,
        "num_envs": len(envs),
        "env_steps": int(totals[Total.STEPS]) * len(envs),
        "busy_seconds": int(words.progress[index, control.BUSY_NS]) / 1e9,
        "memory_bytes": system.private_memory(pid),
        "step_seconds": {f"p{rank}": time for rank, time in zip(ranks, times, strict=True)},
    }
