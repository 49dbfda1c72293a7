"""An env with a large observation that says which step it is of, and ways to look at memory."""

import gymnasium
import numpy as np

SIDE = 200  # so that one env's observation is a large field


class Screen(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (SIDE, SIDE), np.uint8)
    action_space = gymnasium.spaces.Discrete(256)

    def reset(self, *, seed=None, options=None):
        return np.zeros((SIDE, SIDE), np.uint8), {"shown": 0}

    def step(self, action):
        screen = np.full((SIDE, SIDE), action, np.uint8)
        return screen, float(action), False, False, {"shown": int(action)}


def show(pool, value):
    return pool.step(np.full(pool.num_envs, value))


def roll(pool, value):
    return pool.rollout(np.full((2, pool.num_envs), value), 2)


def shown(array):
    return np.unique(np.asarray(array)).tolist()


def mappings():
    with open("/proc/self/maps") as lines:
        return [line.split()[:2] for line in lines]


def is_shared(array):
    for span, access in mappings():
        start, end = (int(x, 16) for x in span.split("-"))
        if start <= array.ctypes.data < end:
            return access.endswith("s")
    raise AssertionError("it is in no mapping")
