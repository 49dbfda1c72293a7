"""Envs that show what they were given."""

import os

import gymnasium
import numpy as np
from gymnasium import spaces


class Plain(gymnasium.Env):
    """Counts its steps. Action 1 raises, and action 2 ends its process."""

    observation_space = spaces.Box(-1e9, 1e9, (2,), np.float64)
    action_space = spaces.Discrete(3)
    reward, info = 1.0, None

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.given_seed, self.steps = seed, 0
        return self._obs(), dict(self.info or {})

    def step(self, action):
        if action == 1:
            raise ValueError("asked to")
        if action == 2:
            os._exit(3)
        self.steps += 1
        return self._obs(), self.reward, False, False, dict(self.info or {})

    def _obs(self):
        return np.array([self.steps, self.np_random.random()])

    def apply(self, function):
        return function(self)


SINGLETON = Plain()


def singleton():
    return SINGLETON
