"""Stopping a learner that cannot drop a row, before faults can teach it anything.

Such a learner takes a faulted step for a time limit that cost nothing, and may learn to seek it.
"""

from __future__ import annotations

import numpy as np

from envloom.client.batch import Batch, frame_of
from envloom.client.pool import Pool, core_of
from envloom.shared.errors import FaultBudgetError
from envloom.shared.faults.panic import explain

_FIRST_FEW = 10
_EPISODES_PER_FAULT = 100
_MOST_SAVED = 100  # faults, so that a long clean past does not hide those that begin late


class Allowance:
    """How many more episodes faults may end: a few, and one for every hundred that end."""

    def __init__(self) -> None:
        self.episodes = self.faulted = self._faults = 0
        self._left = _FIRST_FEW * _EPISODES_PER_FAULT  # in hundredths, which add up exactly

    def earn(self, episodes: int) -> None:
        self.episodes += episodes
        self._left += episodes

    def spend(self, episodes: int, faults: int) -> bool:
        """Whether it is used up. One fault can end many episodes, as a worker's death does."""
        self.faulted, self._faults = self.faulted + episodes, self._faults + faults
        self._left = min(self._left, _MOST_SAVED * _EPISODES_PER_FAULT)
        self._left -= episodes * _EPISODES_PER_FAULT
        return self._left < 0 and self._faults > _FIRST_FEW


class FaultShare:
    """Counts the episodes of an adapter's steps, and raises once faults end too many of them."""

    def __init__(self, pool: Pool, library: str) -> None:
        self._pool, self._library, self._allowance = pool, library, Allowance()
        options = core_of(pool).layout.options
        self._applies = options.on_fault == "restart" and not options.plain()["chose_fault_terms"]
        self._has_agents = bool(pool.agents)

    def count(self, batch: Batch, dones: np.ndarray, envs: np.ndarray | None = None) -> None:
        """``dones`` marks the rows that ended, of the ``envs`` that stepped; by default of all."""
        if not self._applies:
            return
        frame, rows = frame_of(batch), slice(None) if envs is None else envs
        if self._has_agents:  # an episode is the env's
            dones = (frame.per_env("terminated") | frame.per_env("truncated"))[rows]
        self._allowance.earn(int(np.count_nonzero(dones)))
        if frame.is_quiet():
            return
        faulted = dones & ~frame.per_env("valid")[rows] & (frame.per_env("engine_status")[rows] > 0)
        latest = core_of(self._pool).scheduler.faults.latest
        if faulted.any() and self._allowance.spend(int(faulted.sum()), len(latest) or 1):
            panic, counts = (latest or self._pool.panics())[-1], self._allowance
            error = FaultBudgetError(
                f"faults have ended {counts.faulted:,} of {counts.episodes:,} episodes, and lately "
                f"more than one in a hundred. {self._library} takes each for a time limit that "
                "costs nothing, so an agent may learn to seek them. Mend the env, or say what a "
                "fault is worth with fault_reward, or put up with them by giving a fault_budget. "
                f"The last fault:\n{explain(panic)}",
                panic,
            )
            error.batch = batch
            raise error
