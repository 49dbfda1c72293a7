"""A pool as a batched TorchRL env."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom.client.adapters.manual_resets import Decision, ManualResets
from envloom.client.per_env import PerEnv
from envloom.client.pool import Pool, core_of
from envloom.shared.checks import wrong
from envloom.shared.spaces.leaves import Leaf, assemble

try:
    import torch
    from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase
    from torchrl import data as specs
    from torchrl._utils import seed_generator
    from torchrl.envs import EnvBase
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"{error.name} is not installed. Run: pip install 'envloom[torchrl]'", name=error.name
    ) from error

_Key = tuple[str, ...]
_MASK = "action_mask"
# A fault is marked among these: TorchRL passes every observation key to a plain module.
_FLAGS = ("done", "terminated", "truncated", "faulted")
_TAKEN = {*_FLAGS, "action", "reward", "next", "collector"}
_OF_GAMES = {"actor", "seat_rewards"}


class TorchRLEnv(EnvBase):
    """What ``Pool.as_torchrl`` returns: an env with ``batch_size=[num_envs]``.

    A fault truncates its episode. ``("next", "faulted")`` is true in such a step, which is no real
    transition.

    Attributes:
        pool: The pool underneath, for ``panics()`` and ``stats()``.
    """

    def __init__(self, pool: Pool) -> None:
        envs, layout = ManualResets(pool, "TorchRL", infos=False), core_of(pool).layout
        spec, size = layout.spec, pool.num_envs
        if opaque := [leaf.space for leaf in spec.action_leaves if leaf.opaque]:
            raise ValueError(f"TorchRL needs actions of a fixed size, but received {opaque[0]}")
        root = () if isinstance(spec.observation_space, spaces.Dict) else ("observation",)
        obs_keys = [(*root, *map(str, leaf.path)) for leaf in spec.obs_leaves]
        ours = _TAKEN | _OF_GAMES if spec.seats else _TAKEN
        if taken := sorted(ours.intersection(key[0] for key in obs_keys)):
            raise ValueError(
                f"the observation's key {taken[0]!r} has another meaning in a TorchRL env: rename "
                "it with a wrapper"
            )
        super().__init__(batch_size=[size])
        self.pool, self._envs, self._spaces = pool, envs, spec
        self._obs_keys: list[_Key] = obs_keys
        self._action_keys = [("action", *map(str, leaf.path)) for leaf in spec.action_leaves]
        self._has_masks = envs.start().mask_format is not None  # one in an info shows only now
        self._first_obs = envs.current().obs  # of each env's episode
        self._endings: TensorDictBase | None = None  # the last step in which an env ended
        self.num_workers = size  # TorchRL's word for a batch's envs

        observed = self._composite(obs_keys, spec.obs_leaves)
        if self._has_masks:
            observed[_MASK] = specs.Binary(shape=(size, layout.mask_width), dtype=torch.bool)
        if spec.seats:
            observed["actor"] = specs.Bounded(-1, spec.seats - 1, (size, 1), dtype=torch.int64)
            observed["seat_rewards"] = specs.Unbounded((size, spec.seats))
        self.observation_spec = observed
        self.full_action_spec = self._composite(self._action_keys, spec.action_leaves)
        self.reward_spec = specs.Unbounded((size, *(spec.reward_shape or (1,))))
        flags = {key: specs.Categorical(2, (size, 1), dtype=torch.bool) for key in _FLAGS}
        self.full_done_spec = specs.Composite(flags, shape=[size])
        self.is_closed = False

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seed each env by a reset, with the seeds of ``SerialEnv``. Returns the next seed."""
        seeds = []
        for _ in self._envs.everyone:
            seeds.append(seed)
            seed = seed if seed is None or static_seed else seed_generator(seed)
        self._envs.reset(self._envs.everyone, seeds)
        return seed

    def close(self, *, raise_if_closed: bool = True) -> None:
        """Close the pool."""
        self.is_closed = True
        self.pool.close()

    def __del__(self) -> None:
        """The base's would close a pool that its owner may still use."""

    def __getattr__(self, name: str) -> Any:
        """As on a ``SerialEnv``: each env's attribute, or a function that calls each's method."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "pool" not in vars(self) or core_of(self.pool).refusal:
                raise

        def is_method(env: Any) -> bool | None:  # local, so that it travels without this module
            try:
                return callable(getattr(env, "get_wrapper_attr", env.__getattribute__)(name))
            except AttributeError:
                return None

        kinds = core_of(self.pool).call_each("query", name, (is_method, ()), None)
        if None in kinds:
            raise AttributeError(f"neither {type(self).__name__} nor each of its envs has {name!r}")
        return functools.partial(self._call_each, name) if kinds[0] else self.pool.get_attr(name)

    def _call_each(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        self._envs.forget_begun(self._envs.everyone)
        return core_of(self.pool).call_each("call", name, (args, kwargs), None)

    def _set_seed(self, seed: int | None) -> None:
        self.set_seed(seed)

    def _reset(
        self,
        tensordict: TensorDictBase | None = None,
        *,
        seed: int | None = None,
        options: Any = None,
        list_of_kwargs: list[dict[str, Any]] | None = None,
    ) -> TensorDictBase:
        envs = self._marked(tensordict, "_reset")
        size = self.pool.num_envs
        seeds: list[int | None] = [None if seed is None else seed + env for env in envs]
        if list_of_kwargs is not None:
            if len(list_of_kwargs) != size or set().union(*list_of_kwargs) - {"seed", "options"}:
                expected = f"a dict of seed and options for each of the {size} envs"
                raise ValueError(wrong("list_of_kwargs", expected, list_of_kwargs))
            own = [list_of_kwargs[env] for env in envs]
            seeds = seeds if seed is not None else [each.get("seed") for each in own]
            if options is None and any("options" in each for each in own):
                options = PerEnv(each.get("options") for each in own)
        decision = self._envs.reset(envs, seeds, options)
        for kept, new in zip(self._first_obs, decision.obs, strict=True):
            for row, env in enumerate(envs):
                kept[env] = new[row]
        if envs != self._envs.everyone:
            # Transforms read the other rows too. ActionMask needs their masks of now. VecNorm
            # counts their observations, which in a SerialEnv are those of their own last resets.
            first_obs = [leaf.copy() for leaf in self._first_obs]
            envs, decision = self._envs.everyone, self._envs.current()._replace(obs=first_obs)
        arrays = {key: np.zeros((size, 1), bool) for key in _FLAGS}
        if seats := self._spaces.seats:
            arrays["seat_rewards"] = np.zeros((size, seats), np.float32)
        return self._tensors(envs, decision, arrays)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """An env that has ended repeats its last step, with no reward, until an input shows that.

        FrameSkipTransform takes several steps from one input, and looks only at the last.
        """
        envs = self._marked(tensordict, "_step")
        ended, endings = self._envs.ended(envs), self._endings
        if ended and endings is not None and not _shows_end(tensordict, ended):
            envs = sorted(set(envs) - set(ended))
            repeats = torch.zeros(self.batch_size, dtype=torch.bool, device=self.device)
            repeats[ended] = True
            for key in {"reward", "seat_rewards"}.intersection(endings.keys()):
                endings[key].zero_()
            stepped = self._step_envs(tensordict, envs) if envs else endings
            stepped = stepped.where(~repeats, endings)
        else:
            stepped = self._step_envs(tensordict, envs)
        if (moved := tensordict.get("_step", None)) is not None and not moved.all():
            # The others show what they did before, with no reward.
            before = self._skip_tensordict(tensordict).exclude("reward", "seat_rewards")
            stepped.update(
                stepped.select(*before.keys()).where(moved.reshape(self.batch_size), before)
            )
        if self._envs.ended(self._envs.everyone):
            self._endings = stepped.clone()
        return stepped

    def _step_envs(self, tensordict: TensorDictBase, envs: list[int]) -> TensorDictBase:
        rows = slice(None) if len(envs) == self.pool.num_envs else envs
        parts = (
            _without_added_axis(leaf, tensordict.get(key)[rows])
            for key, leaf in zip(self._action_keys, self._spaces.action_leaves, strict=True)
        )
        decision, outcome = self._envs.step(envs, assemble(self._spaces.action_space, parts))
        rewards, terminated, truncated, valid = (
            x if x.ndim > 1 else x[:, None] for x in outcome[:4]
        )
        arrays = {"reward": rewards.astype(np.float32), "done": terminated | truncated}
        arrays.update(terminated=terminated, truncated=truncated, faulted=~valid)
        if outcome.seat_rewards is not None:
            arrays["seat_rewards"] = outcome.seat_rewards
        return self._tensors(envs, decision, arrays)

    def _marked(self, tensordict: TensorDictBase | None, key: str) -> list[int]:
        marks = None if tensordict is None else tensordict.get(key, None)
        if marks is None:
            return self._envs.everyone
        return marks.reshape(self.pool.num_envs, -1).any(1).nonzero().ravel().tolist()

    def _tensors(
        self, envs: list[int], decision: Decision, arrays: dict[str, np.ndarray]
    ) -> TensorDictBase:
        """With every row. Those of other envs hold zeros."""
        size = self.pool.num_envs
        values: dict[_Key, Any] = {(key,): array for key, array in arrays.items()}
        for key, leaf, x in zip(self._obs_keys, self._spaces.obs_leaves, decision.obs, strict=True):
            values[key] = x if leaf.opaque else x.reshape(len(envs), *_shape_of(leaf))
        if self._has_masks:
            values[(_MASK,)] = decision.masks
        if decision.actors is not None:
            values[("actor",)] = decision.actors.astype(np.int64)[:, None]
        out = TensorDict(batch_size=self.batch_size, device=self.device)
        for key, rows in values.items():
            if isinstance(rows, list):
                by_env = dict(zip(envs, rows, strict=True))
                out.set(key, NonTensorStack(*(NonTensorData(by_env.get(x)) for x in range(size))))
                continue
            whole = rows.astype(_dtype_of(rows.dtype), copy=False)
            if len(envs) < size:
                whole = np.zeros((size, *rows.shape[1:]), whole.dtype)
                whole[envs] = rows
            out.set(key, torch.from_numpy(whole))
        return out

    def _composite(self, keys: list[_Key], leaves: list[Leaf]) -> specs.Composite:
        composite = specs.Composite(shape=self.batch_size)
        for key, leaf in zip(keys, leaves, strict=True):
            one = _spec_of(leaf)
            composite[key] = one.expand(*self.batch_size, *one.shape).clone()
        return composite


def _shows_end(tensordict: TensorDictBase, envs: list[int]) -> bool:
    flags = (tensordict.get(key, None) for key in ("done", ("next", "done")))
    return any(each is not None and bool(each[envs].any()) for each in flags)


def _shape_of(leaf: Leaf) -> tuple[int, ...]:
    """TorchRL gives a scalar ``Box`` one axis."""
    return leaf.shape or ((1,) if leaf.continuous else ())


def _without_added_axis(leaf: Leaf, actions: torch.Tensor) -> torch.Tensor:
    return actions[:, 0] if not leaf.shape and actions.shape[1:] == (1,) else actions


def _dtype_of(dtype: np.dtype) -> np.dtype:
    """Torch can do next to nothing with its wider unsigned integers."""
    return np.dtype(np.int64) if dtype.kind == "u" and dtype.itemsize > 1 else dtype


def _spec_of(leaf: Leaf) -> specs.TensorSpec:
    if leaf.opaque:
        return specs.NonTensor(shape=())
    space: Any = leaf.space
    shape, held = _shape_of(leaf), _dtype_of(leaf.dtype)
    dtype = torch.from_numpy(np.empty(0, held)).dtype
    if isinstance(space, spaces.MultiBinary) or held.kind == "b":
        return specs.Binary(shape=shape, dtype=dtype)
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high
        if np.isinf(low).all() and np.isinf(high).all():
            return specs.Unbounded(shape, dtype=dtype)
        if leaf.dtype == np.uint64 and (high >> np.uint64(63)).any():
            raise ValueError(f"TorchRL holds integers as int64, which is too small for {space}")
    elif np.any(space.start):
        low = space.start
        high = low + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    elif isinstance(space, spaces.Discrete):
        return specs.Categorical(int(space.n), dtype=dtype)
    else:
        return specs.MultiCategorical(torch.tensor(space.nvec.astype(np.int64)), dtype=dtype)
    low, high = (torch.from_numpy(np.array(x, held).reshape(shape)) for x in (low, high))
    return specs.Bounded(low, high, shape, dtype=dtype)
