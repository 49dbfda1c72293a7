"""Envs that hold things, write things, leak, or fail when they are told to."""

import ctypes
import logging
import os
import socket
import subprocess
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from envloom.shared.fingerprints import seed_after_a_fault
from tests.recovery.stacks import Walk

PLAY, CRASH, HANG, CRASH_IN_RESET = 0, 2, 3, 4


def crash():
    ctypes.string_at(0)


class Fragile(Walk):
    action_space = gym.spaces.Discrete(5)

    def __init__(self, length=4):
        super().__init__(length)
        self.built_in, self.doomed = os.getpid(), False
        self.gravity, self.level, self.goals = 1, 0, {"near": 0}

    def reset(self, **kwargs):
        if self.doomed:
            crash()
        return super().reset(**kwargs)

    def step(self, action):
        if action == CRASH:
            crash()
        if action == HANG:
            time.sleep(100)
        if action == CRASH_IN_RESET:
            self.doomed, self.steps = True, self.length
        return super().step(action)

    def crash(self):
        crash()

    def promote(self):
        self.level += 1
        return self.level

    def add_goal(self):
        self.goals["near"] += 1

    def echo(self, value):
        return value


class Saving(Fragile):
    """Its count of episodes is in its snapshot."""

    episodes = 0

    def reset(self, **kwargs):
        self.episodes += 1
        return super().reset(**kwargs)

    def snapshot(self):
        return b"%d" % self.episodes

    def restore(self, data):
        self.episodes = int(data)


