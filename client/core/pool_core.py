"""The inside of a pool, which adapters and tools reach through ``core_of(pool)``."""

from __future__ import annotations

import os
import pickle
import types
import warnings
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from envloom.client.batch import Batch
from envloom.client.core import addressing
from envloom.client.core.chunks import chunk_columns
from envloom.client.core.fault_policy import remote_error
from envloom.client.core.scheduler import StepScheduler
from envloom.client.core.transport import Transport, write_actions
from envloom.client.per_env import pickled_payloads
from envloom.shared.checks import Integer, integer
from envloom.shared.errors import EnvloomError, UsageError
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.memory.control import STEP_SOME, Call, Reply, Start
from envloom.shared.memory.fields import Phase
from envloom.shared.memory.mailbox import MAX_MESSAGE, dumps_by_value
from envloom.shared.spaces.actions import is_by_entity, read_actions
from envloom.shared.spaces.leaves import Leaf
from envloom.shared.text import printable

_NO_ARRAY, _ALL = np.empty(0, "V1"), slice(None)
# `step` reads this one flag of a closed pool, and is then refused on the slow path.
_CLOSED = cast(StepScheduler, types.SimpleNamespace(fast_path_ok=False))
_open_cores: weakref.WeakSet[PoolCore] = weakref.WeakSet()


