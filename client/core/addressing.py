"""Which envs a call is for, and with which seeds."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from envloom.shared.checks import Integer, integer
from envloom.shared.memory.control import Requests, Start
from envloom.shared.options import MAX_SEED

EnvIds = Integer | Sequence[Integer] | Set[Integer] | np.ndarray
Seed = Integer | Sequence[Integer | None] | np.ndarray | None

_REMEMBERED_IDS = 1 << 15
_check_seed = integer(0, MAX_SEED)


def positions(env_ids: EnvIds | None, own: range) -> list[int]:
    """The given ids as positions within the pool, in the order given; all for None."""
    if env_ids is None:
        return list(range(len(own)))
    ids = np.atleast_1d(np.asarray(list(env_ids) if isinstance(env_ids, Set) else env_ids))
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


class Address(NamedTuple):
    workers: list[int]
    envs: slice | np.ndarray  # positions within the pool
    ids: list[int]
    is_whole: bool  # whether they are all the envs of those workers


class Addresses:
    """From env ids to workers. A learner names the same few groups again and again."""

    def __init__(
        self,
        own: range,
        shards: list[range],
        groups: Sequence[range] = (),
        *,
        synchronous: bool,
        agents: bool,
    ) -> None:
        self._group_of = {worker: group for group in groups for worker in group}
        self._own, self._shards = own, shards
        self._synchronous, self._agents = synchronous, agents
        self.worker_of = [worker for worker, shard in enumerate(shards) for _ in shard]
        self._known: dict[object, Address] = {}
        self._room = max(_REMEMBERED_IDS // len(own), 4)

    def of(self, env_ids: EnvIds | None, default: Sequence[int]) -> Address:
        """Where ``env_ids`` are, or else the shards of the ``default`` workers."""
        if env_ids is None:
            key: object = tuple(default)
        elif type(env_ids) is np.ndarray and env_ids.ndim == 1:
            key = env_ids.dtype.char, env_ids.tobytes()
        else:
            return self._look_up(env_ids, default)
        address = self._known.get(key)
        if address is None:
            if len(self._known) >= self._room:
                self._known.clear()
            address = self._known[key] = self._look_up(env_ids, default)
        return address

    def stepping(self, env_ids: EnvIds) -> list[int]:
        if self._agents:  # a batch's env_id has each env once for every agent
            env_ids = list(dict.fromkeys(np.asarray(env_ids).ravel().tolist()))
        return positions(env_ids, self._own)

    def moving(self, envs: list[int], *, whole_shards: bool) -> Requests:
        """Every worker's request for a step of just these envs."""
        chosen: list[list[int]] = [[] for _ in self._shards]
        for env in sorted(envs):
            worker = self.worker_of[env]
            chosen[worker].append(env - self._shards[worker].start)
        for some, shard in zip(chosen, self._shards, strict=True) if whole_shards else ():
            if 0 < len(some) < len(shard):
                first, last = self._own[shard[0]], self._own[shard[-1]]
                raise ValueError(
                    f"env_ids: a batched env steps as a whole: expected all or none of envs "
                    f"{first} to {last} but received {len(some)} of them"
                )
        return {worker: {"moving": some} for worker, some in enumerate(chosen)}

    def _look_up(self, env_ids: EnvIds | None, default: Sequence[int]) -> Address:
        if env_ids is None:
            envs = [env for worker in default for env in self._shards[worker]]
        else:
            envs = self.stepping(env_ids)
        workers = self._workers_of(envs)
        needed = len(self._own) if self._synchronous else sum(len(self._shards[w]) for w in workers)
        if not envs:
            raise ValueError("env_ids: expected at least one env but received none")
        if len(envs) != needed and (self._synchronous or self._group_of):
            what = "whole groups" if self._group_of else "all envs (pass batch_size to step fewer)"
            raise ValueError(f"env_ids: expected {what} but received {len(envs)} of {needed} envs")
        run = range(envs[0], envs[0] + len(envs))
        index = slice(run.start, run.stop) if envs == list(run) else np.array(envs)
        return Address(workers, index, [self._own[env] for env in envs], len(envs) == needed)

    def _workers_of(self, envs: Iterable[int]) -> list[int]:
        """With the others of their groups, whose rows always come together."""
        workers = {self.worker_of[env] for env in envs}
        return sorted({each for w in workers for each in self._group_of.get(w, (w,))})

    def by_worker(self, items: Mapping[int, Any], *, everyone: bool) -> Requests:
        """Each worker's request: its envs' items, by index within its shard."""
        workers = range(len(self._shards)) if everyone else self._workers_of(items)
        requests: dict[int, dict[int, Any]] = {worker: {} for worker in workers}
        for env in sorted(items):
            worker = self.worker_of[env]
            requests[worker][env - self._shards[worker].start] = items[env]
        return requests


def starts(seed: Seed, env_ids: list[int], seeding: str, first_seed: int | None) -> list[Start]:
    """``first_seed`` is the pool's own, for envs that have never been reset."""
    if isinstance(seed, np.ndarray):
        seed = seed.tolist()
    if isinstance(seed, (list, tuple, range)):
        if len(seed) != len(env_ids):
            raise ValueError(f"seed: expected {len(env_ids)} seeds but received {len(seed)}")
        given = [None if each is None else _check_seed("seed", each) for each in seed]
        pairs = zip(given, starts(None, env_ids, seeding, first_seed), strict=True)
        return [fallback if each is None else Start(each, each) for each, fallback in pairs]
    base = first_seed if seed is None else _check_seed("seed", seed)
    if base is None:
        return [Start()] * len(env_ids)
    seeds = (base + env if seeding == "stream" else None for env in env_ids)
    return [Start(each, base, is_default=seed is None) for each in seeds]
