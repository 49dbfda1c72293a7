"""More envs as people train on them. Workers import this, so it imports little."""

import random

import gymnasium as gym
import numpy as np
from gymnasium import wrappers


class Walk(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=9):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.place = 0, self.draw()
        return np.array([self.place]), {}

    def step(self, action):
        self.steps += 1
        self.place += self.draw() + action
        return np.array([self.place]), self.place, self.steps >= self.length, False, {}

    def draw(self):
        return self.np_random.random()


class GlobalWalk(Walk):
    def draw(self):
        return random.random() + np.random.rand()


class TorchWalk(Walk):
    def __init__(self):
        import torch

        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Linear(64, 64).requires_grad_(False)

    def draw(self):
        import torch

        return float(self.net(torch.rand(64, 64)).mean())


class Counting(Walk):
    """It shows its count of all its steps only now and then."""

    total = 0

    def step(self, action):
        self.total += 1
        obs, reward, *rest = super().step(action)
        return obs, reward + self.total * (self.total % 25 == 0), *rest


def lander(length=40):
    return wrappers.NormalizeObservation(gym.make("LunarLander-v3", max_episode_steps=length))


def hopper():
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(gym.make("Hopper-v5")))


def rendered():
    env = gym.make("CartPole-v1", render_mode="rgb_array")
    return wrappers.ResizeObservation(wrappers.AddRenderObservation(env), (32, 32))


def connect_four():
    from pettingzoo.classic.connect_four import connect_four

    return connect_four.env()


def paper_scissors():
    from pettingzoo.classic.rps import rps

    return rps.parallel_env(max_cycles=7)


def vector(num_envs):
    env = gym.make_vec("CartPole-v1", num_envs, vectorization_mode="vector_entry_point")
    env = wrappers.vector.NormalizeObservation(wrappers.vector.RecordEpisodeStatistics(env))
    return wrappers.vector.NormalizeReward(env)
