"""A store's arrays. Transitions are numbered from 0, each in slot ``number % capacity``."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from envloom.client.learning.pairing import LatestRows, Steps
from envloom.client.learning.ring_batch import matching_leaves
from envloom.client.learning.stored_observations import UNKNOWN, StoredObservations, Writes
from envloom.shared.spaces.leaves import map_tree, tree_leaves


class TransitionRing:
    """Room for ``capacity`` transitions of single steps. The other arrays give rows' shapes."""

    def __init__(
        self,
        capacity: int,
        obs: Any,
        actions: Any,
        columns: dict[str, np.ndarray],
        *,
        n_step: int,
        frame_stack: int | None,
    ) -> None:
        self.capacity, self.added, self._n_step = capacity, 0, n_step
        self._obs_like = map_tree(lambda x: x[:0].copy(), obs)
        self.observations = [StoredObservations(capacity, x, frame_stack) for x in tree_leaves(obs)]
        if frame_stack and not any(x.is_stack for x in self.observations):
            raise ValueError(
                f"frame_stack: expected observations with a first axis of {frame_stack} but "
                f"received shape {', '.join(str(x.shape) for x in self.observations)}"
            )
        self.actions = map_tree(self._column_like, actions)
        self.columns = {name: self._column_like(x) for name, x in columns.items()}
        if n_step > 1:  # the slot of the episode's next transition, which outlasts this one
            self.columns["successor"] = np.zeros(capacity, np.int64)

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    @property
    def nbytes(self) -> int:
        parts = *self.observations, *tree_leaves(self.actions), *self.columns.values()
        return sum(part.nbytes for part in parts)

    def obs_leaves(self, obs: Any) -> list[np.ndarray]:
        """The arrays of ``obs`` in the order of ``observations``, which they must fit."""
        return [given for _, given in matching_leaves(self._obs_like, obs)]

    def as_obs(self, leaves: Iterable[Any]) -> Any:
        """The reverse: a value for each of ``observations``, nested as the space is."""
        remaining = iter(leaves)
        return map_tree(lambda _: next(remaining), self._obs_like)

    def plan(
        self, steps: Steps, latest: LatestRows, pools: Iterable[LatestRows], writes: Writes
    ) -> None:
        """Add to ``writes`` all that stores ``steps``, which come from the pool of ``latest``."""
        first, count = self.added + steps.skipped, len(steps.rows)
        numbers, oldest = np.arange(first, first + count), max(first + count - self.capacity, 0)
        start, slots = first % self.capacity, numbers % self.capacity
        place = slice(start, start + count) if start + count <= self.capacity else slots
        pairs = [*matching_leaves(self.actions, steps.actions), *self._column_pairs(steps.columns)]
        writes += [(target, place, values) for target, values in pairs]

        goes_on = slice(None) if np.count_nonzero(steps.goes_on) == count else steps.goes_on
        open_rows = steps.rows[goes_on]
        for k, stored in enumerate(self.observations):
            known = latest.numbers[k].take(steps.rows, 0)
            if steps.resumes is not None:
                known[~steps.resumes] = UNKNOWN
            held = partial(self._held, k, oldest, pools)
            frames = stored.plan(
                steps.obs[k], steps.next_obs[k], known, steps.follows, held, writes
            )
            writes.append((stored.numbers, place, frames))
            writes.append((latest.numbers[k], open_rows, frames[goes_on, 1]))

        if self._n_step > 1:
            before = latest.transitions[steps.rows]
            if steps.resumes is not None:
                before[~steps.resumes] = UNKNOWN
            if steps.follows is not None:
                before = np.where(steps.follows >= 0, first + steps.follows, before)
            linked, successor = before >= oldest, self.columns["successor"]
            writes.append((successor, place, UNKNOWN))
            writes.append((successor, before[linked] % self.capacity, slots[linked]))
            writes.append((latest.transitions, open_rows, numbers[goes_on]))
        writes.append((vars(self), "added", first + count))

    def gather(self, slots: np.ndarray, gamma: float) -> dict[str, Any]:
        """The fields of ``Transitions``, each reaching as many of ``n_step`` steps as it can."""
        columns, oldest = self.columns, self.added - len(self)
        of_first = [name for name in ("actor", "rewards", "seat_rewards") if name in columns]
        found: dict[str, Any] = {name: columns[name].take(slots, 0) for name in of_first}
        last, discount = slots, np.full(len(slots), gamma, np.float32)
        if self._n_step > 1:
            last = self._add_later_rewards(slots, found, discount, gamma)
        for name in "terminated", "truncated", "next_actor", "next_masks":
            if name in columns:
                found[name] = columns[name].take(last, 0)
        discount[found["terminated"]] = 0
        return found | {
            "obs": self.as_obs(x.gather(slots, 0) for x in self.observations),
            "next_obs": self.as_obs(x.gather(last, 1) for x in self.observations),
            "actions": map_tree(lambda x: x.take(slots, 0), self.actions),
            "discount": discount,
            "index": oldest + (slots - oldest) % self.capacity,
        }

    def _add_later_rewards(
        self, slots: np.ndarray, found: dict[str, Any], discount: np.ndarray, gamma: float
    ) -> np.ndarray:
        """Returns the slot of each one's last step."""
        columns, last, going = self.columns, slots.copy(), np.arange(len(slots))
        for step in range(1, self._n_step):
            later = columns["successor"][last[going]]
            going, later = going[later >= 0], later[later >= 0]
            if not len(going):
                break
            last[going], discount[going] = later, gamma ** (step + 1)
            rewards, actor = columns["rewards"][later], found["actor"][going]
            # In a game, the return is that of the seat that acted first.
            others = columns["actor"][later] != actor
            rewards[others] = 0
            if "seat_rewards" in found:
                paid = columns["seat_rewards"][later]
                found["seat_rewards"][going] += gamma**step * paid
                rewards[others] = paid[others, np.maximum(actor[others], 0)]
            found["rewards"][going] += gamma**step * rewards
        return last

    def _held(self, k: int, oldest: int, pools: Iterable[LatestRows]) -> list[np.ndarray]:
        """The frames of the transitions from ``oldest`` on, and of what the rows show now."""
        numbers, start = self.observations[k].numbers, oldest % self.capacity
        stop = start + max(self.added - oldest, 0)
        parts = [numbers[start:stop], numbers[: max(stop - self.capacity, 0)]]
        return parts + [rows.numbers[k] for rows in pools]

    def _column_pairs(self, given: dict[str, np.ndarray]) -> list[tuple[np.ndarray, Any]]:
        columns, pairs = self.columns, []
        for name, values in given.items():
            target = columns.get(name)
            if target is None:
                target = self._late_column(name, values)
            elif target.shape[1:] != values.shape[1:]:
                expected = f"{name} of shape {target.shape[1:]}"
                raise ValueError(f"expected {expected} but received {values.shape[1:]}")
            pairs.append((target, values))
        if "seat_rewards" in columns and "seat_rewards" not in given:
            raise ValueError("expected a game with seats but received an env without")
        if "next_masks" in columns and "next_masks" not in given:
            return [*pairs, (columns["next_masks"], True)]
        return pairs

    def _late_column(self, name: str, like: np.ndarray) -> np.ndarray:
        """For masks, which an env may begin to give at any step, or seats, which old files lack."""
        column, size = self._column_like(like), len(self)
        if name == "next_masks":
            column[:size] = True
        else:
            column[:size] = np.nan
            seats = np.maximum(self.columns["actor"][:size], 0)
            column[np.arange(size), seats] = self.columns["rewards"][:size]
        self.columns[name] = column
        return column

    def _column_like(self, rows: np.ndarray) -> np.ndarray:
        return np.zeros((self.capacity, *rows.shape[1:]), rows.dtype)
