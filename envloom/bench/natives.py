"""Finds the native versions of a user's env, and whether they play as it does."""

import importlib.util
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec, get_env_id
from gymnasium.utils.env_checker import data_equivalence

from envloom.bench.contestants.ours import make_pool
from envloom.bench.workloads import Workload
from envloom.client.learning.sampling import sample_legal
from envloom.client.pool import Pool, core_of
from envloom.server.instances.builder import WEISS, Builder
from envloom.shared.errors import EnvloomError
from envloom.shared.options import ENVPOOL, Options
from envloom.shared.recipe import Recipe
from envloom.shared.spaces.leaves import leaves_of

_ENVS, _STEPS = 2, 100
_POOL: dict[str, Any] = {"num_workers": 1, "start_method": "fork"}  # the imports are made


@dataclass(frozen=True)
class NativeVersion:
    """This is a simulator that steps many of an env in one call."""

    env: str | None  # None for the vector entry point of the env's own id
    comparison: str = ""  # with the user's env, as the end of a sentence
    can_run: bool = True

    @property
    def title(self) -> str:
        return self.env or "batched=True"

    def of(self, workload: Workload) -> Workload:
        """Returns the workload on this version, which takes no wrappers of single envs."""
        return replace(workload, env=self.env or workload.env, wrappers=(), batched=not self.env)


def native_versions(workload: Workload) -> list[NativeVersion]:
    """Looks for them. That imports the env's modules and EnvPool."""
    if workload.env == WEISS or workload.env.startswith(ENVPOOL):
        return []
    spec = Builder(Recipe.of(workload.env, Options())).maker(0)
    if not isinstance(spec, EnvSpec):
        return []
    found: list[str | None] = [None] if spec.vector_entry_point else []
    if spec.namespace in (None, "ALE") and importlib.util.find_spec("envpool"):
        import envpool

        if (name := get_env_id(None, spec.name, spec.version)) in envpool.list_all_envs():
            found.append(ENVPOOL + name)
    workload = replace(workload, num_envs=_ENVS)
    return [_compared(workload, NativeVersion(env)) for env in found]


def _compared(workload: Workload, version: NativeVersion) -> NativeVersion:
    try:
        native = make_pool(version.of(workload), **_POOL)
    except (EnvloomError, ValueError) as error:
        why = str(error).strip().splitlines()[-1]
        return replace(version, comparison=f"cannot be built: {why}", can_run=False)
    autoreset = core_of(native).layout.options.autoreset
    with native, make_pool(workload, **_POOL, autoreset=autoreset) as own:
        return replace(version, comparison=_comparison(own, native))


def _comparison(own: Pool, native: Pool) -> str:
    """Plays both from one seed with the same actions."""
    if _shapes(own) != _shapes(native):
        return "has other spaces than your env, so it plays other trajectories"
    rng, batches = np.random.default_rng(0), (own.reset(), native.reset())
    for _ in range(_STEPS):
        ours, theirs = ((x.obs, x.rewards, x.terminated, x.truncated) for x in batches)
        if not data_equivalence(ours, theirs, exact=True):
            return "plays other trajectories than your env from the same seed"
        actions = sample_legal(batches[0], rng=rng)
        batches = own.step(actions), native.step(actions)
    return f"played the same trajectories as your env for {_STEPS} steps"


def _shapes(pool: Pool) -> list[object]:
    spaces = pool.single_observation_space, pool.single_action_space
    return [
        (x.path, x.shape, getattr(x.space, "n", 0)) for space in spaces for x in leaves_of(space)
    ]
