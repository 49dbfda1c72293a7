"""The pool: what a learner holds. It checks each call, and `Turns` has it carried out."""

from __future__ import annotations

import operator
import os
import pickle
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space

from envloom.client.batch import Batch
from envloom.client.core import addressing
from envloom.client.core.fault_policy import remote_error
from envloom.client.core.scheduler import StepScheduler
from envloom.client.core.transport import Transport, write_actions
from envloom.shared.errors import EnvloomError, UsageError
from envloom.shared.faults.panic import Panic
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.memory.control import Call, Start
from envloom.shared.memory.layout import Phase
from envloom.shared.memory.mailbox import dumps_by_value
from envloom.shared.options import integer
from envloom.shared.spaces.actions import action_columns, from_action_map, is_action_map
from envloom.shared.text import printable

if TYPE_CHECKING:
    from gymnasium.vector import VectorEnv

_open_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


class Pool:
    """Envs that step in worker processes. Get one from :func:`make` or :func:`connect`.

    A pool is a context manager, and is for one thread at a time.
    """

    def __init__(self, transport: Transport, *, batch_size: int | None, copy: bool) -> None:
        self._close = weakref.finalize(self, transport.close)
        self._transport = transport
        self._layout = layout = transport.layout
        self._env_ids, self._server_pid = transport.env_ids, transport.server_pid
        size = len(self._env_ids)
        wanted = size if batch_size is None else integer(1, size)("batch_size", batch_size)
        self._scheduler = StepScheduler(transport, wanted, copy=copy)
        self._addresses = addressing.Addresses(
            transport.env_ids,
            transport.shards,
            synchronous=wanted == size,
            agents=bool(layout.spec.agents),
        )
        self._refusal: str | None = None
        column = transport.actions[0] if len(transport.actions) == 1 else None
        plain = isinstance(column, np.ndarray) and not layout.spec.action_leaves[0].path
        # Actions of this array's dtype and row shape need no more checks.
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
        return self._transport.worker_pids()

    def reset(self, *, seed: Any = None, options: Any = None, env_ids: Any = None) -> Batch:
        """Begin new episodes, in every env or in ``env_ids``.

        Args:
            seed: Env ``i`` gets ``seed + i``; or a list with a seed or None for each env reset.
                With none, the first reset uses the pool's seed and later ones go on from there.
            options: Passed to each env's ``reset``.
            env_ids: The envs to reset. The others keep their rows, which are then not ``valid``.
        """
        envs = addressing.positions(env_ids, self._env_ids)
        return self._reset(
            envs, seed, [None if options is None else dumps_by_value(options)] * len(envs)
        )

    def step(self, actions: Any) -> Batch:
        """Step the envs, and return the next batch: ``send``, then ``recv``.

        ``actions`` has a row for each row of the last batch, nested as the action space is, or
        is an :class:`ActionMap`. Wrong actions are refused before any env steps.
        """
        scheduler, column = self._scheduler, self._plain_actions
        if not scheduler.fast_path_ok:
            try:
                self.send(actions)
                return self.recv()
            except KeyboardInterrupt:
                scheduler.fast_path_ok, scheduler.interrupted = False, True
                raise
        plain = type(actions) is np.ndarray and actions.dtype is column.dtype
        if plain and actions.shape == column.shape:
            column[...] = actions
        else:
            self._write_actions(actions, slice(None), self._env_ids)
        return scheduler.step_everyone()

    def send(self, actions: Any, env_ids: Any = None) -> None:
        """Start a step and return at once; ``recv`` gives its result.

        ``env_ids`` says which env each action is for, and must cover whole shards, as a
        batch's ``env_id`` does. By default the actions are for the last batch's rows.
        """
        scheduler, column = self._begin(), self._plain_actions
        workers, envs, ids = self._addresses.of(env_ids, scheduler.returned)
        scheduler.check_idle(workers)
        if self._layout.options.autoreset == "disabled":
            self._refuse_ended(workers)
        plain = type(actions) is np.ndarray and actions.dtype is column.dtype
        if plain and actions.shape == (len(ids), *column.shape[1:]):
            column[envs] = actions
        else:
            self._write_actions(actions, envs, ids)
        scheduler.start(workers)

    def recv(self, timeout: float | None = None) -> Batch:
        """Wait for the step that ``send`` started, or for the first ``batch_size`` envs of it.

        Raises TimeoutError after ``timeout`` seconds, and may then be called again.
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout: expected 0 or more seconds but received {timeout!r}")
        return self._begin(wait=False).collect(timeout)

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
        frame = self._begin().current_frame()
        leaves = [frame.per_row(f"obs.{k}") for k in range(len(self._layout.spec.obs_leaves))]
        return _hash_rows(leaves, len(Batch(frame)))

    def state_fingerprints(self) -> np.ndarray:
        """uint64 per env: ``hash_bytes`` of its ``state_bytes()``, or else of its observation."""
        frame = self._begin().current_frame()
        leaves = [frame.per_env(f"obs.{k}") for k in range(len(self._layout.spec.obs_leaves))]
        own = self._call_each("fingerprint", "state", None, None)
        pairs = zip(own, _hash_rows(leaves, frame.size).tolist(), strict=True)
        return np.array([of_obs if given is None else given for given, of_obs in pairs], np.uint64)

    def events_fingerprints(self) -> np.ndarray:
        """uint64 per env: a hash of its latest events, with none redacted."""
        self._begin().current_frame()
        return np.array(self._call_each("fingerprint", "events", None, None), np.uint64)

    def panics(self) -> list[Panic]:
        """The latest 10,000 panics and the first of each signature, oldest first."""
        self._check_open()
        return self._transport.panics()

    def stats(self) -> dict[str, Any]:
        """A snapshot of counters: steps, episodes and their means, panics, each worker's load."""
        self._check_open()
        return self._transport.stats()

    def as_gymnasium(self, *, copy: bool = True) -> VectorEnv:
        """This pool as a ``gymnasium.vector.VectorEnv``, in the pool's autoreset mode."""
        from envloom.client.adapters.gymnasium_env import adapt

        return adapt(self, copy=copy)

    def as_sb3(self) -> Any:
        """This pool as a Stable-Baselines3 ``VecEnv``. It needs ``autoreset="same_step"``."""
        from envloom.client.adapters.sb3 import adapt

        return adapt(self)

    def close(self) -> None:
        """Stop a private server, or leave a named one. Batches and views stay readable."""
        self._refusal = self._refusal or "the pool is closed"
        if self._scheduler is _CLOSED:
            return
        scheduler, self._scheduler, self._plain_actions = self._scheduler, _CLOSED, _NO_ARRAY
        del self._transport  # so that the memory goes with the last batch
        scheduler.finish_copies()
        self._close()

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

    def _begin(self, *, wait: bool = True) -> StepScheduler:
        self._check_open()
        self._scheduler.take_stock(wait=wait)
        return self._scheduler

    def _refuse_ended(self, workers: Sequence[int]) -> None:
        frame = self._transport.frame(workers)
        ended = frame.per_env("env_id")[
            np.isin(frame.per_env("phase"), (Phase.ENDED, Phase.BROKEN))
        ]
        if len(ended):
            raise UsageError(
                f"autoreset is disabled and envs {ended.tolist()!r:.200} have ended: call "
                "reset(env_ids=...) before the next step"
            )

    def _write_actions(self, actions: Any, envs: Any, env_ids: Sequence[int]) -> None:
        transport, spec = self._transport, self._layout.spec
        if is_action_map(spec, actions):
            needed = None
            if spec.agents:
                needed = (
                    transport.frame(transport.everyone).per_env("needs_action")[envs].reshape(-1)
                )
            actions = from_action_map(spec, actions, env_ids, needed)
        write_actions(transport, envs, action_columns(spec, actions, len(env_ids)))

    def _reset(self, envs: list[int], seed: Any, options: Sequence[bytes | None]) -> Batch:
        """``options`` has each env's own, pickled."""
        first_seed = None
        if not self._begin().was_reset:
            if len(envs) != self.num_envs:
                raise UsageError("the first reset must be of all envs")
            unstarted = self._transport.frame([0]).per_env("phase")[0] == Phase.UNSTARTED
            first_seed = self._layout.options.seed if unstarted else None
        ids = [self._env_ids[env] for env in envs]
        starts = addressing.starts(seed, ids, self._layout.options.seeding, first_seed)
        return self._start_episodes(
            {
                env: x._replace(options=each)
                for env, x, each in zip(envs, starts, options, strict=True)
            }
        )

    def _start_episodes(self, starts: dict[int, Start]) -> Batch:
        requests = self._addresses.by_worker(
            starts, everyone=self._scheduler.synchronous or not starts
        )
        return self._scheduler.reset(requests, whole=len(starts) == self.num_envs)

    def _call_each(self, kind: str, name: str, payload: Any, env_ids: Any) -> list[Any]:
        if not isinstance(name, str):
            raise TypeError(f"name: expected a string but received {name!r:.80}")
        if kind == "call" and name in ("step", "reset", "close"):
            raise ValueError(f"call({name!r}) would bypass the pool: use pool.{name}()")
        call = Call(kind, name, dumps_by_value(payload))
        return self._call(dict.fromkeys(addressing.positions(env_ids, self._env_ids), call))

    def _call(self, calls: dict[int, Call]) -> list[Any]:
        """Each env's own call, by its position. The results are in the same order."""
        replies = self._begin().call(self._addresses.by_worker(calls, everyone=False))
        by_env = dict(zip(sorted(calls), replies, strict=True))
        return [self._result(env, call, *by_env[env]) for env, call in calls.items()]

    def _result(self, env: int, call: Call, worked: bool, data: bytes, traceback: str) -> Any:
        if worked:
            return pickle.loads(data)
        failure = f"{call.name!r} failed in env {self._env_ids[env]}:\n{printable(traceback)}"
        raise remote_error(data, failure) or EnvloomError(failure)


_NO_ARRAY = np.empty(0, "V1")
_CLOSED: Any = types.SimpleNamespace(fast_path_ok=False)


def _hash_rows(leaves: Iterable[Any], rows: int) -> np.ndarray:
    def row_bytes(row: int) -> bytes:
        return b"".join(x[row].tobytes() if isinstance(x, np.ndarray) else x[row] for x in leaves)

    return np.array([hash_bytes(row_bytes(row)) for row in range(rows)], np.uint64)


def _disown_pools() -> None:
    for pool in _open_pools:
        pool._refusal = "this pool belongs to the process that this one was forked from"
        pool._scheduler.fast_path_ok = False


os.register_at_fork(after_in_child=_disown_pools)
