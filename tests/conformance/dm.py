"""The scripted env as one of dm_control's, which has no infos and draws from its task."""

import types

import dm_env
import numpy as np
import shimmy  # noqa: F401  (once in the template, and not in each worker)
from dm_control import mujoco
from dm_control.rl import control

from tests.conformance.envs import ACTIONS, Scripted


class Controlled(control.Environment):
    def __init__(self):
        physics = mujoco.Physics.from_xml_string("<mujoco/>")
        super().__init__(physics, types.SimpleNamespace(_random=np.random.RandomState()))
        self.core = Scripted()
        self.events = self.core.events

    def observation_spec(self):
        return dm_env.specs.Array((3,), np.float64)

    def action_spec(self):
        return dm_env.specs.DiscreteArray(len(ACTIONS))

    def reset(self):
        self.core.np_random = self.task._random
        return dm_env.restart(self.core.reset()[0])

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.core.step(action)
        if terminated or truncated:
            return (dm_env.termination if terminated else dm_env.truncation)(reward, obs)
        return dm_env.transition(reward, obs)
