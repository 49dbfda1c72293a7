"""A pool as a Tianshou vector env."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envloom.client.adapters.manual_resets import Decision, ManualResets
from envloom.client.core.addressing import EnvIds, positions
from envloom.client.pool import Pool, core_of
from envloom.shared.checks import Integer
from envloom.shared.faults.status import FAULT_KEY
from envloom.shared.spaces.leaves import Leaf, assemble, children

try:
    from tianshou.data import Batch
    from tianshou.env import BaseVectorEnv
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error.name} is not installed. Run: pip install 'envloom[tianshou]'", name=error.name
    ) from error

VALID_KEY = "envloom_valid"


class TianshouEnv(BaseVectorEnv):
    """What ``Pool.as_tianshou`` returns. Envs count from 0, also in a lease.

    A fault truncates its episode. ``info["envloom_valid"]`` is false in such a step, which is no
    real transition.

    Attributes:
        pool: The pool underneath, for ``panics()`` and ``stats()``.
    """

    def __init__(self, pool: Pool) -> None:
        # The base's constructor would make a worker for each env.
        self._envs = ManualResets(pool, "Tianshou", infos=True)
        self.pool, self._spec = pool, core_of(pool).layout.spec
        self.env_num = self.wait_num = pool.num_envs
        self.is_async, self.is_closed, self.timeout = False, False, None
        self.waiting_id: list[int] = []  # none are ever left stepping
        self.ready_id = list(range(pool.num_envs))
        self._agents = self._spec.metadata.get("tianshou_agents")  # of Tianshou's PettingZooEnv
        # Tianshou samples from these here, and each has its own generator.
        self._action_spaces = [copy.deepcopy(pool.single_action_space) for _ in pool.env_ids]
        for space in self._action_spaces:
            space.seed()
        self._masks_in_obs = False

    def with_masks(self) -> TianshouEnv:
        """From now on give ``{"obs": ..., "mask": ...}``, as Tianshou's policies expect."""
        if self._envs.start().mask_format is None:
            raise ValueError("with_masks: this pool's envs have given no action mask")
        self._masks_in_obs = True
        return self

    def reset(
        self, env_id: EnvIds | None = None, *, seed: Integer | None = None, options: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Observations and infos. As in Tianshou's own envs, each gets the same ``seed``."""
        envs = self._positions(env_id)
        decision = self._envs.reset(
            envs, None if seed is None else [int(seed)] * len(envs), options
        )
        return self._observations(decision), _infos(decision)

    def step(self, action: Any, id: EnvIds | None = None) -> tuple[np.ndarray, ...]:
        """Observations, float64 rewards, both flags and infos, of all envs or those in ``id``."""
        envs = self._positions(id)
        decision, outcome = self._envs.step(envs, self._batched(action))
        for info, env, valid in zip(decision.infos, envs, outcome.valid.tolist(), strict=True):
            info["env_id"], info[VALID_KEY] = env, valid
        rewards, terminated, truncated, _, by_seat = outcome
        if self._agents and by_seat is not None:  # an info's are not rounded to float32
            pairs = zip(decision.infos, by_seat, strict=True)
            rewards = np.array([info.pop("seat_rewards", row) for info, row in pairs], float)
        return self._observations(decision), rewards, terminated, truncated, _infos(decision)

    def seed(self, seed: Integer | Sequence[int | None] | None = None) -> list[list[int | None]]:
        """Seed each env's action space, and the env by a reset. An integer gives ``seed + i``."""
        seeds: list[int | None] = [None] * self.env_num
        if isinstance(seed, int | np.integer):
            seeds = [int(seed) + env for env in range(self.env_num)]
        elif seed is not None:
            seeds = [None if each is None else int(each) for each in seed]
        if len(seeds) != self.env_num:
            raise ValueError(f"seed: expected {self.env_num} seeds but received {len(seeds)}")
        self._envs.reset(self._envs.everyone, seeds)
        for space, each in zip(self._action_spaces, seeds, strict=True):
            space.seed(each)
        return [[each] for each in seeds]

    def get_env_attr(self, key: str, id: EnvIds | None = None) -> list[Any]:
        """Each env's attribute, found through its wrappers."""
        envs = self._positions(id)
        if key == "action_space":
            return [self._action_spaces[env] for env in envs]
        if key == "observation_space":
            return [self._spec.observation_space] * len(envs)
        return self.pool.get_attr(key, self._ids(envs))

    def set_env_attr(self, key: str, value: Any, id: EnvIds | None = None) -> None:
        """Set an attribute on the wrapper or env that has it."""
        envs = self._positions(id)
        self._envs.forget_begun(envs)
        self.pool.set_attr(key, value, self._ids(envs))

    def render(self) -> list[Any]:
        """Each env's image."""
        return self.pool.render()

    def close(self) -> None:
        """Close the pool."""
        self.is_closed = True
        self.pool.close()

    def _positions(self, given: EnvIds | None) -> list[int]:
        return positions(given, range(self.env_num))

    def _ids(self, envs: list[int]) -> list[int]:
        return [self.pool.env_ids[env] for env in envs]

    def _batched(self, action: Any) -> Any:
        """Nested actions come as a ``Batch`` of parts, or as each env's whole action in turn."""
        leaves = self._spec.action_leaves
        if action is None or not any(leaf.path for leaf in leaves):
            return action
        if isinstance(action, Batch | dict):
            parts = [_part(leaf, action) for leaf in leaves]
        else:
            parts = [[_part(leaf, row) for row in action] for leaf in leaves]
        return assemble(self._spec.action_space, parts)

    def _observations(self, decision: Decision) -> np.ndarray:
        space, rows = self._spec.observation_space, range(len(decision.infos))
        if self._spec.obs_leaves[0].path or isinstance(decision.obs[0], list):
            obs = _objects([_nested(space, (x[row] for x in decision.obs)) for row in rows])
        else:
            obs = decision.obs[0]
        if self._agents:
            return _objects([self._turn(obs[row], decision, row) for row in rows])
        if not self._masks_in_obs or decision.masks is None:
            return obs
        return _objects([{"obs": obs[row], "mask": decision.masks[row]} for row in rows])

    def _turn(self, obs: Any, decision: Decision, row: int) -> dict[str, Any]:
        """An observation as Tianshou's ``PettingZooEnv`` gives it."""
        assert self._agents and decision.actors is not None
        turn = {"agent_id": self._agents[decision.actors[row]], "obs": obs}
        if isinstance(obs, dict) and "action_mask" in obs:
            turn.update(obs=obs["observation"], mask=obs["action_mask"] == 1)
        elif isinstance(space := self._spec.action_space, spaces.Discrete):
            turn["mask"] = np.ones(space.n, bool) if decision.masks is None else decision.masks[row]
        return turn


def _part(leaf: Leaf, action: Any) -> Any:
    for key in leaf.path:  # a Batch has only strings as keys
        is_named = isinstance(action, Batch) or (isinstance(action, dict) and key not in action)
        action = action[str(key) if is_named else key]
    return action


def _nested(space: Space, values: Iterator[Any]) -> Any:
    """Tianshou cannot store tuples, so their parts are named "0", "1" and so on."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return {str(key): _nested(part, values) for key, part in children(space)}
    return next(values)


def _infos(decision: Decision) -> np.ndarray:
    for row, info in enumerate(decision.infos):
        if decision.masks is not None:
            info.setdefault("action_mask", decision.masks[row])
        if status := int(decision.statuses[row]):
            info[FAULT_KEY] = {"status": status}  # a buffer could not hold the panic
    return _objects(decision.infos)


def _objects(values: list[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))
