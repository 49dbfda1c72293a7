"""A replay buffer that is fed a pool's batches."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from envloom.client.batch import Batch, frame_of
from envloom.client.learning import store_file
from envloom.client.learning.ring_batch import RingBatch, count_rows, matching_leaves
from envloom.client.rollout import Rollout
from envloom.shared.checks import Integer
from envloom.shared.spaces.actions import read_actions
from envloom.shared.spaces.leaves import array_leaves, assemble, entry_of, map_tree

MAX_SAMPLE_SIZE = 2**24


@dataclass(frozen=True, eq=False)
class Transitions:
    """Transitions from a ``TransitionStore``, a row each, in arrays that the caller owns.

    Attributes:
        obs: The observation on which the action was chosen.
        actions: That action.
        rewards: What the seat that acted got for it.
        next_obs: The observation that followed; at an episode's end, its last one.
        terminated: The episode ended, and nothing follows ``next_obs``.
        truncated: The episode was cut short.
        actor: The seat that acted.
        next_actor: The seat to act on ``next_obs``, -1 for none.
        next_masks: The legal actions in ``next_obs`` as dense bools; ``None`` without masks.
    """

    obs: Any
    actions: Any
    rewards: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    actor: Any
    next_actor: Any
    next_masks: Any = None


class TransitionStore:
    """The latest ``capacity`` transitions of one pool. Give it every batch, in order.

    Args:
        capacity: The number of transitions, from 1 to 2**32.
        device: On ``"cpu"`` samples are NumPy arrays; on any other torch device, tensors.
    """

    def __init__(self, capacity: Integer, device: object = "cpu") -> None:
        self._ring = RingBatch(capacity, device)
        self._added = 0
        # The open half of each row's next transition. A row is an env, or an agent in one.
        self._slot_of: dict[tuple[int, int], int] = {}  # its name is in users' pickles
        self._seen: Any = None
        self._actions: Any = None
        self._has_action = np.zeros(0, bool)

    @property
    def capacity(self) -> int:
        """The most transitions that it holds."""
        return self._ring.capacity

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def __repr__(self) -> str:
        return f"<TransitionStore with {len(self):,} of {self.capacity:,} transitions>"

    def add(self, batch: Batch | Rollout, actions: Any = None) -> None:
        """Copy in a batch, pairing each ``valid`` row with that row's previous observation.

        Args:
            batch: What ``reset``, ``step`` or ``recv`` returned; or a whole ``Rollout``.
            actions: What ``step`` was given, in any of the forms that it takes.
                Leave it out after a reset, and when ``record_actions`` was told of them.
        """
        if isinstance(batch, Rollout):
            self._add_rollout(batch, actions)
            return
        keys = _row_keys(batch)
        seen = {"obs": batch.obs, "actor": batch.actor}
        count_rows(seen)  # refuses observations that are not arrays
        if self._seen is not None:
            matching_leaves(self._seen, seen)
        indices = self._row_indices(keys)
        paired = batch.valid & (indices >= 0)
        rows = np.flatnonzero(paired)
        if actions is not None:
            taken = entry_of(_stacked(batch, actions, needed=paired), rows)
        else:
            rows = rows[self._has_action[indices[rows]]]
            # A batch from a reset, even of some envs, has a row that is not valid.
            if len(keys) and paired.all() and not len(rows):
                raise ValueError(
                    "expected the actions that led to this batch but received none: pass them "
                    "to add, or to record_actions when they are sent"
                )
            taken = entry_of(self._actions, indices[rows]) if len(rows) else None
        if len(rows):
            before = entry_of(self._seen, indices[rows])
            self._ring.push(self._added, {**before, "actions": taken, **_outcome(batch, rows)})
            self._added += len(rows)
        self._remember(keys, indices, seen)

    def _add_rollout(self, rollout: Rollout, actions: Any) -> None:
        if actions is not None:
            raise ValueError("actions: expected none, since a rollout has its own")
        last, valid = rollout.batch, np.nonzero(rollout.valid)
        keys, seen = _row_keys(last), {"obs": last.obs, "actor": last.actor}
        if self._seen is not None:
            matching_leaves(self._seen, seen)
        if count := len(valid[0]):
            kept = tuple(index[-self.capacity :] for index in valid)
            given = {x.name: getattr(rollout, x.name) for x in fields(Transitions)}
            rows = map_tree(lambda x: x[kept], {k: x for k, x in given.items() if x is not None})
            self._ring.push(self._added + count - len(kept[0]), rows)
            self._added += count
        self._remember(keys, self._row_indices(keys), seen)

    def record_actions(self, batch: Batch, actions: Any) -> None:
        """Note the actions chosen for the rows of ``batch``, which has been added.

        This is for ``send`` and ``recv``, where the rows come back in other batches. ``add``
        then finds each row's action by itself.
        """
        keys = _row_keys(batch)
        indices = self._row_indices(keys)
        if (indices < 0).any():
            raise ValueError("expected a batch that has been added but received a new one")
        stacked = _stacked(batch, actions, needed=batch.needs_action)
        self._actions = _put(self._actions, indices, stacked, len(self._has_action))
        self._has_action[indices] = True

    def sample(
        self, size: Integer, rng: np.random.Generator | Integer | None = None
    ) -> Transitions:
        """Draw ``size`` transitions (at most 2**24) uniformly, with replacement.

        ``rng`` is a NumPy generator, or a seed for a new one.
        """
        if isinstance(size, bool) or not isinstance(size, int | np.integer):
            raise TypeError(f"expected an integer size but received {type(size).__name__}")
        if not 0 <= size <= MAX_SAMPLE_SIZE:
            raise ValueError(f"expected a size from 0 to {MAX_SAMPLE_SIZE:,} but received {size}")
        return self._rows(np.random.default_rng(rng).integers(max(len(self), 1), size=int(size)))

    def export(self) -> Transitions:
        """A copy of all the transitions, oldest first."""
        return self._rows(np.arange(len(self)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the transitions to one file. An older file there is replaced whole, or stays."""
        oldest = (self._added - len(self)) % self.capacity
        store_file.write(Path(path), self.capacity, len(self), oldest, self._ring.storage or {})

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: object = "cpu") -> "TransitionStore":
        """Read what ``save`` wrote. Nothing in the file is run as code.

        The store has no open episodes: each row starts afresh from the next batch added.
        A file that is cut off, damaged, foreign or from a newer release is a ``ValueError``.
        """
        names = [field.name for field in fields(Transitions)]
        capacity, rows, transitions = store_file.read(Path(path), names)
        store = cls(capacity, device)
        store._ring.push(0, transitions)
        store._added = rows
        return store

    def _rows(self, positions: np.ndarray) -> Transitions:
        if not self._added:
            raise ValueError("expected at least one transition but the store is empty")
        return Transitions(**self._ring.sample(positions + (self._added - len(self))))

    def _row_indices(self, keys: list[tuple[int, int]]) -> np.ndarray:
        return np.array([self._slot_of.get(key, -1) for key in keys], np.int64)

    def _remember(self, keys: list[tuple[int, int]], indices: np.ndarray, seen: Any) -> None:
        for row in np.flatnonzero(indices < 0).tolist():
            indices[row] = self._slot_of.setdefault(keys[row], len(self._slot_of))
        if len(self._slot_of) > len(self._has_action):
            self._has_action = _grown(self._has_action, len(self._slot_of))
        self._seen = _put(self._seen, indices, seen, len(self._has_action))
        self._has_action[indices] = False


