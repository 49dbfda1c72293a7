"""An env with stragglers, like one that waits on an outside simulator."""

import time
from typing import Any

import gymnasium
import numpy as np


class UnevenEnv(gymnasium.Env):
    """A step sleeps ``usual`` seconds, or ``slow`` seconds with probability ``slow_share``."""

    def __init__(self, usual: float = 0.001, slow: float = 0.02, slow_share: float = 0.02) -> None:
        if not (usual >= 0 and slow >= 0 and 0 <= slow_share <= 1):
            raise ValueError(
                "expected usual and slow of 0 seconds or more and a slow_share from 0 to 1, "
                f"got {usual!r}, {slow!r} and {slow_share!r}"
            )
        self.observation_space = gymnasium.spaces.Box(0.0, 1.0, (4,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(2)
        self._usual, self._slow, self._slow_share = usual, slow, slow_share

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self.np_random.random(4, np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        obs = self.np_random.random(4, np.float32)
        time.sleep(self._slow if obs[0] < self._slow_share else self._usual)
        return obs, 0.0, False, False, {}
