"""Makes the envs of each library answer with Gymnasium's values."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

from envloom.server.instances.conversions import is_a

_MOST_PLAYERS = 32
_OPENENV = "openenv.core.env_server.interfaces"

Finish = Callable[[Any], Any]  # gives the result of a call, awaiting it if need be


class Dialect:
    """This is Gymnasium's own, which GEM's envs and plain classes speak too."""

    def __init__(self, env: Any, finish: Finish) -> None:
        self.env, self._finish = env, finish

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return result if type(result) is tuple else self._finish(result)

    def reset(self, seed: int | None, options: Any, spare_seed: int | None) -> Any:
        """``spare_seed`` is for want of a ``seed``, and is left out if the env takes none."""
        return self._reset_by(self.env.reset, seed, options, spare_seed)

    def _reset_by(
        self, method: Callable[..., Any], seed: int | None, options: Any, spare_seed: int | None
    ) -> Any:
        # Not `inspect.signature`, which would cost each env 200 kB of copied pages.
        code = getattr(inspect.unwrap(method), "__code__", None)
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
        takes_any = not code or code.co_flags & inspect.CO_VARKEYWORDS
        arguments: dict[str, Any] = {}
        if seed is not None or takes_any or "seed" in names:
            arguments["seed"] = spare_seed if seed is None else seed
        if "options" in names or (options is not None and isinstance(self.env, gymnasium.Env)):
            arguments["options"] = options
        else:
            arguments |= options or {}
        return self._finish(method(**arguments))

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self._finish(self.env.close())


class _OpenEnv(Dialect):
    """Its observation holds the reward, the end of the episode and the info."""

    def step(self, action: Any) -> Any:
        obs = self._finish(self._method("step")(action))
        return obs, float(obs.reward or 0), obs.done, False, dict(obs.metadata)

    def reset(self, seed: int | None, options: Any, spare_seed: int | None) -> Any:
        obs = self._reset_by(self._method("reset"), seed, options, spare_seed)
        return obs, dict(obs.metadata)

    def _method(self, name: str) -> Callable[..., Any]:
        """As OpenEnv's server does, it prefers the async one if the env has its own."""
        twin, base = f"{name}_async", sys.modules[_OPENENV].Environment
        has_own = getattr(type(self.env), twin, None) is not getattr(base, twin, None)
        return getattr(self.env, twin if has_own else name)


class _TextArena(Dialect):
    """The observation is that of the player to move, and the reward that of the one who moved."""

    _player: int

    def step(self, action: Any) -> Any:
        mover, (done, info) = self._player, self._finish(self.env.step(action=action))
        self._player, obs = self.env.get_observation()
        info = {**(info or {}), "player": self._player}
        if not done:
            return obs, 0.0, False, False, info
        rewards, game_info = self.env.close()
        info |= {"rewards": rewards, "game_info": game_info}
        return obs, float((rewards or {}).get(mover, 0)), True, False, info

    def reset(self, seed: int | None, options: Any, spare_seed: int | None) -> Any:
        if isinstance(options, Mapping) and "num_players" in options:
            super().reset(seed, options, spare_seed)
        else:
            self._reset_for_the_fewest(seed, options or {}, spare_seed)
        self._player, obs = self.env.get_observation()
        return obs, {"player": self._player}

    def _reset_for_the_fewest(self, seed: int | None, options: Any, spare_seed: int | None) -> None:
        """A game tells how many may play it only by its assertions."""
        refusals = []
        for count in range(1, _MOST_PLAYERS + 1):
            try:
                return super().reset(seed, {**options, "num_players": count}, spare_seed)
            except AssertionError as error:
                refusals.append(error)
        raise refusals[0]


def dialect_of(env: Any, finish: Finish) -> Dialect:
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise TypeError(f"expected an env, with reset and step, but received {env!r:.100}")
    if is_a(env, _OPENENV, "Environment"):
        return _OpenEnv(env, finish)
    if is_a(env, "textarena.core", "Env"):
        return _TextArena(env, finish)
    return Dialect(env, finish)
