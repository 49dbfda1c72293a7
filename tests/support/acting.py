import gymnasium
import numpy as np


class Acting(gymnasium.Env):
    """It observes what `act(env, action)` returns, and has the given attributes."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, act=lambda env, action: 0, **attributes):
        self.act, self.steps = act, 0
        vars(self).update(attributes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1), {}

    def step(self, action):
        self.steps += 1
        return np.array([self.act(self, action) or 0], float), 0.0, False, False, {}
