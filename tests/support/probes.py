"""Small envs that show what the pool did to them. Workers import this, so it imports little."""

import os
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

from envloom import EventLog


class Counter(gymnasium.Env):
    """Observes its steps into the episode and its last action, which is also the reward."""

    observation_space = spaces.Box(0, 1 << 40, (2,), np.int64)
    action_space = spaces.Discrete(100)

    def __init__(self, length=None, label=None):
        self.length, self.label = length, label
        self.steps = self.lifetime_steps = 0
        self.step_info, self.reset_info = {}, {}
        self.gate = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.last_seed, self.last_options = 0, seed, options
        return np.zeros(2, np.int64), self.reset_info

    def step(self, action):
        if self.gate:
            wait_at(self.gate)
        self.steps += 1
        self.lifetime_steps += 1
        obs = np.array([self.steps, action], np.int64)
        return obs, float(action), self.steps == self.length, False, self.step_info

    def evaluate(self, function, *args, **kwargs):
        return function(self, *args, **kwargs)


def wait_at(gate):
    """Say that this process has arrived in the folder, and wait until it has a file "open"."""
    Path(gate, f"arrived-{os.getpid()}").touch()
    while not Path(gate, "open").exists():
        time.sleep(0.005)


class Level(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.level = 1

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward * self.level, *rest


class PlusOne(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward + 1


class Echo(gymnasium.Env):
    """Observes the action that it was given. An episode has two steps."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        self.steps, self.first = 0, options["first"] if options else self.first
        return self.first, {}

    def step(self, action):
        self.steps += 1
        return action, 0.0, self.steps == 2, False, {}


class Puppet(gymnasium.Env):
    """Returns whatever its ``obs`` and ``info`` attributes have been set to."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = observation_space or spaces.Box(-9, 9, (4,), np.float32)
        self.action_space = action_space or spaces.Discrete(2)
        self.observation_space.seed(0)
        self.obs = self.first_obs = self.observation_space.sample()
        self.info, self.reset_info, self.ends = {}, {}, False
        self.actions, self.to_log, self.events = [], [], EventLog()

    def reset(self, *, seed=None, options=None):
        return self.first_obs, self.reset_info

    def step(self, action):
        self.actions.append(action)
        for name, payloads, viewer in self.to_log:
            self.events.add(name, *payloads, viewer=viewer)
        return self.obs, 1.0, self.ends, False, self.info


class Masked(Puppet):
    def __init__(self, action_space, mask):
        super().__init__(action_space=action_space)
        self.mask = mask

    def action_masks(self):
        return self.mask


class Thrifty(gymnasium.Env):
    """Has one observation array and one info, and keeps and spoils its action arrays."""

    observation_space = spaces.Dict(inner=spaces.Tuple([spaces.Box(0, 99, (2,), np.float32)]))
    action_space = spaces.Box(0, 99, (2,), np.float32)

    def __init__(self, nested=True):
        self.array, self.kept, self.nested = np.zeros(2, np.float32), [], nested
        self.info = {"array": self.array}
        if not nested:
            self.observation_space = self.observation_space["inner"][0]

    def observe(self):
        return {"inner": (self.array,)} if self.nested else self.array

    def reset(self, *, seed=None, options=None):
        self.array[:], self.steps = 0, 0
        return self.observe(), self.info

    def step(self, action):
        self.array += action
        self.steps += 1
        self.kept.append(action)
        action += 50
        return self.observe(), 0.0, self.steps == 3, False, self.info


class OnePerProcess(Counter):
    built = False

    def __init__(self, folder):
        super().__init__()
        assert not OnePerProcess.built, "a second env in one process"
        OnePerProcess.built = True
        Path(folder, str(os.getpid())).touch()


class Parent(Counter):
    """Starts a simulator in its own process group, and one that leaves it. It ends neither."""

    def __init__(self):
        super().__init__()
        self.children = [
            subprocess.Popen(["sleep", "300"], start_new_session=leaves) for leaves in (False, True)
        ]
        self.child_pids = [child.pid for child in self.children]


class Chatty(Counter):
    def step(self, action):
        print("printed by the env")
        print("complained by the env", file=sys.stderr)
        os.write(1, b"\x00\x00\x00\x04written to descriptor 1\n")
        return super().step(action)


class Closing(Counter):
    def __init__(self, folder, how="well"):
        super().__init__()
        self.folder, self.how = folder, how

    def close(self):
        Path(self.folder, self.label or self.how).touch()
        if self.how == "raises":
            raise OSError("cannot close")
        if self.how == "hangs":
            time.sleep(300)


def broken_constructor():
    raise LookupError("the level file is missing")
