"""Envs that fail when a test tells them to, and what the fault tests share."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np

import envloom
from envloom.server.envs.faulty import FAULTS
from envloom.shared.fingerprints import episode_seed


class Unspeakable(Exception):
    def __str__(self):
        raise RuntimeError("no words")


class Landmine:
    """It kills the process that pickles it."""

    def __reduce__(self):
        FAULTS["segfault"].strike(None)


def _raiser(make):
    def strike(obs):
        raise make()

    return strike


STRIKES = {
    **{name: fault.strike for name, fault in FAULTS.items()},
    "bad_str": _raiser(Unspeakable),
    "huge_message": _raiser(lambda: ValueError("x" * 100_000_000)),
    "interrupt": _raiser(KeyboardInterrupt),
    "out_of_memory": lambda obs: os.kill(os.getpid(), signal.SIGKILL),  # all that its killer does
}
ACTIONS = ["play", "win", "infinite_reward", "landmine", *STRIKES]
LENGTH = 50


class Scripted(gymnasium.Env):
    """Each action names what its step does. It observes steps, a random walk and `difficulty`."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gymnasium.spaces.Discrete(len(ACTIONS))

    def __init__(self, bad_seeds=None, fuse=None):
        """`bad_seeds` has a fault by seed. A file at `fuse` names one for the constructor."""
        if fuse and Path(fuse).exists():
            kind = Path(fuse).read_text()
            if kind.endswith(" once"):
                Path(fuse).unlink()
            STRIKES[kind.split()[0]](None)
        self.bad_seeds = bad_seeds or {}
        self.every_reset = None
        self.difficulty = 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.walk = 0, (options or {}).get("start", 0.0)
        return self.observe(self.every_reset or self.bad_seeds.get(seed)), {"began": True}

    def step(self, action):
        name = ACTIONS[action]
        self.steps += 1
        obs = self.observe(name)
        reward = {"win": 10.0, "infinite_reward": np.inf}.get(name, 1.0)
        info = {"steps": Landmine() if name == "landmine" else self.steps}
        return obs, reward, name == "win", self.steps >= LENGTH, info

    def observe(self, name):
        self.walk += self.np_random.normal()
        obs = np.array([self.steps, self.walk, self.difficulty])
        return STRIKES[name](obs) if name in STRIKES else obs

    def strike(self, name):
        STRIKES[name](None)

    def raise_difficulty(self, by):
        self.difficulty += by

    def start_simulator(self, own_session):
        command = [sys.executable, "-S", "-c", "import time; time.sleep(100)"]
        self.simulator = subprocess.Popen(command, start_new_session=own_session)
        return self.simulator.pid


class Unrepeatable(Scripted):
    """Its walk does not come from `np_random`."""

    def observe(self, name):
        self.walk += np.random.default_rng().normal()
        return super().observe(name)


class Gated(Scripted):
    """While a file is at `gate`, each step writes its pid there and waits for it to go."""

    def __init__(self, gate):
        super().__init__()
        self.gate = Path(gate)

    def step(self, action):
        wait_at(self.gate)
        return super().step(action)


class Tripwire(Scripted):
    """It waits at `gate` while the worker, in its own code, writes the step's infos."""

    def __init__(self, gate):
        super().__init__()
        self.gate = Path(gate)

    def step(self, action):
        *result, info = super().step(action)
        return *result, {**info, "wire": _Wire(self.gate)}


class _Wire:
    def __init__(self, gate):
        self.gate = gate

    def __reduce__(self):
        wait_at(self.gate)
        return int, ()


class Leaky(Scripted):
    """Each step loses `leak` bytes."""

    def __init__(self, leak):
        super().__init__()
        self.leak, self.lost = leak, []

    def step(self, action):
        self.lost.append(b"x" * self.leak)
        return super().step(action)


def wait_at(gate):
    if gate.exists():
        gate.with_suffix(f".{os.getpid()}").touch()
        while gate.exists():
            time.sleep(0.002)


def is_waiting(gate, pid):
    return gate.with_suffix(f".{pid}").exists()


def make(env=Scripted, num_envs=4, **options):
    """By default, envs 0 and 1 share one worker, and 2 and 3 another."""
    return envloom.make(env, num_envs, **{"num_workers": 2, "seed": 0, **options})


def act(pool, **named):
    """Every env plays but those named: `act(pool, e1="segfault")`."""
    return np.array([ACTIONS.index(named.get(f"e{env}", "play")) for env in pool.env_ids])


def bad_resets(env, **kinds):
    """Options under which some episodes of one env fail to begin: `bad_resets(1, e2="abort")`."""
    seeds = {episode_seed(0, env, int(name[1:])): kind for name, kind in kinds.items()}
    return {"seeding": "episode", "env_kwargs": {"bad_seeds": seeds}}


def undisturbed(seed, steps):
    """What `Scripted` observes after some steps of a seeded episode."""
    env = Scripted()
    obs, _ = env.reset(seed=int(seed))
    for _ in range(steps):
        obs = env.step(0)[0]
    return obs


def flags(batch, row):
    return {name for name in ("terminated", "truncated", "valid") if getattr(batch, name)[row]}
