"""A shared-memory environment server for reinforcement learning.

    with envloom.make("CartPole-v1", num_envs=64, seed=0) as pool:
        batch = pool.reset()
        batch = pool.step(policy(batch.obs))

The names in ``__all__`` are the public interface. Each is imported when first used, so that the
server's processes load nothing of the client, and nobody loads an extra that they do not use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from envloom.client.batch import Batch
    from envloom.client.cluster import make_cluster
    from envloom.client.gymnasium_adapter import VectorEnv, make_vec
    from envloom.client.opening import connect, make
    from envloom.client.pool import Pool
    from envloom.client.ring_batch import RingBatch
    from envloom.client.sampling import sample_legal
    from envloom.client.sb3_adapter import VecEnv as VecEnv
    from envloom.client.transition_store import Transitions, TransitionStore
    from envloom.shared.action_map import ActionMap
    from envloom.shared.errors import (
        EnvloomError,
        EnvPanic,
        FaultBudgetError,
        ServerGone,
        SpecMismatch,
        StaleBatch,
    )
    from envloom.shared.events import Event, EventLog
    from envloom.shared.fingerprints import hash_bytes, panic_fingerprint
    from envloom.shared.panic import Panic
    from envloom.shared.status import Status

__version__ = "0.1.0"

# VecEnv is public too. It is left out so that `import *` works without Stable-Baselines3.
__all__ = [
    "ActionMap",
    "Batch",
    "EnvPanic",
    "EnvloomError",
    "Event",
    "EventLog",
    "FaultBudgetError",
    "Panic",
    "Pool",
    "RingBatch",
    "ServerGone",
    "SpecMismatch",
    "StaleBatch",
    "Status",
    "TransitionStore",
    "Transitions",
    "VectorEnv",
    "connect",
    "hash_bytes",
    "make",
    "make_cluster",
    "make_vec",
    "panic_fingerprint",
    "sample_legal",
]

_HOMES = {
    "client.batch": ("Batch",),
    "client.cluster": ("make_cluster",),
    "client.gymnasium_adapter": ("VectorEnv", "make_vec"),
    "client.opening": ("connect", "make"),
    "client.pool": ("Pool",),
    "client.ring_batch": ("RingBatch",),
    "client.sampling": ("sample_legal",),
    "client.sb3_adapter": ("VecEnv",),
    "client.transition_store": ("Transitions", "TransitionStore"),
    "shared.action_map": ("ActionMap",),
    "shared.errors": (
        *("EnvloomError", "EnvPanic", "FaultBudgetError"),
        *("ServerGone", "SpecMismatch", "StaleBatch"),
    ),
    "shared.events": ("Event", "EventLog"),
    "shared.fingerprints": ("hash_bytes", "panic_fingerprint"),
    "shared.panic": ("Panic",),
    "shared.status": ("Status",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            found = globals()[name] = getattr(importlib.import_module(f"envloom.{home}"), name)
            return found
    raise AttributeError(f"module 'envloom' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
