"""Envs with planted troubles. The committed reports name `Lock`, so its behaviour is fixed."""

import ctypes
import os
import random
import threading
import time

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseWrapper

from envloom import EventLog


def is_fixed():
    return "BUG_IS_FIXED" in os.environ


def strike(how):
    """Fault in one of the ways that leave no output."""
    if is_fixed():
        return
    if how == "raise":
        raise KeyError("planted \x1b[31m[bold]")
    assert how != "assert", "planted"
    if how == "segfault":
        ctypes.string_at(0)
    if how == "exit":
        os._exit(0)
    while how == "hang":
        time.sleep(0.01)


class Lock(gymnasium.Env):
    """Faults on the actions 2, 1, 2 in a row, or in a reset that rolls `bad_roll`."""

    observation_space = spaces.Box(0, 1, (2,), np.float32)
    action_space = spaces.Discrete(4)

    def __init__(self, how="raise", armed=True, bad_roll=None, length=40):
        self.how, self.armed, self.bad_roll, self.length = how, armed, bad_roll, length

    def arm(self):
        self.armed = True

    def action_masks(self):
        return np.array([True, True, True, False])

    def observe(self):
        return self.np_random.random(2, np.float32) / (
            2 if "ENV_HAS_CHANGED" in os.environ and len(self.taken) >= 2 else 1
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.taken = []
        self.armed = self.armed or bool(options and options["arm"])
        if self.np_random.integers(4) == self.bad_roll and seed is None:
            return self.go_wrong(), {}
        return self.observe(), {}

    def step(self, action):
        self.taken.append(int(action))
        opened = self.armed and self.taken[-3:] == [2, 1, 2]
        obs = self.go_wrong() if opened else self.observe()
        info = {"unsendable": (x for x in ())} if opened and self.how == "info" else {}
        return obs, 1.0, len(self.taken) >= self.length, False, info

    def go_wrong(self):
        secret = "the failing frame"  # noqa: F841
        strike(self.how)
        wrong = {"nan": np.full(2, np.nan, np.float32), "shape": np.zeros(3, np.float32)}
        return self.observe() if is_fixed() or self.how not in wrong else wrong[self.how]


class Grudge(Lock):
    """Once it has faulted, any step faults in the same line, until it is built anew."""

    bitter = False

    def step(self, action):
        self.bitter = self.bitter or [*self.taken[-2:], action] == [2, 1, 2]
        if self.bitter:
            strike("raise")
        return super().step(action)


class Parrot(gymnasium.Env):
    observation_space = spaces.Dict(said=spaces.Text(8, min_length=0), count=spaces.Discrete(99))
    action_space = spaces.Dict(word=spaces.Text(8), volume=spaces.Box(0, 1, (2,), np.float32))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return {"said": "", "count": 0}, {}

    def step(self, action):
        self.count += 1
        if action["word"] == "boom" and action["volume"][1] == np.float32(0.1):
            strike("raise")
        return {"said": action["word"], "count": self.count}, 0.0, self.count == 50, False, {}


class RiggedBoard(BaseWrapper):
    column = None

    def step(self, action):
        if action == self.column and self.agent_selection == "player_1":
            strike("raise")
        super().step(action)


def rigged_connect_four():
    from pettingzoo.classic.connect_four import connect_four  # slow, for the other envs

    game = RiggedBoard(connect_four.env())
    game.column = None
    return game


class Crowd(ParallelEnv):
    """Agent k dies after 2k + 1 steps. It faults if the last one alive plays 1."""

    metadata = {}  # noqa: RUF012
    possible_agents = ("a", "b", "c")

    def observation_space(self, agent):
        return spaces.Box(0, 1, (3,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        self.agents, self.steps = list(self.possible_agents), 0
        return self.observe(), {agent: {} for agent in self.agents}

    def observe(self):
        return {agent: self.np_random.random(3, np.float32) for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        if actions == {"c": 1}:
            strike("segfault")
        self.steps += 1
        obs = self.observe()
        dead = {x: self.steps > 2 * self.possible_agents.index(x) for x in self.agents}
        self.agents = [agent for agent in self.agents if not dead[agent]]
        return obs, dict.fromkeys(obs, 1.0), dead, dict.fromkeys(obs, False), {x: {} for x in obs}


def brittle_vector(num_envs, how):
    class Brittle(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            if actions.all():
                strike(how)
            return self.env.step(actions)

    return Brittle(gymnasium.make_vec("CartPole-v1", num_envs, "vector_entry_point"))


class Flawed(gymnasium.Env):
    """Sound but for one `flaw`, which shows on the third step of an episode."""

    observation_space = spaces.Dict(position=spaces.Box(0, 1, (2,), np.float32))
    action_space = spaces.Discrete(2)
    steps_of_all = 0

    def __init__(self, flaw=None):
        self.flaw, self.episodes, self.events = flaw, 0, EventLog()
        print("an env that prints")
        if flaw == "curriculum":
            self.levels = (level for level in range(1, 999))  # which cannot be pickled

    def state_bytes(self):
        return repr(self.hidden).encode()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=None if self.flaw == "unseeded" else seed)
        self.steps, self.hidden, self.episodes = 0, 0, self.episodes + 1
        self.level = next(self.levels) if self.flaw == "curriculum" else self.episodes
        if self.flaw == "thread" and self.episodes == 1:
            threading.Thread(target=threading.Event().wait, name="feeder", daemon=True).start()
        return {"position": self.np_random.random(2, np.float32)}, {}

    def step(self, action):
        self.steps += 1
        Flawed.steps_of_all += 1
        flaw = self.flaw if self.steps == 3 else None
        position, reward = self.np_random.random(2, np.float32), 0.0
        if flaw == "global":
            position[1] = np.random.random()
        elif flaw == "hidden":
            self.hidden = random.SystemRandom().random()
        elif flaw == "event":
            self.events.add("tick", str(time.time_ns()))
        elif flaw == "shared":
            reward = float(Flawed.steps_of_all)
        elif flaw in ("curriculum", "thread"):
            reward = float(self.level)
        elif flaw == "bounds":
            position[0] = 7
        elif flaw == "nan":
            position[0] = np.nan
        else:
            strike(flaw)
        position = position.astype(np.float64) if self.flaw == "dtype" else position
        return {"position": position}, reward, self.steps == 5, False, {}


class Saved(Flawed):
    def snapshot(self):
        return str(self.episodes).encode()

    def restore(self, data):
        self.episodes = int(data)
        self.levels = (level for level in range(self.episodes + 1, 999))


class Scribbler(gymnasium.Env):
    """Its state is in a file of its own, which each step reads and writes."""

    observation_space, action_space = spaces.Discrete(1000), spaces.Discrete(3)

    def __init__(self, folder):
        self.file = os.open(f"{folder}/{os.getpid()}-{id(self)}", os.O_RDWR | os.O_CREAT)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._write(int(self.np_random.integers(1000))), {}

    def step(self, action):
        return (
            self._write((int(os.pread(self.file, 3, 0)) * 7 + action) % 1000),
            0.0,
            False,
            False,
            {},
        )

    def _write(self, number):
        os.pwrite(self.file, b"%03d" % number, 0)
        return number


class SavedScribbler(Scribbler):
    def snapshot(self):
        return b""

    def restore(self, snapshot):
        pass
