"""Envs that touch the world outside their process."""

import contextlib
import ctypes
import fcntl
import os
import socket
import sqlite3
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from tests.recovery.envs import Fragile


class Ordering(Fragile):
    """It commits a row for each of its steps that ``at`` names, or for every one."""

    def __init__(self, path, at=None):
        super().__init__(length=100)
        self.path, self.at, self.total = path, at, 0

    def step(self, action):
        result = super().step(action)
        self.total += 1
        if self.path and (self.at is None or self.total in self.at):
            self.order()
        return result

    def order(self):
        with contextlib.closing(sqlite3.connect(self.path)) as database, database:
            database.execute("pragma synchronous=off")
            database.execute("create table if not exists orders (number)")
            database.execute("insert into orders values (?)", (self.total,))


def orders(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return [number for (number,) in database.execute("select * from orders")]


class Archiving(gym.Wrapper):
    """Each episode gets a numbered file, which no later one may take."""

    def __init__(self, env, folder):
        super().__init__(env)
        self.folder, self.episodes = Path(folder), 0

    def reset(self, **keywords):
        self.episodes += 1
        (draft := self.folder / "draft").write_bytes(os.urandom(8))
        draft.rename(self.folder / f"episode-{self.episodes}")
        return self.env.reset(**keywords)


class Planting(Fragile):
    """Its constructor makes a field anew, which its steps fill."""

    def __init__(self, path):
        super().__init__()
        self.field = np.memmap(path, np.int64, "w+", shape=(2,))

    def step(self, action):
        result = super().step(action)
        self.field[0] += 1
        return result


class Configured(Fragile):
    """Its constructor writes a simulator's settings, and begins a log that its steps add to."""

    def __init__(self, folder):
        super().__init__()
        self.log, settings = Path(folder, "log"), Path(folder, "settings")
        self.log.write_text("header\n")
        settings.write_text(str(os.getpid()))
        self.port = int(settings.read_text())

    def step(self, action):
        with self.log.open("a") as log:
            print("step", file=log)
        return super().step(action)


class Noting(Fragile):
    """Each episode has a folder, with notes that its steps add to and read back."""

    def __init__(self, folder):
        super().__init__(length=6)
        self.folder = folder

    def reset(self, **keywords):
        self.notes = Path(tempfile.mkdtemp(dir=self.folder), "notes")
        self.notes.touch()
        return super().reset(**keywords)

    def step(self, action):
        obs, _, *rest = super().step(action)
        with self.notes.open("a") as file:
            file.write("x")
        return obs, len(self.notes.read_text()), *rest


class Locking(Fragile):
    def __init__(self, path):
        super().__init__()
        self.file = open(path, "a")  # noqa: SIM115
        fcntl.flock(self.file, fcntl.LOCK_EX)

    def let_go(self):
        self.file.close()


class Ballast(Fragile):
    def __init__(self):
        super().__init__()
        self.heap = np.ones(32 << 20, np.uint8)

    def step(self, action):
        self.heap[::4096] += 1
        return super().step(action)


class Bouncing(gym.Env):
    """A ball in PyBullet, whose world is nowhere in Python."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self):
        import pybullet
        from pybullet_utils.bullet_client import BulletClient

        self.world, self.sphere = BulletClient(pybullet.DIRECT), pybullet.GEOM_SPHERE

    def place(self):
        return np.array(self.world.getBasePositionAndOrientation(self.ball)[0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.world.resetSimulation()
        shape = self.world.createCollisionShape(self.sphere)
        self.ball = self.world.createMultiBody(1, shape, basePosition=self.np_random.random(3))
        return self.place(), {}

    def step(self, action):
        self.world.setGravity(0, 0, 10 * int(action) - 5)
        self.world.stepSimulation()
        return self.place(), 0.0, False, False, {}


class Unmasked(Fragile):
    """Its third step goes well, and its masks then crash."""

    def action_masks(self):
        if self.steps == 3:
            self.crash()
        return np.ones(5, bool)


class Stalling(Fragile):
    """In the process that built it, its third step says so and never ends."""

    def __init__(self, log):
        super().__init__()
        self.log = open(log, "a")  # noqa: SIM115

    def step(self, action):
        if self.steps == 2 and self.built_in == os.getpid():
            print("stalls", file=self.log, flush=True)
            time.sleep(100)
        return super().step(action)


class Snapshotting(gym.Wrapper):
    """It writes a numbered file in each of the steps that ``at`` names."""

    def __init__(self, env, folder, at):
        super().__init__(env)
        self.folder, self.at, self.total, self.files = Path(folder), at, 0, 0

    def step(self, action):
        self.total += 1
        if self.total in self.at:
            self.files += 1
            (draft := self.folder / "draft").write_bytes(os.urandom(8))
            draft.rename(self.folder / f"snapshot-{self.files}")
        return self.env.step(action)


class Simulated(Fragile):
    """Its constructor begins a log from C, and its first reset connects to its simulator."""

    def __init__(self, folder):
        super().__init__()
        self.path, self.line = Path(folder, "log"), None
        libc = ctypes.CDLL(None)
        libc.close(libc.creat(bytes(self.path), 0o600))
        self.headed = open(Path(folder, "headed"), "w")  # noqa: SIM115
        self.headed.write("header\n")

    def reset(self, **keywords):
        self.line = self.line or socket.socketpair()
        return super().reset(**keywords)

    def step(self, action):
        with self.path.open("a") as log:
            print("step", file=log)
        self.headed.flush()
        return super().step(action)
