"""What follows from a fault, with no I/O: who is to blame, and what a new worker must know.

A worker commits a command by publishing its word. Until then the rows before it are untouched,
so a new worker restores its envs to those rows and carries the command out again. Only what
must not happen twice is kept from the first attempt: the faults, as pending ones.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from envloom.shared.faults.status import Status
from envloom.shared.memory.control import Stage, read_mark
from envloom.shared.protocol.messages import PendingFault

OUTSIDE_KILLS_PER_RESTORE = 5
DEATHS_WITHOUT_PROGRESS = 50
UNEXPLAINED_DEATHS = 3
CLEAN_STEPS = 1000


class Blame(NamedTuple):
    code: Status
    stage: Stage
    env: int | None  # the env within the shard whose row shows it; None if no row does


def blame(marker: int, *, in_flight: bool, hung_at: int | None) -> Blame:
    """Judge a death by the marker that the worker left.

    ``hung_at`` is the marker for which the coordinator killed it, if it did. A worker that had
    moved on by the time the signal came was slow, not hung, and its next env is innocent.
    """
    stage, index = read_mark(marker)
    code = Status.CRASH if hung_at is None else Status.TIMEOUT
    if hung_at not in (None, marker):
        return Blame(code, Stage.IDLE, None)
    if stage not in (Stage.STEP, Stage.RESET, Stage.CALL):
        return Blame(code, stage, None)
    if not in_flight:
        return Blame(code, Stage.IDLE, None)
    died_in_reset = stage == Stage.RESET and hung_at is None
    return Blame(Status.RESET_PANIC if died_in_reset else code, stage, index)


@dataclass
class FaultsSinceCommit:
    """What has gone wrong in one shard since the step or reset that it last committed."""

    commits: int = 0
    pending: dict[int, PendingFault] = field(default_factory=dict)
    abandoned: set[int] = field(default_factory=set)  # envs not to rebuild and restore again
    unexplained: int = 0  # deaths by the worker's own hand, outside any env call
    reached: tuple[int, int] = (0, -1)  # a command, and how far the attempts at it got
    _setbacks: Counter[int] = field(default_factory=Counter)

    def at(self, commits: int) -> FaultsSinceCommit:
        return self if commits == self.commits else FaultsSinceCommit(commits)

    def unexplained_death(self, envs: int) -> None:
        """No env is to blame. If it recurs, end the shard's episodes, so that the step differs."""
        self.unexplained += 1
        if self.unexplained >= UNEXPLAINED_DEATHS:
            self.abandoned.update(range(envs))

    def set_back(self, index: int, *, outside: bool) -> None:
        """A worker died over rebuilding an env. If the env did that, it would do it again."""
        self._setbacks[index] += 1
        if not outside or self._setbacks[index] >= OUTSIDE_KILLS_PER_RESTORE:
            self.abandoned.add(index)


class Streaks:
    """Each env's faults in a row, worked out from the faults alone: a clean step costs nothing."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[int, int]] = {}

    def forget(self, envs: range) -> None:
        self._last = {env: x for env, x in self._last.items() if env not in envs}

    def count(self, env: int, episode_index: int, clean_steps: int) -> int:
        episode, streak = self._last.get(env, (0, 0))
        was_loaded = episode_index < episode + bool(clean_steps)  # with an earlier state
        if was_loaded or episode_index > episode + 1 or clean_steps >= CLEAN_STEPS:
            streak = 0
        self._last[env] = episode_index, streak + 1
        return streak + 1
