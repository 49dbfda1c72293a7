"""A replay buffer that is fed a pool's batches."""

import os
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from envloom.client.batch import Batch, frame_of
from envloom.client.learning import store_file
from envloom.client.learning.pairing import (
    LatestRows,
    columns_of,
    end_where_nothing_follows,
    pool_of,
)
from envloom.client.learning.priorities import Priorities
from envloom.client.learning.ring_batch import MAX_CAPACITY, as_array, as_tensor, checked_device
from envloom.client.learning.store_file import Contents, Settings
from envloom.client.learning.stored_observations import Writes
from envloom.client.learning.transition_ring import TransitionRing
from envloom.client.rollout import Rollout
from envloom.shared import system
from envloom.shared.checks import Integer, Number, integer, number, optional, wrong
from envloom.shared.spaces.leaves import array_leaves, map_tree

MAX_SAMPLE_SIZE = 2**24
MAX_STEPS = 2**16  # in a return, and frames in a stack
MAX_POOLS = 64
MAX_PRIORITY, MAX_ALPHA = 3e38, 4  # so that no sum of powers overflows
_CURE = "Give the store a smaller capacity, or frame_stack if observations are stacks of frames."


@dataclass(frozen=True, eq=False)
class Transitions:
    """Transitions from a ``TransitionStore``, a row each, in arrays that the caller owns.

    Each covers the store's ``n_step`` steps, or as many as the store has of its episode.

    Attributes:
        obs: The observation on which the action was chosen.
        actions: That action.
        rewards: What the seat that acted got over those steps, discounted.
        next_obs: The observation that followed them; at an episode's end, its last one.
        terminated: The episode ended, and nothing follows ``next_obs``.
        truncated: The episode was cut short.
        actor: The seat that acted.
        next_actor: The seat to act on ``next_obs``, -1 for none.
        next_masks: The legal actions in ``next_obs`` as dense bools; ``None`` without masks.
        seat_rewards: ``rewards`` for every seat of a game; ``None`` without seats.
        discount: What to multiply the value of ``next_obs`` by, so 0 where ``terminated``.
        index: How many transitions the store was given before this one. ``prioritize`` takes it.
        weights: For a sample by priority, what to multiply each row's loss by; else ``None``.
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
    seat_rewards: Any = None
    discount: Any = None
    index: Any = None
    weights: Any = None


class TransitionStore:
    """The latest ``capacity`` transitions in the batches and rollouts that it is given.

    Args:
        capacity: The number of transitions, from 1 to 2**32.
        device: On ``"cpu"`` samples are NumPy arrays; on any other torch device, tensors.
        n_step: How many steps a sample's rewards cover, where its episode has that many.
        gamma: The discount of one step.
        frame_stack: The length of the observations' first axis, if that is a stack of the latest
            frames, oldest first. Each frame is then kept once.
    """

    def __init__(
        self,
        capacity: Integer,
        device: object = "cpu",
        *,
        n_step: Integer = 1,
        gamma: Number = 0.99,
        frame_stack: Integer | None = None,
    ) -> None:
        self._settings = Settings(
            integer(1, MAX_CAPACITY)("capacity", capacity),
            integer(1, MAX_STEPS)("n_step", n_step),
            _up_to(1, "gamma", gamma),
            optional(integer(1, MAX_STEPS))("frame_stack", frame_stack),
        )
        self._device = checked_device(device)
        self._ring: TransitionRing | None = None
        self._priorities: Priorities | None = None
        self._pools: dict[int, LatestRows] = {}
        # An add is planned first, and changes nothing until it is put here. Whatever reads the
        # store then completes it, so Ctrl-C leaves all of it or none.
        self._unfinished: Writes = []

    @property
    def capacity(self) -> int:
        """The most transitions that it holds."""
        return self._settings.capacity

    @property
    def nbytes(self) -> int:
        """The memory that it has set aside, which it uses as it fills; 0 before the first add."""
        return 0 if self._ring is None else self._ring.nbytes

    def __len__(self) -> int:
        self._finish()
        return 0 if self._ring is None else len(self._ring)

    def __repr__(self) -> str:
        return f"<TransitionStore with {len(self):,} of {self.capacity:,} transitions>"

    def add(self, batch: Batch | Rollout, actions: Any = None) -> None:
        """Copy in the transitions that led to a batch, or those of a rollout.

        A ``valid`` row is stored if its step began at the observation that the store last saw of
        that row, so a batch that is missed or added twice does no harm.

        Args:
            batch: Any batch that a pool has returned, or a ``Rollout``.
            actions: Not needed, and not read: a batch has the actions that its envs got.

        Raises:
            ValueError: The spaces are not made of arrays, or are not those of the earlier batches.
            MemoryError: The system refuses the store's memory, which the first ``add`` takes.
        """
        last = batch.batch if isinstance(batch, Rollout) else batch
        if not isinstance(last, Batch):
            raise TypeError(f"expected a Batch or a Rollout but received {type(batch).__name__}")
        self._finish()
        ring = self._ring_for(last) if self._ring is None else self._ring
        latest, capacity = self._latest_rows(last, ring), self.capacity
        writes: Writes = []
        if isinstance(batch, Rollout):
            steps = latest.read_rollout(batch, ring.obs_leaves, capacity, writes)
        else:
            steps = latest.read_batch(batch, ring.obs_leaves, capacity, writes)
        if steps:
            end_where_nothing_follows(steps.columns)
            ring.plan(steps, latest, self._pools.values(), writes)
        self._unfinished = writes
        self._finish()

    def record_actions(self, batch: Batch, actions: Any) -> None:
        """Do nothing: under ``send`` and ``recv`` too, ``add`` finds the actions in the batch."""

    def sample(
        self,
        size: Integer,
        rng: np.random.Generator | Integer | None = None,
        *,
        alpha: Number = 0,
        beta: Number = 1,
    ) -> Transitions:
        """Draw ``size`` transitions (at most 2**24), with replacement.

        Args:
            size: How many.
            rng: A NumPy generator, or a seed for a new one.
            alpha: A transition's chance goes with ``priority ** alpha``, so 0 draws uniformly.
            beta: ``weights`` go with ``chance ** -beta``, so 1 undoes all of the bias.

        Returns:
            :class:`Transitions`. The largest of a sample's ``weights`` is 1.

        Raises:
            ValueError: The store is empty, or an argument is out of range.
        """
        if isinstance(size, bool) or not isinstance(size, int | np.integer):
            raise TypeError(f"expected an integer size but received {type(size).__name__}")
        if not 0 <= size <= MAX_SAMPLE_SIZE:
            raise ValueError(f"expected a size from 0 to {MAX_SAMPLE_SIZE:,} but received {size}")
        alpha, beta = _up_to(MAX_ALPHA, "alpha", alpha), _up_to(1, "beta", beta)
        ring, rng = self._filled_ring(), np.random.default_rng(rng)
        if alpha:
            return self._gather(*self._current_priorities().draw(int(size), rng, alpha, beta))
        drawn = rng.integers(len(ring), size=int(size))
        return self._gather((drawn + (ring.added - len(ring))) % ring.capacity)

    def prioritize(self, index: Any, priorities: Any) -> None:
        """Set the priorities of transitions. One that has been overwritten since is passed over.

        Args:
            index: A sample's ``index``, as an array or a tensor.
            priorities: A number of 0 or more for each. With 0, it is never drawn by priority.

        Raises:
            ValueError: An index was never given out, or a priority is out of range.
        """
        ring, index, values = self._filled_ring(), as_array(index), as_array(priorities)
        if index.size and index.dtype.kind not in "iu":
            raise TypeError(f"index: expected integers but received {index.dtype}")
        if values.dtype.kind not in "iuf" or values.shape not in (index.shape, ()):
            expected = f"numbers of shape {index.shape}"
            raise ValueError(
                f"priorities: expected {expected} but received {values.dtype} of {values.shape}"
            )
        values = np.broadcast_to(values, index.shape).astype(np.float64).ravel()
        index = index.astype(np.int64).ravel()
        if len(bad := index[(index < 0) | (index >= ring.added)]):
            raise ValueError(wrong("index", f"integers from 0 to {ring.added - 1:,}", int(bad[0])))
        if len(bad := values[~((values >= 0) & (values <= MAX_PRIORITY))]):
            raise ValueError(wrong("priorities", "finite numbers of 0 or more", float(bad[0])))
        held = index >= ring.added - len(ring)
        self._current_priorities().set(index[held] % ring.capacity, values[held])

    def export(self) -> Transitions:
        """Return a copy of all the :class:`Transitions`, oldest first."""
        ring = self._filled_ring()
        return self._gather(np.arange(ring.added - len(ring), ring.added) % ring.capacity)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the store's arguments, transitions and priorities to one file.

        Args:
            path: The file. One that is there is replaced whole, or stays as it was.

        Raises:
            OSError: The file cannot be written.
        """
        ring = self._ring if len(self) else None
        priorities = self._current_priorities() if self._priorities else None
        store_file.write(path, Contents(self._settings, ring, priorities))

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: object = "cpu") -> "TransitionStore":
        """Read what ``save`` wrote. Nothing in the file is run as code.

        Args:
            path: The file.
            device: Where samples go, which the file does not say.

        Returns:
            A store with no open episodes: each row starts afresh from the next batch added.

        Raises:
            ValueError: The file is cut off, damaged, foreign or from a newer release.
        """
        settings, ring, priorities = store_file.read(path)
        options = settings._asdict()
        store = cls(options.pop("capacity"), device, **options)
        store._ring, store._priorities = ring, priorities
        if ring is not None:
            _warn_if_too_large(ring, in_use=ring.nbytes * len(ring) // ring.capacity, stacklevel=3)
        return store

    def __getstate__(self) -> dict[str, Any]:
        self._finish()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_added" in state:  # a pickle of a store whose files had version 1
            old, added = state["_ring"], state["_added"]
            state = vars(TransitionStore(old.capacity, old.device))
            if added:
                rows = old.sample(np.arange(max(added - old.capacity, 0), added))
                state["_ring"] = store_file.ring_of_version_1(
                    old.capacity, map_tree(as_array, rows)
                )
        vars(self).update(state)

    def _finish(self) -> None:
        for target, key, values in self._unfinished:
            target[key] = values
        self._unfinished = []

    def _ring_for(self, batch: Batch) -> TransitionRing:
        spec, settings = frame_of(batch).layout.spec, self._settings
        for space in spec.observation_space, spec.action_space:
            array_leaves(space)  # refuses what is not made of arrays
        columns = columns_of(batch) | {"actor": batch.actor}
        try:
            ring = settings.new_ring(batch.obs, batch.actions, columns)
        except MemoryError as error:
            raise MemoryError(f"{error}. {_CURE}") from None
        _warn_if_too_large(ring, in_use=0, stacklevel=4)
        self._ring = ring
        return ring

    def _latest_rows(self, batch: Batch, ring: TransitionRing) -> LatestRows:
        pools, frame = self._pools, frame_of(batch)
        key = pool_of(frame)
        if key not in pools:
            ring.obs_leaves(batch.obs)  # refuses a pool of other spaces
            if len(pools) >= MAX_POOLS:
                del pools[min(pools, key=lambda x: pools[x].last_heard)]
            pools[key] = LatestRows(frame, ring.observations)
        pools[key].last_heard = ring.added
        return pools[key]

    def _filled_ring(self) -> TransitionRing:
        if not len(self) or self._ring is None:
            raise ValueError("expected at least one transition but the store is empty")
        return self._ring

    def _current_priorities(self) -> Priorities:
        self._priorities = self._priorities or Priorities(self.capacity)
        self._priorities.catch_up(self._filled_ring().added)
        return self._priorities

    def _gather(self, slots: np.ndarray, weights: np.ndarray | None = None) -> Transitions:
        found = self._filled_ring().gather(slots, self._settings.gamma)
        if weights is not None:
            found["weights"] = weights
        if self._device != "cpu":
            found = map_tree(lambda x: as_tensor(x).to(self._device), found)
        return Transitions(**found)


def _up_to(highest: float, name: str, value: object) -> float:
    expected = f"a number from 0 to {highest}"
    if (checked := number(0, expected)(name, value)) > highest:
        raise ValueError(wrong(name, expected, value))
    return checked


def _warn_if_too_large(ring: TransitionRing, *, in_use: int, stacklevel: int) -> None:
    """Warn, and no more: memory is used only as the store fills, which a short run never does."""
    if ring.nbytes > (free := system.available_memory() + in_use):
        message = (
            f"a store of {ring.capacity:,} such transitions takes {ring.nbytes / 1e9:,.1f} GB when "
            f"full, but only {free / 1e9:,.1f} GB of memory are free. {_CURE}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel)
