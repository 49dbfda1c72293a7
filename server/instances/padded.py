"""This is the layer that ``pad=True`` puts around every env."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import gymnasium

from envloom.shared.errors import SpecMismatch
from envloom.shared.spaces.joining import RowSpaces, Unjoinable
from envloom.shared.spaces.leaves import entry_of
from envloom.shared.spaces.padding import Padding
from envloom.shared.spaces.spec import Spec


class _Plan:
    """This is all that the layer knows. It follows from the spaces, so no state holds it."""

    def __init__(self, env: Any, target: RowSpaces | None) -> None:
        is_game = getattr(type(env), "adapts_pettingzoo", False)
        self.has_agents = is_game and hasattr(env, "simultaneous_agents")
        self.has_seats = is_game and not self.has_agents
        self.own = (
            env.own_spaces() if is_game else [RowSpaces(env.observation_space, env.action_space)]
        )
        try:
            self.widen(functools.reduce(RowSpaces.join, [target or self.own[0], *self.own]))
        except Unjoinable as error:
            raise SpecMismatch(f"pad=True cannot join the spaces: {error}") from None

    def widen(self, joined: RowSpaces) -> None:
        self.joined, self.paddings = joined, [Padding(own, joined) for own in self.own]


class Padded(gymnasium.Wrapper):
    """It shows the joined spaces: at first its own agents' and ``target``, and then the pool's."""

    _padding_plan: _Plan

    def __init__(self, env: gymnasium.Env, target: RowSpaces | None) -> None:
        vars(self).update(vars(gymnasium.Wrapper(env)), _padding_plan=_Plan(env, target))

    def __setattr__(self, name: str, value: Any) -> None:
        """What a learner sets on the outermost layer is meant for its own."""
        setattr(self.env, name, value)

    @property  # type: ignore[misc]
    def observation_space(self) -> gymnasium.Space:  # type: ignore[override]
        return self._padding_plan.joined.observation_space

    @property  # type: ignore[misc]
    def action_space(self) -> gymnasium.Space:  # type: ignore[override]
        return self._padding_plan.joined.action_space

    @property
    def action_masks(self) -> Callable[[], Any]:
        """Raises AttributeError if the env has no such method."""
        own = self.env.get_wrapper_attr("action_masks")
        if self._padding_plan.has_agents or not callable(own):
            return own
        return lambda: None if (mask := own()) is None else self._acting().mask(mask)

    def pad_to(self, joined: RowSpaces) -> None:
        self._padding_plan.widen(joined)

    def paddings(self) -> list[Padding]:
        """Returns one for each agent or seat of a game, and else just one."""
        return self._padding_plan.paddings

    def with_own_spaces(self, spec: Spec) -> Spec:
        plan = self._padding_plan
        rows = plan.own if plan.has_agents else [functools.reduce(RowSpaces.join, plan.own)]
        return dataclasses.replace(spec, masked=plan.joined.masked, variants=(tuple(rows),))

    def reset(self, **arguments: Any) -> Any:
        result: Any = self.env.reset(**arguments)
        return self._view(*result) if type(result) is tuple and len(result) == 2 else result

    def step(self, action: Any) -> Any:
        env: Any = self.env
        plan = self._padding_plan
        if plan.has_agents:
            live = env.outcome.live.nonzero()[0].tolist()
            result = env.step_agents(
                {k: plan.paddings[k].action(entry_of(action, k)) for k in live}
            )
        else:
            result = env.step(self._acting().action(action))
        if not isinstance(result, (tuple, list)) or len(result) != 5:
            return result  # for the pool to refuse
        obs, info = self._view(result[0], result[4])
        return obs, *result[1:4], info

    def _acting(self) -> Padding:
        env: Any = self.env
        plan = self._padding_plan
        return plan.paddings[env.seat_to_act() if plan.has_seats else 0]

    def _view(self, obs: Any, info: Any) -> tuple[Any, Any]:
        plan = self._padding_plan
        if not plan.has_agents:
            return self._acting().view(obs, info)
        views = {k: plan.paddings[k].view(own, info.get(k)) for k, own in obs.items()}
        infos = {k: own for k, (_, own) in views.items() if own}
        return {k: own for k, (own, _) in views.items()}, info | infos
