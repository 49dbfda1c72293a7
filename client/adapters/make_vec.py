"""The drop-in for ``gymnasium.make_vec``."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, overload

import gymnasium
from gymnasium.envs.registration import EnvSpec, VectorizeMode
from typing_extensions import Unpack

from envloom.client.adapters.gymnasium_env import VectorEnv
from envloom.client.pool import Pool, core_of
from envloom.shared.checks import Integer, wrong
from envloom.shared.options import MakeOptions, Options

_OPTIONS = {x.name for x in dataclasses.fields(Options)} | {"autoreset_mode", "observation_mode"}


@overload  # for editors to complete; the other keywords of the second form go to the env
def make_vec(
    id: Any, num_envs: Integer | None = None, **kwargs: Unpack[MakeOptions]
) -> VectorEnv: ...
@overload
def make_vec(id: Any, *args: Any, **kwargs: Any) -> VectorEnv: ...
def make_vec(
    id: Any,
    num_envs: Integer | None = None,
    vectorization_mode: VectorizeMode | str | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    **kwargs: Any,
) -> VectorEnv:
    """Takes the place of ``gymnasium.make_vec``, with the same arguments.

    Args:
        id: A Gymnasium id or ``EnvSpec``, or anything else that :func:`make` takes. A vector
            env's ``spec`` holds the next four arguments, and its values win, as in Gymnasium.
        num_envs: How many envs; by default one, or one for each callable of a list.
        vectorization_mode: ``"vector_entry_point"`` means ``batched=True``. The others all run
            single envs in the pool's workers.
        vector_kwargs: Arguments of :class:`VectorEnv`.
        wrappers: Applied to each env, in order.
        **kwargs: Options of :func:`make`, ``autoreset_mode`` and ``observation_mode``. Any other
            goes to the env's constructor; use ``env_kwargs`` for a name that is also an option.

    Returns:
        A :class:`VectorEnv`. The errors are those of :func:`make`.
    """
    env, spec = id, id if isinstance(id, EnvSpec) else None
    for_env = dict(spec.kwargs) if spec else {}
    num_envs = for_env.pop("num_envs", num_envs)
    mode = VectorizeMode(for_env.pop("vectorization_mode", vectorization_mode) or "async")
    options = dict(for_env.pop("vector_kwargs", vector_kwargs) or {})
    wrappers = for_env.pop("wrappers", wrappers) or ()
    options |= {key: value for key, value in kwargs.items() if key in _OPTIONS}
    if isinstance(given := options.pop("env_kwargs", None) or {}, (list, tuple)):
        options["env_kwargs"] = given
    elif isinstance(given, Mapping):
        for_env |= given
    else:
        raise TypeError(wrong("env_kwargs", "a dict, or a list with one per env,", given))
    extra = {key: value for key, value in kwargs.items() if key not in _OPTIONS}
    each = [{**for_env, **own, **extra} for own in options.get("env_kwargs", ())]
    for_env |= extra
    if options.pop("batched", False):
        mode = VectorizeMode.VECTOR_ENTRY_POINT
    batched = mode is VectorizeMode.VECTOR_ENTRY_POINT
    if num_envs is None and not isinstance(id, (list, tuple)):
        num_envs = 1
    if spec:
        bare = dataclasses.replace(spec, kwargs={})
        env = functools.partial(gymnasium.make, bare)
        if batched:
            env = functools.partial(gymnasium.make_vec, bare, vectorization_mode=mode)
    for_pool: dict[str, Any] = {**options, "env_kwargs": each or for_env, "batched": batched}
    envs = VectorEnv(env, num_envs=num_envs, wrappers=wrappers, **for_pool)
    if isinstance(id, str):
        spec = gymnasium.registry.get(id) or _registered_in_worker(envs.pool, id)
        for_env = {**spec.kwargs, **for_env} if spec else for_env
    if spec:
        if each:
            options["env_kwargs"] = [{**own, **extra} for own in options["env_kwargs"]]
        count = envs.pool.num_envs if envs.pool.num_envs > 1 else None
        vector = {"num_envs": count, "vector_kwargs": options, "wrappers": wrappers}
        for_env |= {key: value for key, value in vector.items() if value}
        envs.spec = dataclasses.replace(spec, kwargs=for_env | {"vectorization_mode": mode.value})
    return envs


def _registered_in_worker(pool: Pool, env_id: str) -> EnvSpec | None:
    """The entry of an id that has no version, or whose module only the server has imported."""
    name = env_id.rpartition(":")[2]

    def entry(env: Any) -> EnvSpec | None:  # local, so that it travels without this module
        found = getattr(getattr(getattr(env, "unwrapped", None), "spec", None), "id", "")
        return gymnasium.registry.get(found) if name in (found, found.rpartition("-v")[0]) else None

    try:
        return core_of(pool).call_each("query", "spec", (entry, ()), pool.env_ids[:1])[0]
    except Exception:  # an entry need not pickle, and the envs work without it
        return None
