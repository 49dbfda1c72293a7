"""A rollout: what many steps of a pool showed, as arrays ``[steps, rows, ...]``."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from envloom.client.batch import Batch, IfAny, frame_of
from envloom.shared.memory.fields import Phase
from envloom.shared.spaces.leaves import assemble, leaves_of

if TYPE_CHECKING:
    from envloom.client.adapters.torch_batch import Tensors
    from envloom.client.frames import Frame


def _field(name: str, text: str) -> Any:
    return property(lambda self: self._arrays.get(name), doc=text)


class Rollout:
    """What :meth:`Pool.rollout` returns. Entry ``[t, row]`` is that row's transition at step ``t``.

    A rollout, and every array taken from it, keeps its values for as long as anything holds it.
    """

    __slots__ = ("_arrays", "_batch", "_has_masks", "_layout", "_state")

    def __init__(self, arrays: Mapping[str, np.ndarray], batch: Batch, state: Any = None) -> None:
        self._arrays, self._state = arrays, state
        self._batch, self._layout = batch, frame_of(batch).layout
        self._has_masks = bool(frame_of(batch).mask_format)

    rewards: NDArray[np.float32] = _field("rewards", "The reward of the seat that acted.")
    terminated: NDArray[np.bool_] = _field("terminated", "The episode reached a terminal state.")
    truncated: NDArray[np.bool_] = _field("truncated", "The episode was cut short, or faulted.")
    valid: NDArray[np.bool_] = _field("valid", "The entry is a real transition to learn from.")
    engine_status: NDArray[np.uint8] = _field("engine_status", "A :class:`Status` code.")
    episode_return: NDArray[np.float64] = _field("episode_return", "Of the step's episode so far.")
    episode_length: NDArray[np.uint32] = _field("episode_length", "Of the step's episode so far.")
    actor: NDArray[np.int8] = _field("actor", "The seat that was to act on ``obs``.")
    next_actor: NDArray[np.int8] = _field("next_actor", "The seat to act on ``next_obs``.")
    seat_rewards: IfAny[np.float32] = _field("seat_rewards", "Every seat's reward, in a game.")

    @property
    def obs(self) -> Any:
        """The observations on which the actions were chosen, nested as the space is."""
        return self._nested("obs", self._layout.spec.observation_space)

    @property
    def actions(self) -> Any:
        """Those actions, nested as the space is."""
        return self._nested("actions", self._layout.spec.action_space)

    @property
    def next_obs(self) -> Any:
        """The observations that followed. At an episode's end that is its last, not a reset's."""
        return self._nested("next_obs", self._layout.spec.observation_space)

    @property
    def masks(self) -> IfAny[np.bool_]:
        """The legal actions in ``obs``, as bools in every ``mask_format``; None without masks."""
        return self._arrays["masks"] if self._has_masks else None

    @property
    def next_masks(self) -> IfAny[np.bool_]:
        """The same for ``next_obs``."""
        return self._arrays["next_masks"] if self._has_masks else None

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """The info keys named in ``columns``."""
        return self._under("column.")

    @property
    def extras(self) -> dict[str, np.ndarray]:
        """What the policy returned beside its actions."""
        return self._under("extra.")

    @property
    def is_first(self) -> NDArray[np.bool_]:
        """Whether ``obs`` is the first of its episode."""
        return self._arrays["phase"] == Phase.FRESH

    @property
    def state(self) -> Any:
        """The policy's last state, to pass to the next rollout; None if it has none."""
        return self._state

    @property
    def batch(self) -> Batch:
        """The pool's batch afterwards."""
        return self._batch

    def copy(self) -> Rollout:
        """Return a rollout with arrays of its own, which writes to this one do not reach."""
        arrays = {name: x.copy() for name, x in self._arrays.items()}
        return Rollout(arrays, self._batch.copy(), deepcopy(self._state))

    def torch(self, device: object = "cpu") -> Tensors:
        """The same fields as torch tensors. On the CPU they share the rollout's memory."""
        return importlib.import_module("envloom.client.adapters.torch_batch").Tensors(self, device)

    def __len__(self) -> int:
        return len(self.valid)

    def __reduce__(self) -> tuple[type[Rollout], tuple[object, ...]]:
        return Rollout, (dict(self._arrays), self._batch, self._state)

    def __repr__(self) -> str:
        return "<Rollout of {} steps of {} rows>".format(*self.valid.shape)

    def _nested(self, name: str, space: Any) -> Any:
        return assemble(space, [self._arrays[f"{name}.{k}"] for k in range(len(leaves_of(space)))])

    def _under(self, prefix: str) -> dict[str, np.ndarray]:
        names = [name for name in self._arrays if name.startswith(prefix)]
        return {name.removeprefix(prefix): self._arrays[name] for name in names}


def start_arrays(frame: Frame) -> dict[str, np.ndarray]:
    """What a rollout keeps of the frame before it: where in its episodes each env stood."""
    names = "episode_index", "episode_length", "phase"
    return {f"start.{name}": frame.per_env(name).copy() for name in names}


def start_of(rollout: Rollout) -> dict[str, np.ndarray]:
    """Those fields, by their names in a frame. A store joins rollouts by them."""
    return rollout._under("start.")  # noqa: SLF001