def _row_keys(batch: Batch) -> list[tuple[int, int]]:
    if not isinstance(batch, Batch):
        raise TypeError(f"expected a Batch but received {type(batch).__name__}")
    env_ids = batch.env_id.tolist()
    agent_ids = [0] * len(env_ids) if batch.agent_id is None else batch.agent_id.tolist()
    return list(zip(env_ids, agent_ids, strict=True))


def _stacked(batch: Batch, actions: Any, needed: np.ndarray | None) -> Any:
    """``actions`` in the dtypes and structure of the action space, a row per row of ``batch``."""
    frame = frame_of(batch)
    spec, env_ids = frame.layout.spec, frame.per_env("env_id").tolist()
    leaves = array_leaves(spec.action_space)
    pairs = zip(leaves, read_actions(spec, actions, env_ids, needed), strict=True)
    return assemble(spec.action_space, [np.asarray(column, leaf.dtype) for leaf, column in pairs])


def _outcome(batch: Batch, rows: np.ndarray) -> dict[str, Any]:
    """What the step led to in ``rows``, from before any autoreset."""
    terminated, truncated = batch.terminated[rows], batch.truncated[rows]
    following = {"next_obs": batch.obs, "next_actor": batch.actor}
    masks = frame_of(batch).dense_masks()
    if masks is not None:
        following["next_masks"] = masks
    following = entry_of(following, rows)
    ended = np.flatnonzero(terminated | truncated)
    if len(ended) and batch.final_obs is not None:
        final = {"next_obs": batch.final_obs, "next_actor": batch.final_actor}
        if masks is not None:
            final["next_masks"] = batch.final_masks
        _put(following, ended, entry_of(final, rows[ended]), len(rows))
    flags = {"terminated": terminated, "truncated": truncated}
    return {"rewards": batch.rewards[rows], **flags, **following}


def _put(tree: Any, rows: np.ndarray, values: Any, size: int) -> Any:
    """Write ``values`` to ``rows`` of ``tree``, made or grown to ``size`` rows if need be."""
    if tree is None:
        tree = entry_of(values, rows[:0])
    if count_rows(tree) < size:
        tree = map_tree(lambda array: _grown(array, size), tree)
    for stored, given in matching_leaves(tree, values):
        stored[rows] = given
    return tree


def _grown(array: np.ndarray, size: int) -> np.ndarray:
    return np.concatenate([array, np.zeros((size - len(array), *array.shape[1:]), array.dtype)])
