"""An async pool's shared memory: the control segment, and the counters behind its statistics."""

import numpy as np

from envloom.shared.faults.panic_log import PanicLog
from envloom.shared.faults.status import DEATHS
from envloom.shared.memory.buffers import Regions
from envloom.shared.memory.control import BEAT, IDLE_MARK, MARKER, PID, Control
from envloom.shared.memory.fields import Field
from envloom.shared.memory.layout import RECENT_EPISODES
from envloom.shared.memory.segment import create_sparse_segment
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.protocol.snapshots import snapshot, worker_stats
from envloom.shared.protocol.stats import EpisodeSums, Figures, Stats, WorkerStats, recent_stats

STEPS, _EPISODES, _RETURNS, _LENGTHS = range(4)  # the words of `Table.sums`


class Table:
    """It has a row for each worker that there may be. A row with no pid has no process."""

    def __init__(self, launch: ResolvedLaunch, files: list[int]) -> None:
        """The caller keeps ``files``, which are from ``create``."""
        self._launch, limit = launch, launch.options.num_envs
        self.control = Control.map(files[0], limit)
        self.pids = self.control.notices[:, PID]
        counters: dict = _counters(limit).map(files[1])
        self.sums: memoryview[float] = counters["sums"].data
        self._recent, self._env_ids = counters["recent"], counters["env_ids"]

    @staticmethod
    def create(limit: int) -> list[int]:
        return [x.create(create_sparse_segment) for x in (Control.regions(limit), _counters(limit))]

    def clear(self, worker: int, env_id: int) -> None:
        """Makes a row ready for a new process."""
        words = self.control
        words.commands[worker] = words.progress[worker] = words.step_ns[worker] = 0
        words.progress[worker, MARKER], self._env_ids[worker] = IDLE_MARK, env_id

    def count_episode(self, total: float, length: int) -> None:
        self._recent[int(self.sums[_EPISODES]) % RECENT_EPISODES] = total, length
        self.sums[_EPISODES] += 1
        self.sums[_RETURNS] += total
        self.sums[_LENGTHS] += length

    def stats(self, log: PanicLog, pid: int) -> Stats:
        """``pid`` is the coordinator's."""
        launch, workers = self._launch, np.flatnonzero(self.pids).tolist()
        steps, episodes, returns, lengths = self.sums
        recent = min(episodes, RECENT_EPISODES), *self._recent.sum(axis=0).tolist()
        sums = EpisodeSums(len(workers), episodes, returns, lengths, *recent)
        figures: Figures = {
            "num_envs": len(workers),
            "num_workers": len(workers),
            "env_steps": int(steps),
            "episodes": int(episodes),
            "mean_return": returns / episodes if episodes else None,
            "mean_length": lengths / episodes if episodes else None,
            "i16_overflows": 0,
            "event_overflows": 0,
            **recent_stats({launch.recipe.name: sums}, []),
            "panics": log.total,
        }
        counts = {"restarts": sum(log.by_status[code.name] for code in DEATHS)}
        return snapshot(launch, pid, log, figures, list(map(self._worker, workers)), counts=counts)

    def _worker(self, worker: int) -> WorkerStats:
        tasks, steps = self._launch.recipe.tasks, int(self.control.progress[worker, BEAT])
        stats = worker_stats(self.control, worker, tasks, 1, steps)
        return {**stats, "env_id": int(self._env_ids[worker])}


def _counters(limit: int) -> Regions:
    sums = Field("sums", np.float64, (4,)), Field("recent", np.float64, (RECENT_EPISODES, 2))
    return Regions([*sums, Field("env_ids", np.uint64, (limit,))])
