"""EnvPool's C++ envs as a Gymnasium vector env that heeds seeds and partial resets.

An engine takes its seeds only as it is built. So none is built before the first reset, and envs
that are given seeds move to a new one.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import envpool
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from envloom.shared.errors import Refused
from envloom.shared.options import ENVPOOL, suggestion
from envloom.shared.spaces.leaves import entry_of, map_tree

_POOLS_OWN = {"seed": "seed", "env_seed": "seed", "batch_size": "batch_size"}
_OF_THE_ENGINE = ("env_id", "players")  # these count within one engine, and not within the pool


def envpool_spec(env_id: str) -> EnvSpec:
    """Returns the entry that ``"envpool/ID"`` would have in Gymnasium's registry."""
    task_id, known = env_id.removeprefix(ENVPOOL), envpool.list_all_envs()
    if task_id not in known:
        hint = suggestion(env_id, [ENVPOOL + name for name in known])
        raise Refused(f"EnvPool has no env {task_id!r}.{hint}")
    name = ENVPOOL + task_id.replace("/", ".")
    return EnvSpec(name, vector_entry_point=f"{__name__}:EnvPoolEnv", kwargs={"task_id": task_id})


class EnvPoolEnv(VectorEnv):
    """This is ``num_envs`` of one of EnvPool's envs. ``config`` goes to ``envpool.make``."""

    def __init__(
        self,
        num_envs: int,
        task_id: str,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **config: Any,
    ) -> None:
        mode = AutoresetMode(autoreset_mode)
        self.metadata = {"autoreset_mode": mode, "render_modes": ["rgb_array"]}
        self._resets_at_once = mode is AutoresetMode.SAME_STEP
        for name in config.keys() & _POOLS_OWN:
            raise Refused(f"env_kwargs[{name!r}]: pass {_POOLS_OWN[name]} to make instead")
        self.num_envs, self.render_mode = num_envs, config.get("render_mode")
        self._task_id, self._config = task_id, config
        spec = envpool.make_spec(task_id, **config)
        if spec.config.max_num_players > 1:
            raise Refused(f"{ENVPOOL}{task_id} has several players, and a pool takes only one")
        *_, action = spec.action_array_spec.values()  # after the ids of envs and of players
        self._action_dtype = action.dtype
        self.single_observation_space = spec.gymnasium_observation_space
        self.single_action_space = spec.gymnasium_action_space
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._engines: dict[int, Any] = {}  # by number, those that still have an env
        self._number = np.full(num_envs, -1)  # of each env's engine
        self._id = np.zeros(num_envs, np.int32)  # within that
        self._whole: Any = None  # the engine, while one has every env
        self._shown: Any = None  # the last observations and infos, for a partial reset to repeat
        self._actions: Any = None  # of the last step
        self._ended = np.zeros(num_envs, bool)  # whose episodes that ended

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        options = dict(options or {})
        chosen = np.asarray(options.pop("reset_mask", np.ones(self.num_envs, bool)))
        if options:
            raise ValueError(f"EnvPool takes no reset options but received {list(options)}")
        if seed is None and not self._engines:
            seed = int(self.np_random.integers(2**31))
        seeds = range(seed, seed + self.num_envs) if isinstance(seed, int) else seed or ()
        self._seed({i: x for i, x in enumerate(seeds) if x is not None and chosen[i]})
        ended, self._ended = self._ended, self._ended & ~chosen
        # An episode that has ended is followed as the engine itself would, by a step. Its `reset`
        # would begin a new game where only a life was lost.
        parts = [(rows, x.reset(ids)) for x, rows, ids in self._by_engine(chosen & ~ended)]
        parts += [(rows, (obs, info)) for rows, (obs, *_, info) in self._step_some(chosen & ended)]
        return self._show(*self._joined(parts, self._shown))

    def step(self, actions: Any) -> tuple[Any, ...]:
        self._actions = actions
        result = self._step_whole() or self._joined(self._step_some(True), None)
        obs, rewards, terminated, truncated, info = result
        obs, info = self._show(obs, info)
        self._ended = ended = terminated | truncated
        if self._resets_at_once and ended.any():
            last = [entry_of(obs, i) if x else None for i, x in enumerate(ended.tolist())]
            finals = {"final_obs": last, "final_info": info}
            obs, info = self.reset(options={"reset_mask": ended})
            info |= finals | {f"_{key}": ended for key in finals}
        return obs, rewards, terminated, truncated, info

    def _step_whole(self) -> Any:
        """Takes the usual step with less Python than the engine's own. Returns None for others."""
        engine, ids = self._whole, self._id
        if engine is None or not isinstance(self._actions, np.ndarray):
            return None
        engine._send([ids, ids, self._actions.astype(self._action_dtype)])  # noqa: SLF001
        return engine._to(engine._recv(), False, True)  # noqa: SLF001

    def _step_some(self, chosen: Any) -> list[tuple[np.ndarray, Any]]:
        each = self._by_engine(chosen)
        return [(rows, x.step(entry_of(self._actions, rows), ids)) for x, rows, ids in each]

    def render(self) -> tuple[np.ndarray, ...]:
        parts = [(rows, engine.render(ids)) for engine, rows, ids in self._by_engine()]
        return tuple(self._joined(parts, None))

    def close_extras(self, **_: Any) -> None:
        self._engines, self._whole = {}, None  # an engine's threads end as it is freed

    def _seed(self, seeds: dict[int, int]) -> None:
        if not seeds:
            return
        rows, number = list(seeds), int(self._number.max()) + 1
        self._number[rows], self._id[rows], self._whole = number, range(len(rows)), None
        self._ended[rows] = False
        self._engines = {k: x for k, x in self._engines.items() if k in self._number}
        int32s = [seed % 2**31 for seed in seeds.values()]
        config = {**self._config, "num_envs": len(rows), "env_seed": int32s}
        config["num_threads"] = min(config.get("num_threads", 1), len(rows))
        self._engines[number] = engine = envpool.make_gymnasium(self._task_id, **config)
        self._whole = engine if len(rows) == self.num_envs else None

    def _by_engine(self, chosen: Any = True) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
        """Yields each engine that has some of the chosen envs, with their rows and its ids."""
        for number, engine in self._engines.items():
            if len(rows := np.flatnonzero(chosen & (self._number == number))):
                yield engine, rows, self._id[rows]

    def _joined(self, parts: list[tuple[np.ndarray, Any]], others: Any) -> Any:
        """Puts each engine's results in their rows. Any other row is taken from ``others``."""
        if len(parts[0][0]) == self.num_envs:
            return parts[0][1]
        if others is None:
            blank = np.zeros(self.num_envs, np.intp)
            others = entry_of(parts[0][1], blank)
        whole = map_tree(np.copy, others)
        for rows, part in parts:
            _put(whole, rows, part)
        return whole

    def _show(self, obs: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._shown = obs, info
        return obs, {key: x for key, x in info.items() if key not in _OF_THE_ENGINE}


def _put(whole: Any, rows: np.ndarray, part: Any) -> None:
    if isinstance(whole, np.ndarray):
        whole[rows] = part
        return
    for key in whole if isinstance(whole, dict) else range(len(whole)):
        _put(whole[key], rows, part[key])
