"""A pool as a Stable-Baselines3 vector env, and the drop-in for ``SubprocVecEnv``."""

import pickle
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from typing_extensions import Unpack

from envloom.client.adapters import agent_rows, common
from envloom.client.adapters.fault_share import FaultShare
from envloom.client.adapters.saving import Saving
from envloom.client.batch import Batch, frame_of
from envloom.client.make import describe_launch
from envloom.client.per_env import pickled_options
from envloom.client.pool import Pool, core_of
from envloom.shared.checks import wrong
from envloom.shared.memory.mailbox import dumps_by_value
from envloom.shared.options import VecEnvOptions
from envloom.shared.saving.checkpoint import Checkpoint
from envloom.shared.spaces.actions import from_rows

try:
    from stable_baselines3.common.vec_env import VecEnv as _Base
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error.name} is not installed. Run: pip install 'envloom[sb3]'", name=error.name
    ) from error

_Indices = int | Iterable[int] | None
_Step = tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]
_MASKS = "action_masks"


class VecEnv(_Base, Saving):
    """Takes the place of ``SubprocVecEnv``, also as the ``vec_env_cls`` of ``make_vec_env``.

    A fault truncates that env's episode and shows in its ``info["envloom_fault"]``. With
    ``on_fault="raise"``, the env's own exception is raised instead. Each of a PettingZoo env's
    simultaneous agents is a row, and ``num_envs`` and ``indices`` count rows.

    Args:
        env_fns: A callable for each env.
        start_method: As for :func:`make`. ``"forkserver"`` is ``"template"``, the default.
        **options: Those of :func:`make`, such as ``num_workers`` and ``on_fault``.

    Attributes:
        pool: The pool underneath, for ``panics()`` and ``stats()``.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env]] | Pool,
        start_method: str | None = None,
        **options: Unpack[VecEnvOptions],
    ) -> None:
        if isinstance(env_fns, Pool):  # from `as_sb3`
            common.refuse_options(options or start_method)
            self._attach(env_fns)
        else:  # Stable-Baselines3 takes the first env's bounds for all of them
            given: dict[str, object] = dict(options)
            if start_method is not None:
                given["start_method"] = common.start_method_of("start_method", start_method)
            launch = describe_launch(env_fns, None, given)
            common.open_for_adapter(launch, self._attach, same_bounds=False)

    def _attach(self, pool: Pool) -> None:
        common.refuse_misfits(pool, "Stable-Baselines3", takes_agents=True)
        self._core = core_of(pool)
        layout = self._core.layout
        if not layout.same_step:
            raise ValueError(
                "Stable-Baselines3 resets an env in the step that ends it: expected "
                f"autoreset='same_step' but received {layout.options.autoreset!r}"
            )
        self.pool, self._fault_share = pool, FaultShare(pool, "Stable-Baselines3")
        self._latest: Batch | None = None
        self._is_begun = False  # its episodes wait for a `reset` to hand them over
        self._in_halves = common.has_own_halves(self, VecEnv, "step")
        self.waiting = self.closed = False
        self._called_since = False  # a call or a set_attr may have changed the masks
        self._nested_actions = any(leaf.path for leaf in layout.spec.action_leaves)
        self._has_agents, self._rows_per_env = bool(pool.agents), len(pool.agents) or 1
        rows = pool.num_envs * self._rows_per_env
        super().__init__(rows, pool.single_observation_space, pool.single_action_space)
        self.metadata = dict(layout.spec.metadata)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """At the next reset, env ``i`` gets ``seed + i``. Returns each row's env's seed."""
        by_env = super().seed(seed)[: self.pool.num_envs]
        self._seeds = agent_rows.for_each_row(by_env, self._rows_per_env)
        return self._seeds

    def reset(self) -> Any:
        """Reset every env, with what ``seed`` and ``set_options`` were last given."""
        is_plain = not (self._called_since or any(self._options)) and {*self._seeds} == {None}
        if self._latest is None or not (self._is_begun and is_plain):
            return self._take(self._reset_all())
        return self._take(self._latest)

    def step(self, actions: Any) -> _Step:
        """Step every env: observations, float32 rewards, dones and an info for each."""
        if self._in_halves:
            self.step_async(actions)
            return self.step_wait()
        return self._step_result(common.raising_env_errors(self.pool.step, self._batched(actions)))

    def step_async(self, actions: Any) -> None:
        """Start a step; ``step_wait`` gives its result."""
        self.pool.send(self._batched(actions))
        self.waiting = True

    def step_wait(self) -> _Step:
        """The result of ``step_async``."""
        self.waiting = False
        return self._step_result(common.raising_env_errors(self.pool.recv))

    def close(self) -> None:
        """Close the pool."""
        self._latest, self.closed = None, True
        self.pool.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        """Each env's image, under ``render_mode="rgb_array"``."""
        if self.render_mode != "rgb_array":
            message = f"images need render_mode='rgb_array', and it is {self.render_mode!r}"
            warnings.warn(message, stacklevel=2)
            return [None] * self.num_envs
        return agent_rows.for_each_row(self.pool.render(), self._rows_per_env)

    def has_attr(self, attr_name: str) -> bool:
        """Whether every env has it. ``action_masks`` stands for a mask given in any way."""
        masks = self._shared_masks() if attr_name == _MASKS else None
        return (masks is not None and _all_fit(masks)) or self._envs_have(attr_name)

    def get_attr(self, attr_name: str, indices: _Indices = None) -> list[Any]:
        """Each env's attribute, found through its wrappers."""
        return self._call("get", attr_name, None, indices)

    def set_attr(self, attr_name: str, value: Any, indices: _Indices = None) -> None:
        """Set an attribute on each env's outermost wrapper, as Stable-Baselines3 does.

        With simultaneous agents, it is set on the layer of the game that has it.
        """
        self._called_since = True
        self._call("set" if self._has_agents else "set_outer", attr_name, value, indices)

    def env_method(
        self, method_name: str, *method_args: Any, indices: _Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Call a method of each env. ``action_masks`` is read from shared memory, as bools."""
        if method_name == _MASKS and not (method_args or method_kwargs):
            masks = self._shared_masks()
            if masks is not None and (
                self._has_agents
                or (not self._called_since and _all_fit(masks))
                or not self._envs_have(_MASKS)
            ):
                return list(masks[self._positions(indices)])
        if method_name == "reset":
            return self._reset_some(self._positions(indices), *method_args, **method_kwargs)
        self._called_since = True
        return self._call("call", method_name, (method_args, method_kwargs), indices)

    def env_is_wrapped(self, wrapper_class: type, indices: _Indices = None) -> list[bool]:
        """Whether each env has a wrapper of this class."""
        # By name: sending the class would make each worker import its module, and so torch.
        name = wrapper_class.__module__, wrapper_class.__qualname__

        def is_wrapped(env: Any) -> bool:
            while isinstance(env, gymnasium.Wrapper):
                if any((kind.__module__, kind.__qualname__) == name for kind in type(env).__mro__):
                    return True
                env = env.env
            return False

        return self._call("query", "env_is_wrapped", (is_wrapped, ()), indices)

    def _checkpoint(self) -> Checkpoint:
        checkpoint = super()._checkpoint()
        checkpoint.adapter = dumps_by_value((self._seeds, self._options, self.reset_infos))
        return checkpoint

    def _go_on(self, batch: Batch, checkpoint: Checkpoint) -> Any:
        self._reset_seeds()  # this process's own, which its next reset must not get
        self._reset_options()
        if checkpoint.adapter and len(checkpoint.envs) == self.pool.num_envs:
            self._seeds, self._options, self.reset_infos = pickle.loads(checkpoint.adapter)
        return self._take(batch)

    def _envs_have(self, name: str) -> bool:
        def has(env: Any) -> bool:  # local, so that it travels without this module
            return getattr(env, "has_wrapper_attr", lambda name: hasattr(env, name))(name)

        return all(self._call("query", "has_attr", (has, ()), None))

    def _shared_masks(self) -> np.ndarray | None:
        if self._latest is None and self._core.layout.mask_width and not self._envs_have(_MASKS):
            # A mask in an info or an observation shows only in an episode.
            if self._core.begin().was_reset:
                return self._core.scheduler.current_frame().copy().dense_masks()
            self._latest, self._called_since, self._is_begun = self._reset_all(), False, True
        if self._latest is None or (masks := frame_of(self._latest).dense_masks()) is None:
            return None
        if self._has_agents:  # a policy must be able to sample the action that is ignored
            return masks | ~self._latest.needs_action[:, None]
        return masks

    def _positions(self, indices: _Indices) -> list[int]:
        everyone = range(self.num_envs)
        if indices is None:
            return list(everyone)
        chosen = list(indices) if isinstance(indices, Iterable) else [indices]
        try:
            return [everyone[index] for index in chosen]
        except IndexError:
            raise IndexError(wrong("indices", f"below {self.num_envs}", chosen)) from None

    def _call(self, kind: str, name: str, payload: object, indices: _Indices) -> list[Any]:
        ids = [self.pool.env_ids[row // self._rows_per_env] for row in self._positions(indices)]
        if self._has_agents:  # one call answers for all the agents of an env
            once = list(dict.fromkeys(ids))
            results = dict(zip(once, self._core.call_each(kind, name, payload, once), strict=True))
            return [results[env] for env in ids]
        rounds = [ids] if len(set(ids)) == len(ids) else [[each] for each in ids]
        return [x for some in rounds for x in self._core.call_each(kind, name, payload, some)]

    def _reset_all(self) -> Batch:
        firsts = slice(None, None, self._rows_per_env)  # an env gets its first agent's
        options = [dumps_by_value(each) if each else None for each in self._options[firsts]]
        envs = list(range(self.pool.num_envs))
        batch = common.raising_env_errors(self._core.reset, envs, self._seeds[firsts], options)
        self._reset_seeds()
        self._reset_options()
        self.reset_infos = self._infos_of_reset(batch, range(self.num_envs))
        return batch

    def _reset_some(
        self, rows: list[int], seed: int | None = None, options: Any = None
    ) -> list[Any]:
        """What each env's own ``reset`` returns. It goes through the pool, which must know."""
        once = agent_rows.whole_envs(rows, self._rows_per_env, "indices")
        pickled = pickled_options(options, len(once))
        batch = common.raising_env_errors(self._core.reset, once, [seed] * len(once), pickled)
        self._latest, self._is_begun = batch, False
        observations = common.single_observations(batch, rows, final=False)
        return list(zip(observations, self._infos_of_reset(batch, rows), strict=True))

    def _batched(self, actions: Any) -> Any:
        """Stable-Baselines3 gives each env's whole action in turn, and the pool takes parts."""
        if not self._nested_actions or isinstance(actions, Mapping):
            return actions
        return from_rows(self._core.layout.spec, actions)

    def _take(self, batch: Batch) -> Any:
        self._latest, self._called_since, self._is_begun = batch, False, False
        obs = common.observations(batch, copy=True)
        return OrderedDict(obs) if type(obs) is dict else obs

    def _infos_of_reset(self, batch: Batch, rows: Iterable[int]) -> list[dict[str, Any]]:
        given = agent_rows.row_infos(frame_of(batch), "reset_infos")
        for row in agent_rows.absent(frame_of(batch)) if self._has_agents else ():
            given.setdefault(row, {})[agent_rows.ABSENT_KEY] = True
        faults = common.fault_infos(self.pool, batch)
        return [{**given.get(row, {}), **faults.get(row, {})} for row in rows]

    def _step_result(self, batch: Batch) -> _Step:
        frame = frame_of(batch)
        terminated, truncated, quiet = frame.terminated, frame.truncated, frame.is_quiet()
        if self._has_agents:
            terminated, truncated = agent_rows.endings(frame)
        dones = terminated | truncated
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": False} for _ in range(len(dones))]
        for row, info in () if quiet else agent_rows.row_infos(frame, "step_infos").items():
            info["TimeLimit.truncated"] = False
            infos[row] = info
        if ended := dones.nonzero()[0].tolist():
            of_resets = {} if quiet else agent_rows.row_infos(frame, "reset_infos")
            finals = common.single_observations(batch, ended, final=True)
            for row, obs in zip(ended, finals, strict=True):
                infos[row]["TimeLimit.truncated"] = not terminated[row]
                infos[row]["terminal_observation"] = obs
                self.reset_infos[row] = of_resets.get(row, {})
        for row, fault in () if quiet else common.fault_infos(self.pool, batch).items():
            infos[row].update(fault)
        for row in agent_rows.absent(frame) if self._has_agents else ():
            infos[row][agent_rows.ABSENT_KEY] = True
        obs = self._take(batch)
        if ended:
            self._fault_share.count(batch, dones)
        return obs, frame.copy_of("rewards"), dones, infos


def _all_fit(masks: np.ndarray) -> bool:
    """A mask that does not line up with the action space shows as one that allows nothing."""
    return bool(masks.any(axis=1).all())