class PoolCore:
    """``envs`` are positions within the pool, and ``env_ids`` are ids as the user gives them."""

    def __init__(self, transport: Transport, *, batch_size: Integer | None, copy: bool) -> None:
        self.transport, self.layout, self.env_ids = transport, transport.layout, transport.env_ids
        self._server_pid = transport.server_pid
        spec, size = self.layout.spec, len(self.env_ids)
        wanted = size if batch_size is None else integer(1, size)("batch_size", batch_size)
        groups = _groups(transport) if batch_size is None else []
        wanted = transport.shards[groups[0][-1]].stop if groups else wanted
        self.scheduler = StepScheduler(transport, wanted, groups, copy=copy)
        self._close = weakref.finalize(self, _close, self.scheduler)
        self.addresses = addressing.Addresses(
            self.env_ids,
            transport.shards,
            groups,
            synchronous=wanted == size,
            agents=bool(spec.agents),
        )
        self.refusal: str | None = None
        self.largest_rollout = 0
        self.fitting: set[tuple[int, object]] = set()  # the sorts of states that each env took
        # For a private pool: starts the same with so many workers.
        self.reopen: Callable[[int], PoolCore] | None = None
        nested = spec.agents or isinstance(spec.action_space, spaces.Dict | spaces.Tuple)
        only = None if nested else transport.actions[0]
        # Actions of this array's dtype and row shape need no more checks.
        self.plain_actions = only if isinstance(only, np.ndarray) else _NO_ARRAY
        _open_cores.add(self)

    def server_pid(self) -> int:
        if not self.refusal:  # a cluster's may be replaced
            self._server_pid = self.transport.server_pid
        return self._server_pid

    def become(self, other: PoolCore) -> None:
        """Go on with the other's server, in place of this one's."""
        reopen = self.reopen
        other.scheduler.faults = self.scheduler.faults
        self.close()
        other._close.detach()
        vars(self).update(vars(other), reopen=reopen)
        self._close = weakref.finalize(self, _close, self.scheduler)

    def has_begun(self) -> bool:
        """Whether the envs have episodes. A served pool's may be from before this learner."""
        if self.scheduler.was_reset:
            return True
        return Phase.UNSTARTED not in self.transport.frame(self.transport.everyone).per_env("phase")

    def check_open(self) -> None:
        if self.refusal:
            raise UsageError(self.refusal)

    def refuse_while_rolling(self) -> None:
        if not self.refusal and self.scheduler.rolling:
            self.begin()

    def free_transport(self) -> Transport:
        """The transport, for a call that leaves the scheduler alone, once no thread is in it."""
        self.check_open()
        if self.scheduler.rolling:
            self.scheduler.rolling.await_thread()
        return self.transport

    def begin(self, *, wait: bool = True) -> StepScheduler:
        """The scheduler, put in order after any interrupt."""
        self.check_open()
        self.scheduler.take_stock(wait=wait)
        return self.scheduler

    def close(self) -> None:
        self.server_pid()
        self.refusal = self.refusal or "the pool is closed"
        if self.scheduler is _CLOSED:
            return
        self.scheduler, self.plain_actions = _CLOSED, _NO_ARRAY
        del self.transport  # so that its memory goes
        self._close()

    def refuse_ended(self, workers: Sequence[int], envs: slice | np.ndarray = _ALL) -> None:
        field = self.transport.frame(workers).per_env
        ended = field("env_id")[envs][np.isin(field("phase")[envs], (Phase.ENDED, Phase.BROKEN))]
        if len(ended):
            raise UsageError(
                f"autoreset is disabled and envs {ended.tolist()!r:.200} have ended: call "
                "reset(env_ids=...) before the next step"
            )

    def write_actions(self, actions: Any, envs: slice | np.ndarray, env_ids: Sequence[int]) -> None:
        """All are checked before any is written."""
        transport, spec, needed = self.transport, self.layout.spec, None
        if spec.agents and is_by_entity(spec.action_space, actions):
            needed = transport.frame(transport.everyone).per_env("needs_action")[envs].ravel()
        columns = read_actions(spec, actions, env_ids, needed)
        for k, leaf in enumerate(spec.action_leaves):
            if leaf.opaque:
                columns[k] = _pickles(leaf, columns[k])
            elif spec.agents:
                columns[k] = columns[k].reshape(len(env_ids), len(spec.agents), *leaf.shape)
        write_actions(transport, envs, columns)

    def step_chunk(self, actions: Any) -> Batch:
        scheduler, everyone = self.begin(), self.transport.everyone
        columns = chunk_columns(self.layout, len(self.env_ids), actions)
        scheduler.check_idle(everyone)
        if self.layout.options.autoreset == "disabled":
            self.refuse_ended(everyone)
        return scheduler.step_chunk(columns)

    def step_some(self, actions: Any, env_ids: addressing.EnvIds) -> Batch:
        scheduler, everyone = self.begin(), self.transport.everyone
        envs = self.addresses.stepping(env_ids)
        requests = self.addresses.moving(envs, whole_shards=self.layout.is_batched)
        scheduler.check_idle(everyone)
        index = np.array(envs, np.intp)
        if self.layout.options.autoreset == "disabled":
            self.refuse_ended(everyone, index)
        if envs:
            self.write_actions(actions, index, [self.env_ids[env] for env in envs])
        return scheduler.write_rows(STEP_SOME, requests)

    def send_some(self, actions: Any, env_ids: list[int]) -> None:
        """Start a ready-first step of envs that need not make up whole shards."""
        scheduler, envs = self.scheduler, [env - self.env_ids.start for env in env_ids]
        by_worker: dict[int, list[int]] = {}
        for env in envs:
            by_worker.setdefault(self.addresses.worker_of[env], []).append(env)
        if self.layout.is_batched:
            self.addresses.moving(envs, whole_shards=True)
        scheduler.check_idle(list(by_worker), envs)
        for worker, some in (
            by_worker.items() if self.layout.options.autoreset == "disabled" else ()
        ):
            scheduler.env_steps.finish([worker])  # only then do its rows say who has ended
            self.refuse_ended([worker], np.array(some) - self.transport.shards[worker].start)
        self.write_actions(actions, np.array(envs), env_ids)
        scheduler.start_envs(by_worker)

    def take_waiting_steps(self, envs: list[int]) -> None:
        """Have these envs take the steps that they were sent while their worker was busy."""
        self.check_open()
        if not (steps := self.scheduler.env_steps).is_in_use:
            steps.finish({self.addresses.worker_of[env] for env in steps.envs().intersection(envs)})

    @property
    def _lease_start(self) -> int:
        """A lease's seeds count from its own first env. Given none, two leases must differ."""
        return self.env_ids.start - self.layout.first_env_id

    def set_next_seed_aside(self) -> None:
        """Before an evaluation, or the same episodes would follow each one, from its seeds."""
        self.begin()
        self.transport.wait_idle(self.transport.everyone)
        if self.transport.next_seed is not None:
            return
        seed = self.layout.options.seed + self._lease_start
        if self.has_begun():
            field = self.transport.frame(self.transport.everyone).per_env
            place = b"".join(field(name).tobytes() for name in ("episode_seed", "episode_index"))
            seed = hash_bytes(place) >> 33  # as a drawn seed, it has 31 bits
        self.transport.next_seed = seed

    def reset(
        self, envs: list[int], seed: addressing.Seed, options: Sequence[bytes | None]
    ) -> Batch:
        """``options`` has each env's own, pickled."""
        first_seed, is_whole = None, len(envs) == len(self.env_ids)
        if self.layout.is_batched:
            workers = [self.addresses.worker_of[env] for env in envs]
            if len(set(zip(workers, options, strict=True))) > len(set(workers)):
                raise ValueError("options: a batched env takes one value for all its shard's envs")
        if not self.begin().was_reset:
            if not is_whole and not self.has_begun():
                raise UsageError("the first reset must be of all envs")
            unstarted = self.transport.frame([0]).per_env("phase")[0] == Phase.UNSTARTED
            first_seed = self.layout.options.seed + self._lease_start if unstarted else None
        seed = self.transport.next_seed if seed is None and is_whole else seed
        ids = [self.env_ids[env] - self._lease_start for env in envs]
        starts = addressing.starts(seed, ids, self.layout.options.seeding, first_seed)
        given = zip(envs, starts, options, strict=True)
        try:
            return self.start_episodes({env: x._replace(options=own) for env, x, own in given})
        finally:  # not before, since a served pool may be saved as the reset waits
            if is_whole and seed is not None:
                self.transport.draws, self.transport.next_seed = 0, None

    def start_episodes(self, starts: dict[int, Start]) -> Batch:
        everyone = self.scheduler.synchronous or not starts
        requests = self.addresses.by_worker(starts, everyone=everyone)
        return self.scheduler.reset(requests, whole=len(starts) == len(self.env_ids))

    def call_each(
        self, kind: str, name: str, payload: object, env_ids: addressing.EnvIds | None
    ) -> list[Any]:
        if not isinstance(name, str):
            raise TypeError(f"name: expected a string but received {name!r:.80}")
        if kind == "call" and name in ("step", "reset", "close"):
            raise ValueError(f"call({name!r}) would bypass the pool: use pool.{name}()")
        envs = addressing.positions(env_ids, self.env_ids)
        payloads = zip(envs, pickled_payloads(kind, payload, len(envs)), strict=True)
        return self.call({env: Call(kind, name, own) for env, own in payloads})

    def call(self, calls: dict[int, Call]) -> list[Any]:
        """Each env's own call, by its position. The results are in the same order."""
        replies = self.begin().call(self.addresses.by_worker(calls, everyone=False))
        by_env = dict(zip(sorted(calls), replies, strict=True))
        results = [self._result(env, call, by_env[env]) for env, call in calls.items()]
        if not any(call.kind.startswith("set") for call in calls.values()):
            return results
        for warning in dict.fromkeys(filter(None, results)):
            warnings.warn(printable(warning), stacklevel=4)
        return [None] * len(results)

    def _result(self, env: int, call: Call, reply: Reply) -> Any:
        if reply.worked and reply.data is not None:
            return pickle.loads(reply.data)
        failure = f"{call.name!r} failed in env {self.env_ids[env]}:\n{printable(reply.traceback)}"
        raise remote_error(reply.data, failure) or EnvloomError(failure)


