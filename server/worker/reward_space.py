"""Finds out whether an env's rewards are vectors.

A ``reward_space`` does not settle that: a wrapper that weighs the objectives into one number
leaves it in place. So a rehearsal takes one step and looks. Only if that fails is it guessed.
"""

import math
from collections.abc import Iterator

import numpy as np
from gymnasium import RewardWrapper, spaces

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.recovery.rehearsal import rehearse

_SECONDS = 60.0


class RewardSpaces:
    """This finds the envs' reward spaces, and looks once at each kind of env."""

    def __init__(self, beat: memoryview) -> None:
        self._beat = beat
        self._shapes: dict[object, tuple[int, ...]] = {}

    def of(self, handle: EnvHandle, *, batched: bool) -> spaces.Box | None:
        """Returns None if the rewards are numbers."""
        declared = handle.find("single_reward_space") or handle.find("reward_space")
        if handle.is_game or not isinstance(declared, spaces.Box):
            return None
        if (key := (handle.kind(), declared.shape)) not in self._shapes:
            found = rehearse(
                lambda _: _first_reward(handle), beat=self._beat, seconds=_SECONDS, envs=2
            ).results
            guess = () if any(map(_may_weigh, handle.layers)) else declared.shape
            self._shapes[key] = found[0][batched:] if found else guess
        shape = self._shapes[key]
        if math.prod(shape) <= 1:
            return None
        return declared if shape == declared.shape else spaces.Box(-np.inf, np.inf, shape)


def _may_weigh(layer: object) -> bool:
    return isinstance(layer, RewardWrapper) or type(layer).__name__ == "LinearReward"


def _first_reward(handle: EnvHandle) -> Iterator[tuple[int, ...]]:
    handle.reset(0, None)
    space = handle.env.action_space
    space.seed(0)
    yield np.shape(handle.env.step(space.sample())[1])
