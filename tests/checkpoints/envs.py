"""Envs whose state is hard to take. Workers import this, so it imports little."""

import ctypes
import itertools
import os
from pathlib import Path

import gymnasium as gym
import numpy as np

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


class InItsModule(Walk):
    """Right after a reset, its module holds what a new process would."""

    def reset(self, **kwargs):
        _HEAP["drawn"] = -1
        return super().reset(**kwargs)

    def draw(self):
        _HEAP["drawn"] = _HEAP.get("drawn", 0) + 1
        return float(_HEAP["drawn"])


class ReadAtReset(Walk):
    """What its class has counted shows only in a reset, and its episodes are long."""

    resets = 0

    def __init__(self):
        super().__init__(length=1000)

    def reset(self, **kwargs):
        ReadAtReset.resets += 1
        obs, info = super().reset(**kwargs)
        return obs + ReadAtReset.resets, info


class Settled(Walk):
    """Its class changes once, early in its first episode."""

    bonus = 0

    def draw(self):
        if getattr(self, "steps", 0) == 2:
            Settled.bonus = 1
        return self.np_random.random() + Settled.bonus * (getattr(self, "steps", 0) != 2)


class InAFile(Walk):
    def __init__(self, folder):
        super().__init__()
        self.path = Path(folder, f"{os.getpid()}-{id(self)}.notes")

    def reset(self, **kwargs):
        self.path.write_text("")
        return super().reset(**kwargs)

    def draw(self):
        with self.path.open("a") as file:
            file.write("x")
        return float(len(self.path.read_text()))


class InAMapping(Walk):
    def __init__(self, folder):
        super().__init__()
        self.count = np.memmap(Path(folder, f"{os.getpid()}-{id(self)}"), mode="w+", shape=1)

    def draw(self):
        self.count += 1
        return float(self.count[0])


class Changing(Walk):
    """It is whole until it is told to keep a count behind a handle."""

    def take_a_handle(self):
        self.cell = Cell()

    def draw(self):
        if cell := getattr(self, "cell", None):
            cell.value.value += 1
        return self.np_random.random() + (cell.value.value if cell else 0)


class Strict(Walk):
    """Nearly every action is illegal."""

    action_space = gym.spaces.Discrete(1000)

    def step(self, action):
        assert action < 2
        return super().step(action)


class Brief(Walk):
    """Every episode ends in an exception."""

    def step(self, action):
        assert self.steps < 2
        return super().step(action)


class Falling(gym.Env):
    """A ball in PyBullet, whose client disconnects when it is collected."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        import pybullet
        from pybullet_utils.bullet_client import BulletClient

        self.world = BulletClient(pybullet.DIRECT)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.world.resetSimulation()
        shape, self.steps = self.world.createCollisionShape(self.world.GEOM_SPHERE), 0
        self.ball = self.world.createMultiBody(1, shape, basePosition=self.np_random.random(3))
        return self.place(), {}

    def step(self, action):
        self.steps += 1
        self.world.setGravity(action, 0, -10)
        self.world.stepSimulation()
        return self.place(), 1.0, False, self.steps == 9, {}

    def place(self):
        return np.array(self.world.getBasePositionAndOrientation(self.ball)[0])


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
