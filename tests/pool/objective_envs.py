"""Envs whose rewards are vectors. Workers import this, so it imports little."""

import os

import gymnasium as gym


class Paying(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    reward_space = gym.spaces.Box(-9, 9, (2,))
    reward = (1.0, -1.0)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.reward, False, False, {}


class PayingItsPid(Paying):
    @property
    def reward(self):
        return os.getpid(), -os.getpid()
