"""A pool's counters, read from shared memory without disturbing the workers."""

import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from envloom.server.coordinator.fault_recorder import FaultRecorder
from envloom.server.slots.episode_book import sums_by_task
from envloom.shared.faults.panic_log import PanicTally
from envloom.shared.memory.control import BUSY_NS
from envloom.shared.memory.fields import Total
from envloom.shared.protocol.snapshots import snapshot, worker_stats
from envloom.shared.protocol.stats import Figures, LeaseStats, Stats, recent_stats, step_stats


class Scope(NamedTuple):
    """What statistics cover: some workers, since their counters stood at the last three values."""

    workers: range
    envs: range
    panics: PanicTally
    learner: int | None = None
    totals: Any = 0
    books: Any = 0
    busy_ns: Any = 0


class Counters:
    """This reads the rows that a pool's fault recorder knows to be committed, and its log."""

    def __init__(self, recorder: FaultRecorder) -> None:
        self._recorder, self._words, self._log = recorder, recorder.control, recorder.log
        self._launch, self._layout = recorder.launch, recorder.layout

    def begin_lease(self, workers: range, learner: int | None) -> Scope:
        """Counts anew for a learner whose workers are idle."""
        shards = self._layout.shards[workers.start : workers.stop]
        scope = Scope(workers, range(shards[0].start, shards[-1].stop), PanicTally())
        self._log.of_leases |= dict.fromkeys(workers, scope.panics)
        self._recorder.streaks.forget(scope.envs)
        self._words.step_ns[workers] = 0
        return Scope(
            *scope[:3], learner, *self._read(scope), self._words.progress[workers, BUSY_NS]
        )

    def stats(
        self, learners: list[int | None], leases: Sequence[Scope] = (), scope: Scope | None = None
    ) -> Stats:
        """With no ``scope`` they are of the whole server, since its start."""
        launch, layout = self._launch, self._layout
        scope = scope or Scope(range(len(layout.shards)), range(launch.options.num_envs), self._log)
        totals, books = self._read(scope)
        figures, totals, workers = self._figures(scope, totals, books), totals - scope.totals, []
        busy_ns = self._words.progress[scope.workers, BUSY_NS] - scope.busy_ns
        for worker, own, busy in zip(scope.workers, totals, busy_ns.tolist(), strict=True):
            size, tasks = len(layout.shards[worker]), self._tasks(layout.shards[worker])
            steps = int(own[Total.STEPS] * size - own[Total.HELD])
            workers.append(worker_stats(self._words, worker, tasks, size, steps))
            workers[-1]["busy_seconds"] = busy / 1e9
        return {
            **snapshot(launch, os.getpid(), self._log, figures, workers, panics=scope.panics),
            "name": launch.name or "",
            "private": launch.owner is not None or launch.options.inherits,
            "seed": launch.options.seed + scope.envs.start,
            "spec_hash": layout.spec_hash,
            "learners": learners,
            "leases": list(map(self._lease, leases)),
        }

    def _lease(self, scope: Scope) -> LeaseStats:
        return {
            "learner": scope.learner,
            "first_env_id": scope.envs.start,
            "seconds": time.monotonic() - scope.panics.began,
            **self._figures(scope, *self._read(scope)),
        }

    def _figures(self, scope: Scope, totals: np.ndarray, books: np.ndarray) -> Figures:
        layout, tasks = self._layout, self._tasks(scope.envs)
        sums = [sums_by_task(x, tasks, y) for x, y in zip(books, books - scope.books, strict=True)]
        return {
            **step_stats(totals - scope.totals, [len(layout.shards[k]) for k in scope.workers]),
            **recent_stats(sums[0], [x.values() for x in sums[: layout.spec.seats]]),
            "panics": scope.panics.total,
        }

    def _read(self, scope: Scope) -> tuple[np.ndarray, np.ndarray]:
        """Returns each worker's totals, and each seat's book of episodes."""
        totals = [self._recorder.committed(worker).totals for worker in scope.workers]
        buffers = self._recorder.buffers
        books = [buffers.part(name, scope.envs) for name in buffers.layout.episode_books]
        return np.array(totals), np.array(books)

    def _tasks(self, envs: range) -> list[str]:
        tasks = self._launch.recipe.task_names
        return tasks[envs.start : envs.stop] if len(tasks) > 1 else tasks
