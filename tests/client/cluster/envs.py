"""The cluster tests' envs, kept here so that no server has to import Ray and pytest."""

import os
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.support import wait_until


class Walk(gymnasium.Env):
    """Shows its step count, its level and a random number. Action 2 raises."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = spaces.Discrete(3)

    def __init__(self, length=1000, gate=None):
        self.length, self.gate, self.level, self.bonus = length, gate, 0, 0

    def add_bonus(self, amount):
        self.bonus += amount

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._obs(), {"options": options}

    def step(self, action):
        if action == 2:
            raise RuntimeError("a bad move")
        if self.gate:
            wait_until(Path(self.gate).exists, 200)
        self.steps += 1
        return self._obs(), 1.0, self.steps == self.length, False, {"steps": self.steps}

    def _obs(self):
        return np.array([self.steps, self.level, self.np_random.random()])


class Echo(gymnasium.Env):
    observation_space = spaces.Dict(said=spaces.Text(9), count=spaces.Discrete(9))
    action_space = spaces.Text(9)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return {"said": "hello", "count": 0}, {}

    def step(self, action):
        self.count += 1
        return {"said": action, "count": self.count}, 0.0, action == "bye", False, {}


class Level(Walk):
    """Keeps its level in an environment variable."""

    def __init__(self, level):
        super().__init__()
        os.environ["ENVLOOM_TEST_LEVEL"] = level

    def read_level(self):
        return os.environ["ENVLOOM_TEST_LEVEL"]
