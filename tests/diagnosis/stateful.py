"""Stacks whose faults depend on earlier episodes. A committed report names `cartpole`."""

import os
import time

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

from tests.diagnosis import envs


class Wearing(gym.Wrapper):
    """Faults in the step, or in the first reset, that comes after `limit` steps in all."""

    def __init__(self, env, limit=30, stage="step", how="raise"):
        super().__init__(env)
        self.limit, self.stage, self.how, self.wear, self.total = limit, stage, how, 0, 0.0

    def age(self, steps):
        self.wear += steps

    def reset(self, *, seed=None, options=None):
        result = self.env.reset(seed=seed, options=options)
        if self.stage == "reset" and self.wear >= self.limit:
            self.fail()
        return result

    def step(self, action):
        result = self.env.step(action)
        self.wear, self.total = self.wear + 1, self.total + float(result[1])
        if self.stage == "step" and self.wear >= self.limit:
            self.fail()
        return result

    def fail(self):
        self.worn, self.wear = self.wear, -10_000
        if self.how == "raise" and not envs.is_fixed():
            raise KeyError(f"planted at {self.total!r}")  # which has the reward's statistics in it
        envs.strike(self.how)


def normalized(env):
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))


def cartpole(**kwargs):
    return Wearing(normalized(gym.make("CartPole-v1", max_episode_steps=8)), **kwargs)


def lander():
    return Wearing(normalized(gym.make("LunarLander-v3", max_episode_steps=8)))


def dm_control():
    os.environ["MUJOCO_GL"] = "disable"
    env = gym.make("shimmy:dm_control/reacher-easy-v0", max_episode_steps=8)
    return Wearing(normalized(wrappers.FlattenObservation(env)))


class Lives(gym.Wrapper):
    """Ends an episode with each life, and resets the emulator only after the last."""

    over = True

    def reset(self, *, seed=None, options=None):
        result = self.env.reset(seed=seed) if self.over else self.env.step(0)[::4]
        self.lives = self.unwrapped.ale.lives()
        return result

    def step(self, action):
        obs, reward, self.over, cut, info = self.env.step(action)
        return obs, reward, self.over or info["lives"] < self.lives, cut, info


def breakout():
    return Wearing(Lives(gym.make("ale_py:ALE/Breakout-v5")), limit=90)


class Saving(Wearing):
    def snapshot(self):
        return repr((self.wear, self.total)).encode()

    def restore(self, saved):
        wear, total = saved.decode().strip("()").split(",")
        self.wear, self.total = int(wear), float(total)


def saving():
    return Saving(normalized(gym.make("CartPole-v1", max_episode_steps=8)))


class WearingGame(BaseParallelWrapper):
    wear = 0

    def step(self, actions):
        self.wear += 1
        if self.wear == 18:
            envs.strike("raise")
        return super().step(dict.fromkeys(actions, 0))


def crowd():
    return WearingGame(envs.Crowd())


class WearingTurns(BaseWrapper):
    wear = 0

    def step(self, action):
        self.wear += 1
        if self.wear == 20:
            envs.strike("raise")
        super().step(action)


def turns():
    from pettingzoo.classic.rps import rps  # slow, for the other envs

    return WearingTurns(rps.env(max_cycles=3))


class Slow(Wearing):
    """Slow only when it is replayed."""

    def __init__(self):
        super().__init__(envs.Lock(length=2), limit=30)

    def step(self, action):
        time.sleep(0.1 * ("IS_SLOW" in os.environ))
        return super().step(action)


class Drawn(Wearing):
    """Faults only with the offset that its first step had."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=8))
        self.offset, self.first = np.random.default_rng().random(), None

    def step(self, action):
        self.first = self.first or self.offset
        obs, *rest = super().step(action)
        return obs + np.float32(self.offset), *rest

    def fail(self):
        if self.first == self.offset:
            super().fail()


class Brittle(Wearing):
    """The bug is in what the constructor makes, and the fix adds an attribute too."""

    def __init__(self):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=8), limit=999)
        self.table = {"costs": [1] * 29}
        if "CONSTRUCTOR_IS_FIXED" in os.environ:
            self.table, self.spare = {"costs": [1] * 99}, 0

    def step(self, action):
        self.table["costs"][self.wear]
        if "CONSTRUCTOR_IS_FIXED" in os.environ:
            self.spare += 1
        return super().step(action)


def restacked():
    env = gym.make("CartPole-v1", max_episode_steps=8)
    return Wearing(wrappers.ClipReward(env, 0, 1) if "IS_RESTACKED" in os.environ else env, 3)


class WearingVector(gym.vector.VectorWrapper):
    def __init__(self, num_envs):
        env = gym.make_vec("CartPole-v1", num_envs, "vector_entry_point")
        super().__init__(wrappers.vector.NormalizeObservation(env))
        self.wear = 0

    def age(self, steps):
        self.wear += steps

    def step(self, actions):
        self.wear += 1
        if self.wear >= 1000:
            raise KeyError(f"planted at {self.wear}")
        return self.env.step(actions)
