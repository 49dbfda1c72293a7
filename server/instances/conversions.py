"""Turns envs of dm_env, of the old Gym and of Tianshou into envs that a pool runs."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium

_DM_CONTROL = ("dm_control.rl.control", "dm_control.composer.environment")


@dataclass(frozen=True)
class Conversion:
    kind: Callable[..., Any]
    keywords: dict[str, Any]

    def __call__(self, env: Any) -> Any:
        return self.kind(env=env, **self.keywords)


def conversion_for(env: Any) -> Conversion | None:
    """Returns None for any other env. It imports shimmy only for one that needs it."""
    if isinstance(env, gymnasium.Env):
        return None
    if type(env) is getattr(sys.modules.get("tianshou.env"), "PettingZooEnv", None):
        return Conversion(game_inside, {})
    if is_a(env, "gym", "Env"):
        shimmy = importlib.import_module("shimmy")
        if _has_the_last_api(env):
            return Conversion(shimmy.GymV26CompatibilityV0, {})
        return Conversion(shimmy.GymV21CompatibilityV0, {})
    if not is_a(env, "dm_env", "Environment"):
        return None
    shimmy = importlib.import_module("shimmy")
    if _is_of_dm_control(env):
        return Conversion(shimmy.DmControlCompatibilityV0, {"render_mode": "rgb_array"})
    from envloom.server.instances.dm_env import DmEnv

    return Conversion(DmEnv, {})


def game_inside(env: Any) -> Any:
    """Return the game in Tianshou's ``PettingZooEnv``, marked for our adapter to show alike."""
    env.env.metadata = {**getattr(env.env, "metadata", {}), "tianshou_agents": list(env.agents)}
    return env.env


def is_for_gymnasium(wrapper: object) -> bool:
    """Tells whether it needs a Gymnasium env. Any other may be the one that converts it."""
    kind = wrapper.func if isinstance(wrapper, functools.partial) else wrapper
    return isinstance(kind, type) and issubclass(kind, gymnasium.Wrapper)


def is_a(env: object, module: str, name: str) -> bool:
    """Tells whether it is of that class. No env can be of a module that nobody has imported."""
    return isinstance(env, getattr(sys.modules.get(module), name, ()))


def _is_of_dm_control(env: Any) -> bool:
    """Looks through any wrappers, in the same way as shimmy does."""
    if not hasattr(env, "control_timestep"):
        return False
    while is_a(env, "dm_env", "Environment"):
        if any(is_a(env, module, "Environment") for module in _DM_CONTROL):
            return True
        env = getattr(env, "_env", None) or getattr(env, "env", None)
    return False


def _has_the_last_api(env: Any) -> bool:
    """Tells whether it has Gym 0.26's, by the outermost ``reset`` that names its arguments."""
    while True:
        names = inspect.signature(env.reset).parameters
        passes_on = any(x.kind is x.VAR_KEYWORD for x in names.values()) and "seed" not in names
        if not passes_on:
            return "seed" in names and "return_info" not in names
        if not is_a(env, "gym", "Wrapper"):
            return not hasattr(sys.modules["gym"].Env, "seed")  # which that release took away
        env = env.env
