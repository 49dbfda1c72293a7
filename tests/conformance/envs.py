"""One scripted env, and the same as a vector env. Workers import this, so it imports little."""

import os
import signal
from functools import partial

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from envloom import EventLog

FAULTS = ("exception", "assertion", "bad_output", "crash")
HARMLESS = ("play", "offer", "mute", "win", "time_up")
ACTIONS = (*HARMLESS, "itemise", *FAULTS, *(f"{fault}_in_reset" for fault in FAULTS))
FORBIDDEN = "time_up"  # by the mask that "offer" gives
DOOMED = "doomed"  # the event of a step or reset that goes on to fault


class Scripted(gymnasium.Env):
    """Each action names what its step does. It observes its steps, the action and a random draw.

    "offer" gives every extra, "mute" an empty info, and "X_in_reset" spoils the next reset only.
    """

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gymnasium.spaces.Discrete(len(ACTIONS))

    def __init__(self, seats=0):
        self.events, self.num_seats, self.next_reset = EventLog(), seats, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        fault, self.next_reset, self.steps = self.next_reset, None, 0
        obs = self.observe(-1, fault)
        self.log("deal")
        return obs, {"score": 0.5, "level": (options or {}).get("level", 0), **self.turn()}

    def step(self, action):
        name = ACTIONS[action]
        self.steps += 1
        obs = self.observe(action, name if name in FAULTS else None)
        if name not in FAULTS:
            self.log(f"{name} {self.steps}")
        if name.endswith("_in_reset"):
            self.next_reset = name.removesuffix("_in_reset")
        reward = self.steps + action / 4
        return obs, float(reward), name == "win", name == "time_up", self.info(name, reward)

    def info(self, name, reward):
        if name == "mute":
            return {}
        info = {"steps": self.steps, **self.turn()}
        if name == "itemise":
            info["reward_components"] = {"base": reward - 1.0, "bonus": 1.0}
        if name in ("offer", "win"):
            info |= {
                "action_mask": np.array([action != FORBIDDEN for action in ACTIONS]),
                "decision_kind": self.steps % 5,
                "score": self.steps * 1.5,
                "reward_components": np.array([reward - 2, 2.0]),
                "nested": {"steps": self.steps, "deeper": {"half": self.steps / 2}},
            }
            if self.num_seats:
                info["seat_rewards"] = np.roll([reward, -reward], self.steps - 1)
        return info

    def turn(self):
        return {"actor": self.steps % 2} if self.num_seats else {}

    def log(self, name):
        self.events.add(name)

    def observe(self, action, fault):
        obs = np.array([self.steps, action, self.np_random.random()])
        if fault:
            self.log(DOOMED)
            self.strike(fault)
            obs[2] = np.nan
        return obs

    def strike(self, fault):
        if fault == "exception":
            raise RuntimeError("planted")
        if fault == "assertion":
            raise AssertionError("planted")
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)


def widened(obs, info):
    mask = {"action_mask": np.append(info["action_mask"], [1, 1])} if "action_mask" in info else {}
    return np.append(obs, [7.0, 7.0]), info | mask


class Wide(Scripted):
    """It observes two sevens more, and has two more actions, which are always legal."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (5,), np.float64)
    action_space = gymnasium.spaces.Discrete(len(ACTIONS) + 2)

    def reset(self, *, seed=None, options=None):
        return widened(*super().reset(seed=seed, options=options))

    def step(self, action):
        obs, *outcome, info = super().step(action)
        obs, info = widened(obs, info)
        return obs, *outcome, info


def vector(num_envs, seats, mode):
    envs = SyncVectorEnv(
        [partial(Scripted, seats)] * num_envs, autoreset_mode=AutoresetMode[mode.upper()]
    )
    envs.num_seats = seats
    return envs


OBJECTIVES = np.array([2.0, -1.5, 0.5])  # which add up to one


class Objectives(Scripted):
    reward_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward * OBJECTIVES, *rest