class Tally(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.tally, self.bonus = 0, 0

    def step(self, action):
        result = self.env.step(action)
        self.tally += 1
        return result

    def double_gravity(self):
        self.unwrapped.gravity *= 2

    def raise_bonus(self):
        self.bonus += 1
        return self.bonus


class Holding(Walk):
    """It takes hold of something in its constructor, its second reset or its twelfth step."""

    def __init__(self, what, when):
        super().__init__()
        self.what, self.when, self.resets, self.total, self.held = what, when, 0, 0, None
        self.hold("build")

    def hold(self, now):
        if now != self.when or self.held:
            return
        if self.what == "thread":
            self.held = threading.Thread(target=time.sleep, args=(100,), daemon=True)
            self.held.start()
        elif self.what == "process":
            self.held = subprocess.Popen(["sleep", "100"])
        else:
            self.held = socket.socketpair()

    def reset(self, **kwargs):
        self.resets += 1
        self.hold("reset" if self.resets >= 2 else None)
        return super().reset(**kwargs)

    def step(self, action):
        self.total += 1
        self.hold("step" if self.total >= 12 else None)
        return super().step(action)


class Scheduled(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.levels = (level for level in range(1000))

    def reset(self, **kwargs):
        self.level = next(self.levels)
        return self.env.reset(**kwargs)


class Fickle(Walk):
    """Its steps of that number show one thing in the process that built it, and another elsewhere.

    The file at ``home`` has the id of the first process.
    """

    def __init__(self, where, home):
        super().__init__(length=5)
        self.where, self.home, self.total = where, home, 0
        if not Path(home).exists():
            Path(home).write_text(str(os.getpid()))

    def odd(self, where, steps=2):
        moved = Path(self.home).read_text() != str(os.getpid())
        return int(moved and where == self.where and self.steps == steps)

    def step(self, action):
        obs, _, ended, _, _ = super().step(action)
        reward = 1 + self.odd("reward") + self.odd("sum", 1) - self.odd("sum", 2)
        reward += self.odd("last reward", 5)
        truncated = bool(self.odd("flag", 5))
        obs = obs + self.odd("final obs", 5)
        return obs, reward, ended, truncated, {"gold": self.odd("column")}

    def action_masks(self):
        return np.array([True, not self.odd("mask")])

    def state_bytes(self):
        return bytes([self.odd("state")])


class Writing(gym.Wrapper):
    """Writes a numbered line for each step, in every way that people do."""

    def __init__(self, env, folder):
        super().__init__(env)
        self.folder, self.lines = Path(folder), 0
        self.folder.mkdir(exist_ok=True)
        self.files = [open(self.folder / x, x[0]) for x in ("w", "w-flushed", "a", "a-flushed")]  # noqa: SIM115
        self.logger = logging.Logger("steps")
        self.logger.addHandler(logging.FileHandler(self.folder / "logging"))

    def step(self, action):
        result = self.env.step(action)
        self.lines += 1
        for file in self.files:
            print(self.lines, file=file, flush=file.name.endswith("flushed"))
        with open(self.folder / "reopened", "a") as file:
            print(self.lines, file=file)
        self.logger.warning("%d", self.lines)
        print(f"<{self.folder.name} {self.lines}>")
        return result

    def close(self):
        for file in self.files:
            file.close()


class Reading(Walk):
    def __init__(self, path):
        super().__init__()
        self.file = open(path, "rb", buffering=16)  # noqa: SIM115

    def draw(self):
        return float(self.file.read(1)[0])


LOST = []


class Leak(gym.Wrapper):
    """Loses half a megabyte in each step."""

    def __init__(self, env, where):
        super().__init__(env)
        self.where, self.lost, self.unwrapped.lost = where, [], []

    def step(self, action):
        size = 1 << 19
        if self.where == "malloc":
            malloc = ctypes.CDLL(None).malloc
            malloc.restype = ctypes.c_void_p
            ctypes.memset(malloc(size), 1, size)
        else:
            places = {"core": self.unwrapped.lost, "wrapper": self.lost, "global": LOST}
            places[self.where].append(b"x" * size)
        return self.env.step(action)


class VectorLeak(gym.vector.VectorWrapper):
    def step(self, actions):
        LOST.append(b"x" * (1 << 20))
        return self.env.step(actions)


class Unsaveable(Walk):
    def __init__(self, how):
        super().__init__(length=3)
        self.part = _Trap(how)

    def reset(self, **kwargs):
        self.part = _Trap(self.part.how)
        return super().reset(**kwargs)


class _Trap:
    def __init__(self, how):
        self.how = how

    def __reduce__(self):
        crash() if self.how == "crash" else time.sleep(100)


class Unresettable(gym.vector.VectorWrapper):
    """A vector env that fails in each step, and in each reset once it has."""

    def __init__(self, num_envs, fuse, how):
        super().__init__(gym.make_vec("CartPole-v1", num_envs, "vector_entry_point"))
        self.fuse, self.how = fuse, how

    def reset(self, **kwargs):
        if Path(self.fuse).exists():
            fail(self.how)
        return self.env.reset(**kwargs)

    def step(self, actions):
        Path(self.fuse).touch()
        fail(self.how)


class UnresettableWalk(Walk):
    def __init__(self, fuse, how):
        super().__init__()
        self.fuse, self.how = fuse, how

    def reset(self, **kwargs):
        if Path(self.fuse).exists():
            fail(self.how)
        return super().reset(**kwargs)

    def step(self, action):
        Path(self.fuse).touch()
        fail(self.how)


def fail(how):
    if how == "crash":
        crash()
    raise ConnectionError("the simulator has gone")


class WithDaemon(Walk):
    def __init__(self):
        super().__init__()
        ours, theirs = os.pipe()
        if not (child := os.fork()):
            os.setsid()
            if not os.fork():
                os.write(theirs, b"%d" % os.getpid())
                time.sleep(100)
            os._exit(0)
        os.waitpid(child, 0)
        self.daemon = int(os.read(ours, 20))


class Relapsing(gym.Env):
    """Its episodes take a step. The second's reset raises, and the third's does as ``how`` says."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, how):
        self.how = how

    def reset(self, *, seed=None, options=None):
        if seed is None:
            raise RuntimeError("no second episode")
        if seed == seed_after_a_fault(0, 0, 2):
            crash() if self.how == "crash" else time.sleep(100)
        return 0, {}

    def step(self, action):
        return 1, 1.0, True, False, {}
