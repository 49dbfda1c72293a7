"""The faulty env under its wrapper as PettingZoo games, whose rows follow from the single env's."""

from typing import Any

from gymnasium import Space
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from envloom.server.envs.faulty import ACTIONS, OBSERVATIONS, Chain, Tally

_AGENTS = ("first", "second")


class _Game(Chain):
    def __init__(self, **chain: Any) -> None:
        super().__init__(**chain)
        self.possible_agents, self.metadata = list(_AGENTS), {"name": "faulty"}

    def observation_space(self, agent: str) -> Space:
        return OBSERVATIONS

    def action_space(self, agent: str) -> Space:
        return ACTIONS


class FaultyTurns(_Game, AECEnv):
    """The state says whose turn it is. The other seat loses what the mover wins."""

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.agents, self.agent_selection = list(_AGENTS), _AGENTS[0]
        self._turn(self._begin(seed), 0.0, False, False)

    def step(self, action: Any) -> None:
        self._turn(*self._advance(action))

    def observe(self, agent: str) -> Any:
        return self._obs

    def _turn(self, obs: Any, reward: float, terminated: bool, truncated: bool) -> None:
        self.rewards = {x: reward if x == self.agent_selection else -reward for x in _AGENTS}
        self.terminations, self.truncations = _each(terminated), _each(truncated)
        self._obs, self.infos = obs, _each(self._info())
        self.agent_selection = _AGENTS[self._state % 2]


class TalliedTurns(Tally, BaseWrapper):
    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self.env.reset(seed=seed)
        self._note(self.env.observe(_AGENTS[0]))

    def step(self, action: Any) -> None:
        self.env.step(self._steer(action))
        self._note(self.env.observe(_AGENTS[0]))

    def observe(self, agent: str) -> Any:
        return self._show(self.env.observe(agent))


class FaultyParallel(_Game, ParallelEnv):
    """The chain takes the first agent's action plus twice the second's. Both are paid alike."""

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self.agents = list(_AGENTS)
        return _each(self._begin(seed)), _each(self._info())

    def step(self, actions: Any) -> Any:
        first, second = (actions[x] for x in _AGENTS)
        return *map(_each, self._advance((first + 2 * second) % 5)), _each(self._info())


class TalliedParallel(Tally, BaseParallelWrapper):
    """The second agent sees the observation backwards."""

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        obs, infos = self.env.reset(seed=seed)
        return self._views(obs[_AGENTS[0]]), infos

    def step(self, actions: Any) -> Any:
        obs, *rest = self.env.step({**actions, _AGENTS[0]: self._steer(actions[_AGENTS[0]])})
        return self._views(obs[_AGENTS[0]]), *rest

    def _views(self, obs: Any) -> dict[str, Any]:
        self._note(obs)
        shown = self._show(obs)
        return {_AGENTS[0]: shown, _AGENTS[1]: shown[::-1]}


def turns(**chain: Any) -> TalliedTurns:
    return TalliedTurns(FaultyTurns(**chain))


def parallel(**chain: Any) -> TalliedParallel:
    return TalliedParallel(FaultyParallel(**chain))


def _each(value: Any) -> dict[str, Any]:
    return dict.fromkeys(_AGENTS, value)
