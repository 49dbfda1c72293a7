"""What ``set_attr`` and ``call`` did to a group's envs, for the node that replaces a lost one."""

from __future__ import annotations

import pickle
from collections import defaultdict
from itertools import count, zip_longest
from typing import Any

from envloom.client.cluster.worker_group import Entries
from envloom.shared.memory.control import Call

MAX_REPEATS = 256  # of one method's calls
MAX_BYTES = 16 << 20  # of one method's arguments

_NONE = pickle.dumps(None, 5)


class Settings:
    """By the journal's rule: each attribute's last value, and the calls that returned nothing."""

    def __init__(self) -> None:
        self._kept: defaultdict[tuple[int, str, str], list[tuple[int, Call]]] = defaultdict(list)
        self._serial = count()

    def record(self, calls: Entries, replies: list[Any]) -> None:
        for (env, entry), (worked, value, _) in zip(calls.items(), replies, strict=True):
            call = Call(*entry)
            for_effect = value == _NONE and call.name not in ("render", "seed")
            if worked and (for_effect if call.kind == "call" else call.kind.startswith("set")):
                kept = self._kept[env, call.kind, call.name]
                kept.append((next(self._serial), call))
                del kept[: -(MAX_REPEATS if call.kind == "call" else 1)]
                while sum(len(earlier.payload) for _, earlier in kept[:-1]) > MAX_BYTES:
                    del kept[0]

    def rounds(self) -> list[Entries]:
        """Commands of at most one call per env, which make them all again in their order."""
        by_env: defaultdict[int, Entries] = defaultdict(list)
        ordered = sorted((env, *x) for (env, _, _), kept in self._kept.items() for x in kept)
        for env, _, call in ordered:
            by_env[env].append((env, call))
        return [dict(filter(None, calls)) for calls in zip_longest(*by_env.values())]
