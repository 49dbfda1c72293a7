"""Watching a server from outside: its counters, and samples of what its workers are doing.

The samples are plain reads of the control segment, whose words the workers write anyway. So no
worker or learner does anything for a watcher, or ever waits for one.
"""

from __future__ import annotations

import random
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TypedDict

from envloom.client.core.connection import Connection
from envloom.shared.memory import control
from envloom.shared.memory.control import Control, Stage
from envloom.shared.options import ResolvedOptions
from envloom.shared.protocol.stats import LeaseStats, Stats

_WINDOW_SECONDS = 5.0
_MEAN_GAP = 0.005  # between two samples
_SLOWEST = 5
_LEAST_SAMPLES = 3  # fewer say nothing about an env


class SlowEnv(TypedDict):
    env_id: int
    worker: int
    share: float
    seconds_per_step: float | None


class View(Stats):
    window_seconds: float
    steps_per_second: float
    env_share: float
    bottleneck: str | None
    slowest_envs: list[SlowEnv]


@dataclass
class _Tally:
    """How many samples found each thing."""

    samples: int = 0
    busy: Counter[int] = field(default_factory=Counter)  # by worker
    awaited: Counter[int] = field(default_factory=Counter)  # by worker
    inside: Counter[tuple[int, int]] = field(default_factory=Counter)  # by worker and env index

    def add(self, other: _Tally) -> None:
        self.samples += other.samples
        self.busy.update(other.busy)
        self.awaited.update(other.awaited)
        self.inside.update(other.inside)


class Watcher(AbstractContextManager["Watcher"]):
    """A connection that leases nothing. A silent server raises TimeoutError after ``timeout``."""

    def __init__(self, name: str, timeout: float) -> None:
        self._timeout = timeout
        self._connection = Connection.to_named(name, "watcher", timeout)
        welcome = self._connection.welcome
        options = welcome.options
        if welcome.spec:
            self._shards = ResolvedOptions(**options).shards()
        else:  # an async pool, in which each env is a worker
            self._shards = [range(k, k + 1) for k in range(options["num_envs"])]
        self._first_env_id: int = welcome.first_env_id
        self._control = Control.map(welcome.fds[0], len(self._shards))
        self._latest: Stats | None = None
        self._window: deque[tuple[Stats, _Tally]] = deque()  # with the stats before each

    def stats(self) -> Stats:
        """What ``Pool.stats`` gives, for the whole server."""
        return self._connection.stats(self._timeout)

    def watch(self, seconds: float) -> View:
        """Sample for ``seconds``. Returns the stats, with rates over the last few seconds added."""
        self._window.append((self._latest or self.stats(), self._sample(seconds)))
        now = self._latest = self.stats()
        while len(self._window) > 1 and _seconds(self._window[1][0], now) >= _WINDOW_SECONDS:
            self._window.popleft()
        then, tally = self._window[0][0], _Tally()
        for _, part in self._window:
            tally.add(part)
        env_share = max(tally.awaited.values(), default=0) / tally.samples
        side = "envs" if env_share > 0.6 else "learner" if env_share < 0.4 else "both"
        return {
            **now,
            "window_seconds": _seconds(then, now),
            "steps_per_second": (now["env_steps"] - then["env_steps"]) / _seconds(then, now),
            "env_share": env_share,
            "bottleneck": side if now["learners"] else None,
            "slowest_envs": list(self._slowest(tally, then, now)),
            "leases": [
                {**lease, "steps_per_second": _speed(lease, then["leases"], _seconds(then, now))}
                for lease in now["leases"]
            ],
            "workers": [
                {**worker, "load": tally.busy[worker["worker"]] / tally.samples}
                for worker in now["workers"]
            ],
        }

    def _sample(self, seconds: float) -> _Tally:
        tally, deadline = _Tally(), time.monotonic() + seconds
        while not tally.samples or time.monotonic() < deadline:
            # Even gaps could fall in step with the pool, and keep finding the same env.
            time.sleep(random.uniform(0, 2 * _MEAN_GAP))
            self._look(tally)
        return tally

    def _look(self, tally: _Tally) -> None:
        commands = self._control.commands.tolist()
        done = self._control.progress[:, control.DONE].tolist()
        markers = self._control.progress[:, control.MARKER].tolist()
        # A later command has a larger word, so a step that ends between the reads is not counted.
        busy = [worker for worker, command in enumerate(commands) if command > done[worker]]
        # Workers that were given one word make one batch, which waits for the last of them.
        unfinished = {commands[worker] for worker in busy}
        tally.samples += 1
        tally.busy.update(busy)
        tally.awaited.update(w for w, command in enumerate(commands) if command in unfinished)
        for worker in busy:
            stage, index = control.read_mark(markers[worker])
            if stage in (Stage.STEP, Stage.RESET) and index != control.WHOLE_SHARD:
                tally.inside[worker, index] += 1

    def _slowest(self, tally: _Tally, then: Stats, now: Stats) -> Iterator[SlowEnv]:
        before, after = ({x["worker"]: x for x in stats["workers"]} for stats in (then, now))
        for (worker, index), samples in tally.inside.most_common(_SLOWEST):
            if samples < _LEAST_SAMPLES:
                break
            if worker not in after:  # an async env that has been closed
                continue
            shard, share = self._shards[worker], samples / tally.samples
            rows = after[worker]["env_steps"]
            if worker in before and before[worker].get("env_id") == after[worker].get("env_id"):
                rows -= before[worker]["env_steps"]
            each = share * _seconds(then, now) * len(shard) / rows if rows > 0 else None
            env_id = after[worker].get("env_id", self._first_env_id + shard[index])
            yield {"env_id": env_id, "worker": worker, "share": share, "seconds_per_step": each}

    def __exit__(self, *_: object) -> None:
        self._connection.close()


def _speed(lease: LeaseStats, earlier: list[LeaseStats], window: float) -> float:
    """Over the window, or since its start if it began within that."""
    steps, seconds = lease["env_steps"], lease["seconds"]
    for then in earlier if seconds > window else ():
        if then["first_env_id"] == lease["first_env_id"]:
            steps, seconds = steps - then["env_steps"], window
    return steps / seconds


def _seconds(then: Stats, now: Stats) -> float:
    return now["uptime_seconds"] - then["uptime_seconds"]
