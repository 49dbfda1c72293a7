"""Keeping each step of an evaluation's episodes."""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from envloom.client.frames import Frame
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.spaces.leaves import Leaf, assemble, leaves_of


@dataclass(frozen=True, eq=False, repr=False)
class RecordedEpisode:
    """One episode of ``evaluate(..., record=True)``. One that faulted has the steps before that.

    Attributes:
        obs: ``[steps + 1, ...]``, from the reset's to the last, nested as the space is. Text and
            the like come as tuples. Simultaneous agents are the second axis.
        actions: ``[steps, ...]``, in the same form.
        rewards: ``[steps]``, as a batch has them.
        terminated: The last step reached a terminal state.
        truncated: The last step met a limit.
        seed: The seed of its reset.
    """

    obs: Any
    actions: Any
    rewards: NDArray[np.float64]
    terminated: bool
    truncated: bool
    seed: int

    def __repr__(self) -> str:
        return f"<RecordedEpisode of {len(self.rewards)} steps from seed {self.seed}>"


@dataclass
class _Steps:
    obs: list[list[Any]]  # by step, each leaf's value
    actions: list[list[Any]] = field(default_factory=list)
    rewards: list[np.ndarray] = field(default_factory=list)
    ending: tuple[bool, bool] = False, False


class EpisodeRecorder:
    """``playing`` maps an env's position in the pool to the number of its episode."""

    def __init__(self, layout: MemoryLayout) -> None:
        self._layout, self._spec = layout, layout.spec
        rewards = layout.shown("rewards64")
        assert rewards is not None
        self._rewards, self._open = rewards, dict[int, _Steps]()
        self.episodes: dict[int, RecordedEpisode] = {}

    def begin(self, frame: Frame, playing: Mapping[int, int]) -> None:
        for env, episode in playing.items():
            failed = frame.per_env("engine_status")[env]  # so the row is not this episode's
            obs = [] if failed else [_values(frame, "obs", self._spec.obs_leaves, env)]
            self._open[episode] = _Steps(obs)

    def add_step(self, frame: Frame, playing: Mapping[int, int]) -> None:
        field = frame.per_env
        for env, episode in playing.items():
            steps = self._open[episode]
            steps.ending = bool(field("terminated")[env]), bool(field("truncated")[env])
            name = "final_obs" if self._layout.same_step and any(steps.ending) else "obs"
            steps.obs.append(_values(frame, name, self._spec.obs_leaves, env))
            steps.actions.append(_values(frame, "actions", self._spec.action_leaves, env))
            steps.rewards.append(field(self._rewards.name)[env].copy())

    def finish(self, episode: int, seed: int) -> None:
        steps, spec = self._open.pop(episode), self._spec
        shape = len(steps.rewards), *self._layout.agent_shape, *self._rewards.shape
        self.episodes[episode] = RecordedEpisode(
            self._stacked(spec.observation_space, steps.obs),
            self._stacked(spec.action_space, steps.actions),
            np.array(steps.rewards, np.float64).reshape(shape),
            *steps.ending,
            seed,
        )

    def _stacked(self, space: Space, steps: list[list[Any]]) -> Any:
        parts: list[Any] = []
        for k, leaf in enumerate(leaves_of(space)):
            values = tuple(step[k] for step in steps)
            shape = len(values), *self._layout.agent_shape, *leaf.shape
            parts.append(values if leaf.opaque else np.array(values, leaf.dtype).reshape(shape))
        return assemble(space, parts)


def _values(frame: Frame, name: str, leaves: Sequence[Leaf], env: int) -> list[Any]:
    stored = (frame.per_env(f"{name}.{k}")[env] for k in range(len(leaves)))
    pairs = zip(leaves, stored, strict=True)
    return [pickle.loads(x) if leaf.opaque else x.copy() for leaf, x in pairs]
