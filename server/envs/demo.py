"""The env of ``python run_pool.py``: CartPole, with one native crash planted in it."""

import ctypes
from typing import Any

import gymnasium


class RareCrash(gymnasium.Wrapper):
    """Reads a null pointer on one step of the episode that began with one seed."""

    def __init__(self, env: gymnasium.Env, seed: int = 3, step: int = 7) -> None:
        super().__init__(env)
        self._unlucky = seed, step
        self._seed: int | None = None
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self._seed, self._steps = seed, 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        self._steps += 1
        if (self._seed, self._steps) == self._unlucky:
            ctypes.string_at(0)
        return self.env.step(action)


def make_demo(**kwargs: Any) -> gymnasium.Env:
    return RareCrash(gymnasium.make("CartPole-v1", **kwargs))
