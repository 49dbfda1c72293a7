"""Gives a PettingZoo env the shape of a Gymnasium env, so that a shard of single envs runs it."""

from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
from pettingzoo import AECEnv, ParallelEnv

from envloom.server.capture import layers_of
from envloom.shared.errors import Refused, SpecMismatch
from envloom.shared.spaces.actions import route_actions
from envloom.shared.spaces.joining import RowSpaces, advice
from envloom.shared.spaces.leaves import array_leaves, describe


def as_gymnasium(env: Any, *, is_padded: bool = False) -> Any:
    """Adapts a game. Under a layer that pads, the agents may have unlike spaces."""
    if not isinstance(env, (AECEnv, ParallelEnv)):
        return env
    if not getattr(env, "possible_agents", None):
        raise Refused(
            f"{type(env).__name__} lists no possible_agents, which a pool needs for its rows"
        )
    adapter = TurnBased(env) if isinstance(env, AECEnv) else Simultaneous(env)
    if not is_padded:
        _require_same_spaces(list(env.possible_agents), adapter.own_spaces())
    return adapter


def _require_same_spaces(agents: list[Any], rows: list[RowSpaces]) -> None:
    for agent, row in zip(agents[1:], rows[1:], strict=True):
        for kind, own, first in zip(("observation", "action"), row[:2], rows[0][:2], strict=True):
            if describe(own) != describe(first):
                raise SpecMismatch(
                    f"agents must share one {kind} space, but {agent!r} has {own} and "
                    f"{agents[0]!r} has {first}. {advice(rows[0], row)}"
                )


class _Adapter(gymnasium.Env):
    adapts_pettingzoo = True

    def __init__(self, game: Any) -> None:
        self.game = game
        self._agents = tuple(game.possible_agents)
        self._index = {agent: k for k, agent in enumerate(self._agents)}
        self.observation_space = game.observation_space(self._agents[0])
        self.action_space = game.action_space(self._agents[0])
        self.metadata = dict(getattr(game, "metadata", {}))
        self.render_mode = getattr(game, "render_mode", None)
        self._layers = layers_of(game)

    def own_spaces(self) -> list[RowSpaces]:
        game = self.game
        return [RowSpaces(game.observation_space(x), game.action_space(x)) for x in self._agents]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "game":
            raise AttributeError(name)
        for layer in self._layers:
            if hasattr(layer, name):
                return getattr(layer, name)
        raise AttributeError(f"{type(self._layers[-1]).__name__} has no attribute {name!r}")

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Sets it on the layer that really has it: wrappers pass reads on, but not writes."""
        core = self._layers[-1]
        holders = [x for x in self._layers if name in vars(x)]
        if not (holders or hasattr(core, name)):  # it may be a default on a wrapper's class
            holders = [x for x in self._layers if hasattr(type(x), name)]
        setattr(holders[0] if holders else core, name, value)
        return True

    @property
    def _np_random(self) -> Any:
        return getattr(self._layers[-1], "np_random", None)

    @_np_random.setter
    def _np_random(self, generator: Any) -> None:
        self._layers[-1].np_random = generator

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()


class TurnBased(_Adapter):
    """This gives a game one row, which shows the game as the seat to act sees it."""

    @property
    def num_seats(self) -> int:
        return len(self._agents)

    def seat_to_act(self) -> int:
        return self._index[self.game.agent_selection]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.game.reset(seed=seed, options=options)
        return self._view()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        game = self.game
        seat = self._index[game.agent_selection]
        game.step(action)
        rewards = np.zeros(len(self._agents))
        while True:
            for agent, reward in game.rewards.items():
                rewards[self._index[agent]] += reward
            over = all(map(self._is_out, game.agents))
            if over or not self._is_out(game.agent_selection):
                break
            game.step(None)  # a player who is out leaves, and the game goes on
        obs, info = self._view()
        info["seat_rewards"] = rewards
        truncated = over and any(game.truncations.values())
        terminated = over and (any(game.terminations.values()) or not truncated)
        return obs, rewards[seat], terminated, truncated, info

    def _is_out(self, agent: Any) -> bool:
        return bool(self.game.terminations[agent] or self.game.truncations[agent])

    def _view(self) -> tuple[Any, dict[str, Any]]:
        agent = self.game.agent_selection
        obs = self.game.observe(agent)
        return obs, {**self.game.infos.get(agent, {}), "actor": self._index[agent]}


class Simultaneous(_Adapter):
    """This gives each possible agent a row. Observations and infos are dicts by their indices."""

    def __init__(self, game: Any) -> None:
        super().__init__(game)
        self.simultaneous_agents = self._agents
        array_leaves(self.action_space)  # refuses actions that are not arrays

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[Any, Any]]:
        obs, infos = self.game.reset(seed=seed, options=options)
        return self._absorb(obs, {}, {}, {}, infos)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[Any, Any]]:
        live = {self._agents[k] for k in np.flatnonzero(self.outcome.live)}
        return self._play(route_actions(self.action_space, self._agents, action, live))

    def step_agents(self, actions: dict[int, Any]) -> tuple[Any, float, bool, bool, dict[Any, Any]]:
        """Steps with each live agent's own action, by its index."""
        return self._play({self._agents[k]: action for k, action in actions.items()})

    def _play(self, routed: dict[Any, Any]) -> tuple[Any, float, bool, bool, dict[Any, Any]]:
        obs, infos = self._absorb(*self.game.step(routed))
        over = not self.outcome.live.any()
        truncated = over and bool(self.outcome.truncated.any())
        return obs, float(self.outcome.rewards.sum()), over and not truncated, truncated, infos

    def _absorb(
        self, obs: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any
    ) -> tuple[dict[int, Any], dict[int, Any]]:
        def column(values: Any, dtype: type) -> np.ndarray:
            return np.array([values.get(agent, 0) for agent in self._agents], dtype)

        terminated, truncated = column(terminations, bool), column(truncations, bool)
        live = column(dict.fromkeys(self.game.agents, True), bool) & ~(terminated | truncated)
        self.outcome = SimpleNamespace(  # with an entry for each possible agent
            rewards=column(rewards, float), terminated=terminated, truncated=truncated, live=live
        )
        index = self._index
        if "common" in infos and "common" not in index:  # PettingZoo's key for what is nobody's own
            infos = {x: {**(infos.get(x) or {}), "common": infos["common"]} for x in index}
        obs = {index[agent]: value for agent, value in obs.items() if agent in index}
        return obs, {index[agent]: info for agent, info in infos.items() if info and agent in index}
