"""A swarm of foragers that are born and die mid-episode, with hybrid actions."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded
from gymnasium.utils.seeding import np_random
from pettingzoo import ParallelEnv

from envloom.shared.events import EventLog
from envloom.shared.spaces.action_map import ActionMap
from envloom.shared.spaces.actions import stack_actions

WAIT, EAT, SPLIT = range(3)
MAX_AGENTS = 1024

_SPEEDS = (0.0, 0.1, 0.2)  # resting, walking and running
_UPKEEP = (0.01, 0.02, 0.05)
_FOOD_COUNT = 6
_REACH = 0.25
_START_ENERGY = 0.6
_MEAL_ENERGY = 0.4
_SPLIT_ENERGY = 0.8

ByAgent = dict[str, Any]


class Swarm(ParallelEnv):
    """Agents roam a square, eat, split in two when well fed, and die when their energy is gone.

    An action is a dict. ``"heading"`` is a vector in [-1, 1]². ``"choices"`` has two branches:
    rest, walk or run; and wait, eat or split. ``info["action_mask"]`` is in the form that
    ``Space.sample`` takes, and a choice that it forbids is a wait. An agent that is given no
    action repeats its last one.

    An agent observes its position, the offset to the nearest food, and its energy. A meal pays
    1 and starving costs 1. The events are ``born``, ``ate`` and ``died``.

    Args:
        max_agents: How many agents may ever live in one episode, at most 1,024.
        start_agents: How many are alive at the start.
        max_steps: The step at which an episode is truncated.
    """

    metadata: ClassVar[dict[str, Any]] = {"name": "swarm", "render_modes": []}
    render_mode = None

    def __init__(self, max_agents: int = 8, start_agents: int = 3, max_steps: int = 100) -> None:
        if not 1 <= start_agents <= max_agents <= MAX_AGENTS:
            raise ValueError(
                f"expected 1 <= start_agents <= max_agents <= {MAX_AGENTS} "
                f"but received {start_agents} and {max_agents}"
            )
        if max_steps < 1:
            raise ValueError(f"expected max_steps of at least 1 but received {max_steps}")
        self.possible_agents = [f"agent_{index}" for index in range(max_agents)]
        self.agents: list[str] = []
        self.events = EventLog()
        self.np_random, _ = np_random()
        self._start_agents = start_agents
        self._max_steps = max_steps
        self._observation_space = spaces.Box(-2.0, 2.0, (5,), np.float32)
        self._action_space = spaces.Dict(
            heading=spaces.Box(-1.0, 1.0, (2,), np.float32), choices=spaces.MultiDiscrete([3, 3])
        )

    def observation_space(self, agent: str) -> spaces.Box:
        """The same space for every agent."""
        return self._observation_space

    def action_space(self, agent: str) -> spaces.Dict:
        """The same space for every agent."""
        return self._action_space

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[ByAgent, ByAgent]:
        """Scatter the food and the first agents."""
        if seed is not None:
            self.np_random, _ = np_random(seed)
        self.events.clear()
        self.agents = []
        self._steps = 0
        self._orders = ActionMap(self._action_space)
        self._positions: dict[str, np.ndarray] = {}
        self._energy: dict[str, float] = {}
        self._food = self.np_random.uniform(-1, 1, (_FOOD_COUNT, 2))
        for _ in range(self._start_agents):
            self._spawn(self.np_random.uniform(-1, 1, 2), _START_ENERGY)
        return self._report(self.agents)

    def step(
        self, actions: Mapping[str, Any]
    ) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        """Move every live agent. The results also cover those just born and those just dead."""
        if not self.agents:
            raise ResetNeeded("no agent is alive: call reset")
        acting = [agent for agent in self.agents if agent in actions]
        stacked = stack_actions(self._action_space, actions, acting)
        if np.isnan(stacked["heading"]).any():
            raise ValueError("expected headings that are numbers but received NaN")
        self._orders.submit(acting, stacked)
        self._orders.update()

        rewards = {agent: self._act(agent) for agent in list(self.agents)}
        self._steps += 1
        present = self.agents
        terminated = {agent: self._energy[agent] <= 0 for agent in present}
        dead = [agent for agent in present if terminated[agent]]
        for agent in dead:
            rewards[agent] -= 1.0
            self.events.add("died", agent, self._positions[agent])
        self._orders.update(terminated=dead)

        out_of_time = self._steps >= self._max_steps
        truncated = {agent: out_of_time and not terminated[agent] for agent in present}
        self.agents = [] if out_of_time else [agent for agent in present if not terminated[agent]]
        obs, infos = self._report(present)
        return obs, dict.fromkeys(present, 0.0) | rewards, terminated, truncated, infos

    def _act(self, agent: str) -> float:
        order = self._orders.get(agent, {"heading": np.zeros(2), "choices": (0, WAIT)})
        gait, deed = order["choices"]
        if not self._possible_deeds(agent)[deed]:
            deed = WAIT
        if deed == EAT:
            food = self._nearest_food(agent)
            self.events.add("ate", agent, self._food[food])
            self._food[food] = self.np_random.uniform(-1, 1, 2)
            self._energy[agent] = min(self._energy[agent] + _MEAL_ENERGY, 2.0)
        elif deed == SPLIT:
            self._energy[agent] /= 2
            self._spawn(self._positions[agent], self._energy[agent])
        stride = _SPEEDS[gait] * np.clip(order["heading"], -1, 1).astype(np.float64)
        self._positions[agent] = np.clip(self._positions[agent] + stride, -1, 1)
        self._energy[agent] -= _UPKEEP[gait]
        return float(deed == EAT)

    def _spawn(self, position: np.ndarray, energy: float) -> None:
        # PettingZoo does not let a dead agent come back, so each birth takes a new name.
        agent = self.possible_agents[len(self._energy)]
        self.agents.append(agent)
        self._positions[agent], self._energy[agent] = position, energy
        self.events.add("born", agent, position)

    def _nearest_food(self, agent: str) -> int:
        return int(np.square(self._food - self._positions[agent]).sum(axis=1).argmin())

    def _to_food(self, agent: str) -> np.ndarray:
        return self._food[self._nearest_food(agent)] - self._positions[agent]

    def _possible_deeds(self, agent: str) -> tuple[bool, bool, bool]:
        can_eat = bool(np.hypot(*self._to_food(agent)) <= _REACH)
        has_room = len(self._energy) < len(self.possible_agents)
        # A child of the last step would be born into an episode that is over.
        has_time = self._steps < self._max_steps - 1
        return True, can_eat, has_room and has_time and self._energy[agent] >= _SPLIT_ENERGY

    def _report(self, agents: list[str]) -> tuple[ByAgent, ByAgent]:
        obs, infos = {}, {}
        for agent in agents:
            values = (*self._positions[agent], *self._to_food(agent), self._energy[agent])
            obs[agent] = np.array(values, np.float32)
            choices = np.ones(len(_SPEEDS), np.int8), np.array(self._possible_deeds(agent), np.int8)
            infos[agent] = {"action_mask": {"heading": None, "choices": choices}}
        return obs, infos
