"""Says which env is to blame for a death, and how often in a row it has been. It does no I/O."""

from typing import NamedTuple

from envloom.shared.faults.status import Status
from envloom.shared.memory.control import Stage, read_mark

DEATHS_WITHOUT_PROGRESS = 50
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
