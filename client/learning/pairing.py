"""Finding the transitions in a pool's batches and rollouts, and never one across a gap.

A decision is named by its env's timeline and its *position*: the episode's index and the steps into
it, in one word. A step is paired with a row's latest observation only if it began there.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from envloom.client.batch import Batch, frame_of
from envloom.client.frames import Frame
from envloom.client.learning.stored_observations import UNKNOWN, StoredObservations, Writes
from envloom.client.rollout import Rollout, start_of
from envloom.shared.memory.fields import Phase
from envloom.shared.spaces.leaves import entry_of

Leaves = Callable[[Any], list[np.ndarray]]
_STEP_BITS, _ONE_STEP, _NOWHERE = np.uint64(32), np.uint32(1), np.uint64(2**64 - 1)
# By phase, what to keep of `episode_length`, and what to set. No step begins where an env rests.
_KEPT_STEPS = np.array([0xFFFF_FFFF * (x == Phase.RUNNING) for x in Phase], np.uint64)
_SET_STEPS = np.array([0xFFFF_FFFF * (x > Phase.FRESH) for x in Phase], np.uint64)
_OF_STEP = ("rewards", "terminated", "truncated", "seat_rewards")


class Steps(NamedTuple):
    """Transitions to add, oldest first."""

    obs: list[np.ndarray]
    next_obs: list[np.ndarray]
    actions: Any
    columns: dict[str, np.ndarray]  # the other fields of `Transitions` that they have
    rows: np.ndarray  # each one's place in `LatestRows`
    resumes: np.ndarray | None  # it begins at its row's latest observation; None if all do
    follows: np.ndarray | None  # or at the end of the one of these with this index, unless -1
    goes_on: np.ndarray  # it ends at what is now its row's latest observation
    skipped: int  # earlier ones, for which the store has no room


class LatestRows:
    """What each row of one pool showed last, which is where its next transition begins."""

    def __init__(self, frame: Frame, stored: list[StoredObservations]) -> None:
        layout = frame.layout
        self._agents, self._first_env_id = len(layout.spec.agents), layout.first_env_id
        count = layout.options.num_envs * (self._agents or 1)
        self.last_heard = 0  # how many transitions the store had been given by then
        self._timelines = np.zeros(count, np.uint64)
        self._positions = np.full(count, _NOWHERE, np.uint64)
        self._actor = np.zeros(count, np.int8)
        self._obs = [np.zeros((count, *x.shape), x.dtype) for x in stored]
        # The stored transition that ended there, if one did, and the numbers of its frames.
        self.transitions = np.full(count, UNKNOWN)
        self.numbers = [np.full((count, x.depth), UNKNOWN) for x in stored]

    def read_batch(self, batch: Batch, leaves: Leaves, limit: int, writes: Writes) -> Steps | None:
        """The latest ``limit`` transitions that led to the batch. ``writes`` then remember it."""
        frame = frame_of(batch)
        field = frame.per_env if self._agents else frame.per_row  # which is quicker
        rows, obs, valid = self._rows_of(field("env_id")), leaves(batch.obs), batch.valid
        began = field("step_episode").astype(np.uint64) << _STEP_BITS
        began |= field("episode_length") - _ONE_STEP
        ended = batch.terminated | batch.truncated
        if self._agents:  # one that has not ended with its env has no last observation
            valid = valid & (ended | ~self._per_row(field("terminated") | field("truncated")))
        timelines, now = self._per_row(frame.timelines), self._per_row(_positions(field))
        known = self._positions[rows]
        known[self._timelines[rows] != timelines] = _NOWHERE
        paired, skipped = _latest(valid & (known == self._per_row(began)), limit)
        self._remember(rows, known != now, timelines, now, obs, batch.actor, writes)
        picked = paired.nonzero()[0]
        if not len(picked):
            return None

        columns, actions, next_obs = columns_of(batch), batch.actions, obs
        has_finals = frame.layout.same_step and np.count_nonzero(ended)
        if has_finals or len(picked) < len(paired):
            columns, actions = _picked(columns, picked), entry_of(actions, picked)
            rows, ended, next_obs = rows[picked], ended[picked], [x[picked] for x in obs]
        if has_finals:
            last = picked[ended]
            for target, final in zip(next_obs, leaves(batch.final_obs), strict=True):
                target[ended] = final[last]
            if "next_masks" in columns:
                columns["next_masks"][ended] = batch.final_masks[last]
            if not self._agents:  # who have no turns
                columns["next_actor"][ended] = batch.final_actor[last]
        columns["actor"], before = self._actor[rows], [x.take(rows, 0) for x in self._obs]
        return Steps(before, next_obs, actions, columns, rows, None, None, ~ended, skipped)

    def read_rollout(
        self, rollout: Rollout, leaves: Leaves, limit: int, writes: Writes
    ) -> Steps | None:
        """The same for a rollout, which has both ends of each of its transitions."""
        batch, start = rollout.batch, start_of(rollout)
        frame = frame_of(batch)
        rows, timelines = self._rows_of(frame.per_env("env_id")), self._per_row(frame.timelines)
        began = self._per_row(_positions(start.__getitem__))
        resumes = (self._timelines[rows] == timelines) & (self._positions[rows] == began)
        now, everyone = self._per_row(_positions(frame.per_env)), np.ones(len(rows), bool)
        self._remember(rows, everyone, timelines, now, leaves(batch.obs), batch.actor, writes)
        valid, skipped = _latest(rollout.valid, limit)
        picked: Any = valid.nonzero()
        step, row = picked
        if not len(step):
            return None

        names = (*_OF_STEP, "actor", "next_actor", "next_masks")
        columns = _picked({name: getattr(rollout, name) for name in names}, picked)
        goes_on = ~(columns["terminated"] | columns["truncated"])
        ends_at = np.full((len(valid) + 1, len(rows)), -1)  # by the step that begins there
        ends_at[step + 1, row] = np.where(goes_on, np.arange(len(step)), -1)
        return Steps(
            leaves(entry_of(rollout.obs, picked)),
            leaves(entry_of(rollout.next_obs, picked)),
            entry_of(rollout.actions, picked),
            columns,
            rows[row],
            resumes[row] & (step == 0),
            ends_at[picked],
            goes_on & (step == len(valid) - 1),
            skipped,
        )

    def _rows_of(self, env_ids: np.ndarray) -> np.ndarray:
        envs = env_ids.astype(np.int64) - self._first_env_id
        if not self._agents:
            return envs
        return (envs[:, None] * self._agents + np.arange(self._agents)).ravel()

    def _per_row(self, per_env: np.ndarray) -> np.ndarray:
        return per_env.repeat(self._agents) if self._agents else per_env

    def _remember(
        self,
        rows: np.ndarray,
        moved: np.ndarray,
        timelines: np.ndarray,
        positions: np.ndarray,
        obs: list[np.ndarray],
        actor: np.ndarray,
        writes: Writes,
    ) -> None:
        """Rows that have not moved, as after a reset of others, go on from what they had."""
        targets = [self._timelines, self._positions, self._actor, *self._obs]
        values = [timelines, positions, actor, *obs]
        if np.count_nonzero(moved) < len(moved):
            rows, values = rows[moved], [x[moved] for x in values]
        writes += [(target, rows, value) for target, value in zip(targets, values, strict=True)]
        writes += [(target, rows, UNKNOWN) for target in (self.transitions, *self.numbers)]


def columns_of(batch: Batch) -> dict[str, np.ndarray]:
    """What a batch tells of the steps that led to its rows, but for any autoreset."""
    arrays = {name: getattr(batch, name) for name in _OF_STEP}
    arrays |= {"next_actor": batch.actor, "next_masks": frame_of(batch).dense_masks()}
    return {name: array for name, array in arrays.items() if array is not None}


def end_where_nothing_follows(columns: dict[str, np.ndarray]) -> None:
    """Mark a truncation as terminated too if it leaves no seat or legal action to go on with."""
    if np.count_nonzero(columns["truncated"]):
        is_over = (columns["next_actor"] < 0) & (columns["actor"] >= 0)
        if "next_masks" in columns:
            is_over |= ~columns["next_masks"].any(axis=1)
        columns["terminated"] = columns["terminated"] | columns["truncated"] & is_over


def pool_of(frame: Frame) -> int:
    """A number that all the batches of one pool have, and no other's."""
    return int(frame.timelines[0]) >> 32


def _positions(field: Callable[[str], np.ndarray]) -> np.ndarray:
    phases = field("phase")
    steps = field("episode_length") & _KEPT_STEPS.take(phases) | _SET_STEPS.take(phases)
    return field("episode_index").astype(np.uint64) << _STEP_BITS | steps


def _latest(wanted: np.ndarray, limit: int) -> tuple[np.ndarray, int]:
    """Only the last ``limit`` of the flags that are set, and how many others there were."""
    if wanted.size <= limit:
        return wanted, 0
    skipped = max(int(np.count_nonzero(wanted)) - limit, 0)
    return wanted & (wanted.cumsum().reshape(wanted.shape) > skipped), skipped


def _picked(arrays: Mapping[str, Any], index: Any) -> dict[str, np.ndarray]:
    return {name: array[index] for name, array in arrays.items() if array is not None}
