"""Makes a Gymnasium env of any dm_env env. shimmy's own class takes only those of dm_control.

Emitted tests carry a copy of the class, so it uses nothing but Gymnasium and shimmy.
"""

from typing import Any

import gymnasium
import shimmy.utils.dm_env


class DmEnv(gymnasium.Env):
    """dm_env has no way to seed an env, so a seed reaches only ``np_random``."""

    def __init__(self, env: Any) -> None:
        self.dm_env = env
        self.observation_space = shimmy.utils.dm_env.dm_spec2gym_space(env.observation_spec())
        self.action_space = shimmy.utils.dm_env.dm_spec2gym_space(env.action_spec())

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        obs, *_, info = shimmy.utils.dm_env.dm_env_step2gym_step(self.dm_env.reset())
        return obs, info

    def step(self, action: Any) -> Any:
        return shimmy.utils.dm_env.dm_env_step2gym_step(self.dm_env.step(action))

    def close(self) -> None:
        self.dm_env.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "dm_env":
            raise AttributeError(name)
        return getattr(self.dm_env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_theirs = not name.startswith("_") and hasattr(vars(self).get("dm_env"), name)
        if is_theirs and not hasattr(type(self), name) and not name.endswith("_space"):
            setattr(self.dm_env, name, value)
        else:
            super().__setattr__(name, value)