def _groups(transport: Transport) -> list[range]:
    """The workers of each group that the pool has a part of; none if that is just one."""
    options, first = transport.layout.options, transport.env_ids.start
    first -= transport.layout.first_env_id
    numbers = [(first + x.start) * options.groups // options.num_envs for x in transport.shards]
    groups = [range(bisect_left(numbers, k), bisect_right(numbers, k)) for k in sorted({*numbers})]
    return groups if len(groups) > 1 else []


def _close(scheduler: StepScheduler) -> None:
    transport = scheduler.transport
    if scheduler.rolling:
        scheduler.rolling.halt()
        scheduler.rolling = None
    if not transport.outlasts_learner:  # nothing writes its rollouts again, and they may be huge
        transport.close()
        scheduler.keeper.free_slots()
        return
    try:
        scheduler.keeper.free_slots()
        scheduler.keeper.free_buffers()
    except BaseException:
        scheduler.keeper.give_up()
        raise
    finally:
        transport.close()


def _pickles(leaf: Leaf, actions: Sequence[Any]) -> list[bytes]:
    pickles = [dumps_by_value(action) for action in actions]
    if (largest := max(map(len, pickles))) > MAX_MESSAGE:
        what = leaf.label("actions")
        raise ValueError(f"{what}: expected at most {MAX_MESSAGE:,} bytes but received {largest:,}")
    return pickles


def _disown_cores() -> None:
    for core in _open_cores:
        core.refusal = "this pool belongs to the process that this one was forked from"
        core.scheduler.fast_path_ok, core.scheduler.rolling = False, None


os.register_at_fork(after_in_child=_disown_cores)
