"""Envs whose state is hard to take. Workers import this, so it imports little."""

import ctypes
import itertools
import os
from pathlib import Path

import gymnasium as gym

from tests.recovery.stacks import Walk

_HEAP = {}


class Leveled(Walk):
    level = 0

    def raise_level(self, by):
        self.level += by

    def step(self, action):
        if action == 1 and self.level == 13 and self.steps == 7:
            raise RuntimeError("an unlucky level")
        obs, reward, *rest = super().step(action)
        return obs + self.level, reward, *rest


class Generating(Walk):
    """Its generator outlives an episode, and cannot be pickled."""

    def __init__(self):
        super().__init__()
        self.levels = (level for level in itertools.count())

    def draw(self):
        return float(next(self.levels))


class GeneratingAnew(Generating):
    def reset(self, **kwargs):
        self.levels = (level * level for level in itertools.count())
        return super().reset(**kwargs)


class InItsClass(Walk):
    count = 0

    def draw(self):
        InItsClass.count += 1
        return float(InItsClass.count)


class Cell:
    """Pickles without a complaint, and without its value."""

    def __init__(self):
        self.value = ctypes.c_double(0)

    def __reduce__(self):
        return Cell, ()


class BehindAHandle(Walk):
    def __init__(self):
        super().__init__()
        self.cell = Cell()

    def draw(self):
        self.cell.value.value += 1
        return self.cell.value.value


class BehindAHandleAnew(BehindAHandle):
    def reset(self, **kwargs):
        self.cell.value.value = 0
        return super().reset(**kwargs)


class Logging(gym.Wrapper):
    """Writes a line for each step, and one when it is closed."""

    def __init__(self, env, folder):
        super().__init__(env)
        self.path = Path(folder, f"{os.getpid()}-{id(self)}.log")
        self.log = self.path.open("w", buffering=1)

    def step(self, action):
        self.log.write("step\n")
        return self.env.step(action)

    def close(self):
        self.log.write("closed\n")


def logging_walk(folder):
    return Logging(gym.wrappers.NormalizeReward(Walk()), folder)
