"""Which envs a call is for, and with which seeds."""

from __future__ import annotations

from typing import Any

import numpy as np

from envloom.shared.control import Start
from envloom.shared.options import MAX_SEED, integer

_check_seed = integer(0, MAX_SEED)


def positions(env_ids: Any, own: range) -> list[int]:
    """The given ids as positions within the pool, in the order given; all for None."""
    if env_ids is None:
        return list(range(len(own)))
    ids = np.atleast_1d(list(env_ids) if isinstance(env_ids, (set, frozenset)) else env_ids)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        hint = " (for a mask, pass np.flatnonzero(mask))" if ids.dtype == bool else ""
        raise TypeError(f"env_ids: expected a list of integers but received {env_ids!r:.80}{hint}")
    chosen = ids.tolist()
    if chosen and not (own.start <= min(chosen) and max(chosen) < own.stop):
        stray = next(env for env in chosen if env not in own)
        raise ValueError(f"env_ids: expected {own.start} to {own.stop - 1} but received {stray}")
    if len(set(chosen)) != len(chosen):
        raise ValueError(f"env_ids: expected each env once but received {chosen!r:.80}")
    return [env - own.start for env in chosen] if own.start else chosen


def starts(seed: Any, env_ids: list[int], seeding: str, first_seed: int | None) -> list[Start]:
    """``first_seed`` is the pool's own, for envs that have never been reset."""
    if isinstance(seed, np.ndarray):
        seed = seed.tolist()
    if isinstance(seed, (list, tuple)):
        if len(seed) != len(env_ids):
            raise ValueError(f"seed: expected {len(env_ids)} seeds but received {len(seed)}")
        given = [None if each is None else _check_seed("seed", each) for each in seed]
        fallbacks = starts(None, env_ids, seeding, first_seed)
        return [
            x if each is None else Start(each, each)
            for each, x in zip(given, fallbacks, strict=True)
        ]
    base = first_seed if seed is None else _check_seed("seed", seed)
    if base is None:
        return [Start()] * len(env_ids)
    return [Start(base + env if seeding == "stream" else None, base) for env in env_ids]
