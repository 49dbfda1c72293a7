"""A shared-memory environment server for reinforcement learning.

>>> import envloom
>>> with envloom.make("CartPole-v1", num_envs=4, seed=0) as pool:
...     batch = pool.step(envloom.sample_legal(pool.reset()))
>>> batch.obs.shape, batch.rewards.tolist()
((4, 4), [1.0, 1.0, 1.0, 1.0])

The names in ``__all__`` are the public interface. Each is imported when first used, so that the
server's processes load nothing of the client, and nobody loads an extra that they do not use.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from envloom.client.adapters.gymnasium_env import VectorEnv as VectorEnv
    from envloom.client.adapters.make_vec import make_vec as make_vec
    from envloom.client.adapters.sb3 import VecEnv as VecEnv
    from envloom.client.asynchronous.env import AsyncEnv as AsyncEnv
    from envloom.client.asynchronous.pool import AsyncPool as AsyncPool
    from envloom.client.asynchronous.pool import make_async as make_async
    from envloom.client.batch import Batch as Batch
    from envloom.client.cluster import make_cluster as make_cluster
    from envloom.client.learning.evaluation import Evaluation as Evaluation
    from envloom.client.learning.match import Match as Match
    from envloom.client.learning.ring_batch import RingBatch as RingBatch
    from envloom.client.learning.sampling import sample_legal as sample_legal
    from envloom.client.learning.transition_store import Transitions as Transitions
    from envloom.client.learning.transition_store import TransitionStore as TransitionStore
    from envloom.client.make import connect as connect
    from envloom.client.make import make as make
    from envloom.client.per_env import PerEnv as PerEnv
    from envloom.client.pool import Pool as Pool
    from envloom.client.rollout import Rollout as Rollout
    from envloom.shared.errors import EnvloomError as EnvloomError
    from envloom.shared.errors import EnvPanic as EnvPanic
    from envloom.shared.errors import FaultBudgetError as FaultBudgetError
    from envloom.shared.errors import ServerGone as ServerGone
    from envloom.shared.errors import SpecMismatch as SpecMismatch
    from envloom.shared.errors import StaleBatch as StaleBatch
    from envloom.shared.errors import StateError as StateError
    from envloom.shared.errors import UsageError as UsageError
    from envloom.shared.events import Event as Event
    from envloom.shared.events import EventLog as EventLog
    from envloom.shared.faults.panic import Panic as Panic
    from envloom.shared.faults.status import Status as Status
    from envloom.shared.fingerprints import hash_bytes as hash_bytes
    from envloom.shared.fingerprints import panic_fingerprint as panic_fingerprint
    from envloom.shared.spaces.action_map import ActionMap as ActionMap

__version__ = "0.2.0"

_HOMES = {
    "client.asynchronous.env": ("AsyncEnv",),
    "client.asynchronous.pool": ("AsyncPool", "make_async"),
    "client.batch": ("Batch",),
    "client.cluster": ("make_cluster",),
    "client.adapters.gymnasium_env": ("VectorEnv",),
    "client.adapters.make_vec": ("make_vec",),
    "client.learning.evaluation": ("Evaluation",),
    "client.learning.match": ("Match",),
    "client.make": ("connect", "make"),
    "client.per_env": ("PerEnv",),
    "client.pool": ("Pool",),
    "client.learning.ring_batch": ("RingBatch",),
    "client.rollout": ("Rollout",),
    "client.learning.sampling": ("sample_legal",),
    "client.adapters.sb3": ("VecEnv",),
    "client.learning.transition_store": ("Transitions", "TransitionStore"),
    "shared.spaces.action_map": ("ActionMap",),
    "shared.errors": (
        *("EnvloomError", "EnvPanic", "FaultBudgetError"),
        *("ServerGone", "SpecMismatch", "StaleBatch", "StateError", "UsageError"),
    ),
    "shared.events": ("Event", "EventLog"),
    "shared.fingerprints": ("hash_bytes", "panic_fingerprint"),
    "shared.faults.panic": ("Panic",),
    "shared.faults.status": ("Status",),
}


def _load(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            found = globals()[name] = getattr(importlib.import_module(f"envloom.{home}"), name)
            return found
    raise AttributeError(f"module 'envloom' has no attribute {name!r}")


if not TYPE_CHECKING:  # a checker that saw it would take any misspelt name for real
    __getattr__ = _load
    # VecEnv is public too. It is left out so that `import *` works without Stable-Baselines3.
    __all__ = sorted(name for names in _HOMES.values() for name in names if name != "VecEnv")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


class _MovedModules:
    """Release 0.1.0 had public names in these modules, and its pickles say so, in reports too.

    Python asks this finder last, so it costs nothing until an import is about to fail.
    """

    _OLD = (
        "shared.action_map", "shared.panic", "shared.status", "client.cluster.opening",
        "client.gymnasium_adapter", "client.opening", "client.ring_batch", "client.sampling",
        "client.sb3_adapter", "client.transition_store",
    )  # fmt: skip

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_old = name in (f"envloom.{old}" for old in self._OLD)
        return ModuleSpec(name, self) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: object) -> None:
        vars(module)["__getattr__"] = _load


sys.meta_path.append(_MovedModules())
