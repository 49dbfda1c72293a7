"""The pool: what a learner holds. It checks each call, and the barrier carries it out."""

from __future__ import annotations

import contextlib
import operator
import os
import pickle
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space

from envloom.client import selection
from envloom.client.actions import action_columns, from_action_map, is_action_map
from envloom.client.alerts import Alerts, remote_error
from envloom.client.barrier import Barrier
from envloom.client.batch import Batch
from envloom.client.frames import Frame
from envloom.shared.control import CALL, RESET, STEP, Call, Start
from envloom.shared.errors import EnvloomError, ServerGone, UsageError
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.layout import Phase
from envloom.shared.mailbox import dumps_by_value
from envloom.shared.options import integer
from envloom.shared.panic import Panic
from envloom.shared.text import printable

if TYPE_CHECKING:
    from gymnasium.vector import VectorEnv

_open_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


class Pool:
    """Envs that step in worker processes. Get one from :func:`make` or :func:`connect`.

    A pool is a context manager, and is for one thread at a time.
    """

    def __init__(self, barrier: Barrier, *, batch_size: int | None, copy: bool) -> None:
        self._close = weakref.finalize(self, barrier.close)
        self._barrier = barrier
        self._layout = layout = barrier.layout
        self._env_ids, self._server_pid = barrier.env_ids, barrier.server_pid
        size = len(self._env_ids)
        self._batch_size = (
            size if batch_size is None else integer(1, size)("batch_size", batch_size)
        )
        self._in_step = self._batch_size == size  # else ready-first
        self._copies = copy
        self._worker_of = [w for w, shard in enumerate(barrier.shards) for _ in shard]
        self._alerts = Alerts(layout.options.on_fault)
        self._alerts_seen = barrier.alerts[0]
        self._handed_out: list[dict[int, Batch]] = [{}, {}]  # by slot and worker
        self._owed: dict[int, bool] = {}  # workers whose step recv has to return: is it ready?
        self._returned: Sequence[int] = barrier.everyone  # the workers of the latest batch
        self._refusal: str | None = None
        self._was_reset = False
        self._interrupted = False

        # While true, `step` may go straight to the barrier.
        self._clear = False
        self._can_be_clear = self._in_step and layout.options.autoreset != "disabled"
        column = barrier.actions[0] if len(barrier.actions) == 1 else None
        plain = isinstance(column, np.ndarray) and not layout.spec.action_leaves[0].path
        self._plain_actions: Any = column if plain and not layout.spec.agents else _NO_ARRAY
        _open_pools.add(self)

    @property
    def num_envs(self) -> int:
        """How many envs this learner steps."""
        return len(self._env_ids)

    @property
    def env_ids(self) -> range:
        """Their ids: ``range(num_envs)``, unless the pool is a lease of part of a server."""
        return self._env_ids

    @property
    def agents(self) -> tuple[Any, ...]:
        """The names of simultaneous agents, which have a row each in every env; else empty."""
        return self._layout.spec.agents

    @property
    def single_observation_space(self) -> Space:
        """One row's observation space, as the env declares it."""
        return self._layout.spec.observation_space

    @property
    def single_action_space(self) -> Space:
        """One row's action space."""
        return self._layout.spec.action_space

    @property
    def spec_hash(self) -> int:
        """A hash of the spaces and the layout, the same in every process and run."""
        return self._layout.spec_hash

    @property
    def server_pid(self) -> int:
        """The coordinator's process id."""
        return self._server_pid

    @property
    def worker_pids(self) -> list[int]:
        """The workers' process ids. One changes when its worker is replaced."""
        self._check_open()
        return self._barrier.worker_pids()

    def reset(self, *, seed: Any = None, options: Any = None, env_ids: Any = None) -> Batch:
        """Begin new episodes, in every env or in ``env_ids``.

        Args:
            seed: Env ``i`` gets ``seed + i``; or a list with a seed or None for each env reset.
                With none, the first reset uses the pool's seed and later ones go on from there.
            options: Passed to each env's ``reset``.
            env_ids: The envs to reset. The others keep their rows, which are then not ``valid``.
        """
        envs = selection.positions(env_ids, self._env_ids)
        return self._reset(
            envs, seed, [None if options is None else dumps_by_value(options)] * len(envs)
        )

    def step(self, actions: Any) -> Batch:
        """Step the envs, and return the next batch: ``send``, then ``recv``.

        ``actions`` has a row for each row of the last batch, nested as the action space is, or
        is an :class:`ActionMap`. Wrong actions are refused before any env steps.
        """
        column = self._plain_actions
        if not self._clear:
            try:
                self.send(actions)
                return self.recv()
            except KeyboardInterrupt:
                self._clear, self._interrupted = False, True
                raise
        if (
            type(actions) is np.ndarray
            and actions.dtype is column.dtype
            and actions.shape == column.shape
        ):
            column[...] = actions
        else:
            self._write_actions(actions, slice(None), self._env_ids)
        barrier = self._barrier
        slot = 1 - barrier.slot(0)
        handed_out = self._handed_out[slot]
        if handed_out:
            handed_out[0]._expire()
        self._clear, self._interrupted = False, True
        try:
            barrier.step_everyone(slot)
        except BaseException:
            self._owed = dict.fromkeys(barrier.everyone if barrier.slot(0) == slot else (), False)
            raise
        self._clear, self._interrupted = True, False
        if self._copies or barrier.alerts[0] != self._alerts_seen:
            return self._deliver(barrier.everyone)
        batch = handed_out[0] = Batch(barrier.whole[slot])
        return batch

    def send(self, actions: Any, env_ids: Any = None) -> None:
        """Start a step and return at once; ``recv`` gives its result.

        ``env_ids`` says which env each action is for, and must cover whole shards, as a
        batch's ``env_id`` does. By default the actions are for the last batch's rows.
        """
        self._begin()
        if not self._was_reset:
            raise UsageError("call reset() before the first step")
        barrier, owed = self._barrier, self._owed
        workers, envs = self._addressees(env_ids)
        dropped = self._in_step and self._interrupted  # its caller never got to see that step
        if not dropped and any(worker in owed for worker in workers):
            raise UsageError("these envs are still stepping: call recv() before the next send")
        if self._layout.options.autoreset == "disabled":
            self._refuse_ended(workers)
        self._write_actions(actions, np.array(envs), [self._env_ids[env] for env in envs])
        self._expire(workers)
        with self._interruptible():
            barrier.start(STEP, workers)
            owed.update(dict.fromkeys(workers, False))

    def recv(self, timeout: float | None = None) -> Batch:
        """Wait for the step that ``send`` started, or for the first ``batch_size`` envs of it.

        Raises TimeoutError after ``timeout`` seconds, and may then be called again.
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout: expected 0 or more seconds but received {timeout!r}")
        self._begin(wait=False)
        barrier, owed = self._barrier, self._owed
        if not owed:
            raise UsageError("nothing is stepping: call send() before recv()")
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._interruptible():
            expired = False
            while (workers := self._first_ready()) is None and not expired:
                remaining = None if deadline is None else min(deadline - time.monotonic(), 86_400)
                for worker in barrier.finished(remaining):
                    if owed.get(worker) is False:
                        owed[worker] = True
                expired = remaining is not None and remaining <= 0
            if workers:  # in one store, which an interrupt cannot split
                self._owed = {w: ready for w, ready in owed.items() if w not in workers}
        if workers is None:
            raise TimeoutError(f"no batch was ready within {timeout} seconds")
        return self._deliver(sorted(workers))

    def call(self, name: str, /, *args: Any, env_ids: Any = None, **kwargs: Any) -> list[Any]:
        """Call a method of each env, found through its wrappers, and return the results.

        An attribute that is not callable is returned as it is. If an env raises, so does this.
        """
        return self._call_each("call", name, (args, kwargs), env_ids)

    def get_attr(self, name: str, env_ids: Any = None) -> list[Any]:
        """Each env's attribute, found through its wrappers."""
        return self._call_each("get", name, None, env_ids)

    def set_attr(self, name: str, value: Any, env_ids: Any = None) -> None:
        """Set an attribute on the wrapper or env that has it. It is set again after a rebuild."""
        self._call_each("set", name, value, env_ids)

    def render(self) -> list[Any]:
        """Each env's frame. Pass ``render_mode`` in ``env_kwargs``."""
        return self._call_each("query", "render", (operator.methodcaller("render"), ()), None)

    def obs_fingerprints(self) -> np.ndarray:
        """uint64 per row: ``hash_bytes`` of its current observation, before any narrowing."""
        frame = self._current_frame()
        leaves = [frame.rows(f"obs.{k}") for k in range(len(self._layout.spec.obs_leaves))]
        return _hash_rows(leaves, len(Batch(frame)))

    def state_fingerprints(self) -> np.ndarray:
        """uint64 per env: ``hash_bytes`` of its ``state_bytes()``, or else of its observation."""
        frame = self._current_frame()
        leaves = [frame.column(f"obs.{k}") for k in range(len(self._layout.spec.obs_leaves))]
        own = self._call_each("fingerprint", "state", None, None)
        pairs = zip(own, _hash_rows(leaves, frame.size).tolist(), strict=True)
        return np.array([of_obs if given is None else given for given, of_obs in pairs], np.uint64)

    def events_fingerprints(self) -> np.ndarray:
        """uint64 per env: a hash of its latest events, with none redacted."""
        self._current_frame()
        return np.array(self._call_each("fingerprint", "events", None, None), np.uint64)

    def panics(self) -> list[Panic]:
        """The latest 10,000 panics and the first of each signature, oldest first."""
        self._check_open()
        return self._barrier.panics()

    def stats(self) -> dict[str, Any]:
        """A snapshot of counters: steps, episodes and their means, panics, each worker's load."""
        self._check_open()
        return self._barrier.stats()

    def as_gymnasium(self, *, copy: bool = True) -> VectorEnv:
        """This pool as a ``gymnasium.vector.VectorEnv``, in the pool's autoreset mode."""
        from envloom.client.gymnasium_adapter import adapt

        return adapt(self, copy=copy)

    def as_sb3(self) -> Any:
        """This pool as a Stable-Baselines3 ``VecEnv``. It needs ``autoreset="same_step"``."""
        from envloom.client.sb3_adapter import adapt

        return adapt(self)

    def close(self) -> None:
        """Stop a private server, or leave a named one. Batches and views stay readable."""
        self._refusal, self._clear = self._refusal or "the pool is closed", False
        for batches in self._handed_out:  # the next learner of a lease overwrites the slots
            for wait in [fence for batch in batches.values() for fence in batch._fences]:
                wait()
        self._close()
        self._handed_out, self._plain_actions = [{}, {}], _NO_ARRAY
        with contextlib.suppress(AttributeError):
            del self._barrier

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a Pool cannot be pickled: serve one and connect() from each process")

    def __repr__(self) -> str:
        return f"<Pool of {self.num_envs} envs{', closed' if self._refusal else ''}>"

    def _check_open(self) -> None:
        if self._refusal:
            raise UsageError(self._refusal)

    def _begin(self, *, wait: bool = True) -> None:
        """Before any command: take stock, if the last one was interrupted."""
        self._check_open()
        if self._interrupted:
            barrier = self._barrier
            if wait and self._in_step:
                barrier.settle(barrier.everyone)
            else:
                barrier.nudge(barrier.everyone)
                barrier.settle([w for w in barrier.everyone if w not in self._owed])
            self._owed = {worker: barrier.is_done(worker) for worker in self._owed}

    @contextlib.contextmanager
    def _interruptible(self) -> Any:
        self._clear, self._interrupted = False, True
        yield
        self._interrupted = False
        self._clear = self._can_be_clear and self._was_reset and not self._owed

    def _settle(self, workers: Sequence[int]) -> None:
        """Wait for some workers. Steps that they owe stay for ``recv``."""
        self._barrier.settle(workers)
        self._owed = {worker: self._barrier.is_done(worker) for worker in self._owed}

    def _first_ready(self) -> list[int] | None:
        """Enough ready workers for a batch, or all that are owed. Oldest first, so none starves."""
        shards, workers, size = self._barrier.shards, [], 0
        for worker, ready in self._owed.items():
            if ready:
                workers.append(worker)
                size += len(shards[worker])
                if size >= self._batch_size:
                    return workers
        return workers if len(workers) == len(self._owed) else None

    def _addressees(self, env_ids: Any) -> tuple[Sequence[int], list[int]]:
        shards = self._barrier.shards
        if env_ids is None:
            return self._returned, [env for worker in self._returned for env in shards[worker]]
        if self.agents:  # a batch's env_id has each env once for every agent
            env_ids = list(dict.fromkeys(np.ravel(env_ids).tolist()))
        envs = selection.positions(env_ids, self._env_ids)
        workers = sorted({self._worker_of[env] for env in envs})
        needed = self.num_envs if self._in_step else sum(len(shards[w]) for w in workers)
        if len(envs) != needed or not envs:
            what = "all envs (pass batch_size to step fewer)" if self._in_step else "whole shards"
            raise ValueError(f"env_ids: expected {what} but received {len(envs)} of {needed} envs")
        return workers, envs

    def _refuse_ended(self, workers: Sequence[int]) -> None:
        frame = self._barrier.frame(workers)
        ended = frame.column("env_id")[np.isin(frame.column("phase"), (Phase.ENDED, Phase.BROKEN))]
        if len(ended):
            raise UsageError(
                f"autoreset is disabled and envs {ended.tolist()!r:.200} have ended: call "
                "reset(env_ids=...) before the next step"
            )

    def _write_actions(self, actions: Any, envs: Any, env_ids: Sequence[int]) -> None:
        barrier, spec = self._barrier, self._layout.spec
        if is_action_map(spec, actions):
            needed = None
            if spec.agents:
                needed = barrier.frame(barrier.everyone).column("needs_action")[envs].reshape(-1)
            actions = from_action_map(spec, actions, env_ids, needed)
        barrier.write_actions(envs, action_columns(spec, actions, len(env_ids)))

    def _expire(self, workers: Sequence[int]) -> None:
        for worker in workers:
            batch = self._handed_out[1 - self._barrier.slot(worker)].pop(worker, None)
            if batch is not None:
                batch._expire()

    def _deliver(self, workers: Sequence[int]) -> Batch:
        barrier = self._barrier
        frame = barrier.frame(workers)
        batch = Batch(frame.copy() if self._copies else frame)
        for worker in workers[:1] if self._in_step else workers:
            if not self._copies:
                self._handed_out[barrier.slot(worker)][worker] = batch
        self._returned = workers
        if barrier.alerts[0] != self._alerts_seen:
            self._alerts_seen = barrier.alerts[0]
            with contextlib.suppress(ServerGone):  # the batch is whole; the next call will tell
                if error := self._alerts.hear(barrier.take_alerts()):
                    error.batch = batch
                    raise error
        return batch

    def _reset(self, envs: list[int], seed: Any, options: Sequence[bytes | None]) -> Batch:
        """``options`` has each env's own, pickled."""
        self._begin()
        first_seed = None
        if not self._was_reset:
            if len(envs) != self.num_envs:
                raise UsageError("the first reset must be of all envs")
            unstarted = self._barrier.frame([0]).column("phase")[0] == Phase.UNSTARTED
            first_seed = self._layout.options.seed if unstarted else None
        ids = [self._env_ids[env] for env in envs]
        starts = selection.starts(seed, ids, self._layout.options.seeding, first_seed)
        return self._start_episodes(
            {
                env: x._replace(options=each)
                for env, x, each in zip(envs, starts, options, strict=True)
            }
        )

    def _start_episodes(self, starts: dict[int, Start]) -> Batch:
        barrier, whole = self._barrier, len(starts) == self.num_envs
        requests = self._by_worker(starts, everyone=self._in_step or not starts)
        workers = list(requests)
        if not (whole or self._interrupted) and any(worker in self._owed for worker in workers):
            raise UsageError("these envs are still stepping: call recv() before a partial reset")
        with self._interruptible():
            self._settle(workers)
            self._owed = {w: ready for w, ready in self._owed.items() if w not in requests}
            self._expire(workers)
            barrier.ask(RESET, requests)
            self._settle(workers)
            self._was_reset = True
        return self._deliver(workers)

    def _by_worker(self, items: dict[int, Any], *, everyone: bool) -> dict[int, list[Any]]:
        barrier = self._barrier
        requests: dict[int, list[Any]] = {w: [] for w in barrier.everyone} if everyone else {}
        for env in sorted(items):
            worker = self._worker_of[env]
            entry = env - barrier.shards[worker].start, tuple(items[env])
            requests.setdefault(worker, []).append(entry)
        return requests

    def _call_each(self, kind: str, name: str, payload: Any, env_ids: Any) -> list[Any]:
        if not isinstance(name, str):
            raise TypeError(f"name: expected a string but received {name!r:.80}")
        if kind == "call" and name in ("step", "reset", "close"):
            raise ValueError(f"call({name!r}) would bypass the pool: use pool.{name}()")
        call = Call(kind, name, dumps_by_value(payload))
        return self._call(dict.fromkeys(selection.positions(env_ids, self._env_ids), call))

    def _call(self, calls: dict[int, Call]) -> list[Any]:
        """Each env's own call, by its position. The results are in the same order."""
        self._begin()
        barrier = self._barrier
        requests = self._by_worker(calls, everyone=False)
        workers, stepping = list(requests), self._interrupted
        with self._interruptible():
            self._settle(workers)
            barrier.ask(CALL, requests)
            self._settle(workers)
        self._interrupted = stepping and bool(self._owed)
        replies = [reply for worker in workers for reply in barrier.reply(worker)]
        by_env = dict(zip(sorted(calls), replies, strict=True))
        return [self._result(env, call, *by_env[env]) for env, call in calls.items()]

    def _result(self, env: int, call: Call, worked: bool, data: bytes, traceback: str) -> Any:
        if worked:
            return pickle.loads(data)
        failure = f"{call.name!r} failed in env {self._env_ids[env]}:\n{printable(traceback)}"
        raise remote_error(data, failure) or EnvloomError(failure)

    def _current_frame(self) -> Frame:
        self._begin()
        if not self._was_reset:
            raise UsageError("call reset() first")
        self._settle(self._barrier.everyone)
        return self._barrier.frame(self._barrier.everyone)


_NO_ARRAY = np.empty(0, "V1")


def _hash_rows(leaves: Iterable[Any], rows: int) -> np.ndarray:
    def row_bytes(row: int) -> bytes:
        return b"".join(x[row].tobytes() if isinstance(x, np.ndarray) else x[row] for x in leaves)

    return np.array([hash_bytes(row_bytes(row)) for row in range(rows)], np.uint64)


def _disown_pools() -> None:
    for pool in _open_pools:
        pool._refusal = "this pool belongs to the process that this one was forked from"
        pool._clear = False


os.register_at_fork(after_in_child=_disown_pools)
