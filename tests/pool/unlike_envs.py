"""Small envs with unlike spaces. Workers and emitted tests import this, so it imports little."""

import os

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete


class Dial(gymnasium.Env):
    """It has `size` actions and entries. Its 12th step of all is a bug, if that is `worn`."""

    def __init__(self, size=2, worn=False):
        self.observation_space, self.action_space = Box(1, 2, (size,)), Discrete(size)
        self.size, self.worn, self.turns, self.shown = size, worn, 0, size

    def action_masks(self):
        return np.arange(self.size) != 0

    def reset(self, seed=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.turns += 1
        if self.worn and self.turns == 12 and not os.environ.get("BUG_IS_FIXED"):
            raise KeyError("worn out")
        return self.observe(), float(action), self.turns % 5 == 0, False, {}

    def observe(self):
        return self.np_random.uniform(1, 2, self.shown).astype(np.float32)


def limited(steps=None):
    return gymnasium.wrappers.TimeLimit(Dial(), steps) if steps else Dial()
