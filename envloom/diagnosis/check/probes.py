"""Questions that a check asks of an env. They run in its worker."""

import pickle
import re
import warnings
from typing import Any

import gymnasium
from gymnasium.utils import passive_env_checker

from envloom.server.capture.loader import has_own_snapshot
from envloom.server.instances.env_handle import EnvHandle
from envloom.shared import generators
from envloom.shared.fingerprints import hash_bytes

_DECORATION = re.compile(r"\x1b\[[0-9;]*m|(?:DEPRECATE|WARN): ")


def takes_snapshots(env: Any) -> bool:
    return has_own_snapshot(getattr(env, "unwrapped", env))


def global_generators(env: Any) -> dict[str, int]:
    """A hash of each generator that the whole process shares."""
    return {x.name: hash_bytes(pickle.dumps(x.position())) for x in generators.global_generators()}


def ignored_its_seed(env: Any, seed: int) -> bool:
    """Whether the env has an ``np_random`` that a seeded reset leaves unseeded."""
    if not _is_plain(env):
        return False
    env.reset(seed=seed)
    core = env.unwrapped
    # Gymnasium's public properties would make a generator where there is none.
    return core._np_random is not None and core._np_random_seed != seed  # noqa: SLF001


def gymnasium_warnings(env: Any, seed: int, actions: list[Any]) -> list[str]:
    """What Gymnasium's passive checker, which a pool bypasses, says of a reset and a step."""
    if not _is_plain(env):
        return []
    complaints = []
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        try:
            passive_env_checker.check_action_space(env.action_space)
            passive_env_checker.check_observation_space(env.observation_space)
            passive_env_checker.env_reset_passive_checker(env, seed=seed)
            for action in actions:
                passive_env_checker.env_step_passive_checker(env, action)
        except (AssertionError, TypeError, gymnasium.error.Error) as error:
            complaints.append(str(error))
    own = [str(x.message) for x in heard if x.filename.endswith("passive_env_checker.py")]
    return list(dict.fromkeys(_DECORATION.sub("", text) for text in own + complaints if text))


def _is_plain(env: Any) -> bool:
    """Neither a batched simulator, nor a PettingZoo env in envloom's adapter."""
    return isinstance(env, gymnasium.Env) and not EnvHandle.holds_game(env.unwrapped)
