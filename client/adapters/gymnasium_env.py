"""A pool as a Gymnasium vector env, and the drop-in for ``AsyncVectorEnv``."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import error as misuse
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_differing_spaces, batch_space
from typing_extensions import Unpack

from envloom.client.adapters import agent_rows, common
from envloom.client.adapters.fault_share import FaultShare
from envloom.client.adapters.gymnasium_infos import VectorInfos, vector_infos
from envloom.client.adapters.saving import Saving
from envloom.client.batch import Batch, frame_of
from envloom.client.core.addressing import Seed
from envloom.client.make import describe_launch
from envloom.client.per_env import pickled_options
from envloom.client.pool import Pool, core_of
from envloom.shared import system
from envloom.shared.checks import Integer, integer, wrong
from envloom.shared.errors import SpecMismatch
from envloom.shared.memory.control import Call
from envloom.shared.memory.mailbox import dumps_by_value
from envloom.shared.options import AdapterOptions
from envloom.shared.saving.checkpoint import Checkpoint

_ObservationMode = str | tuple[gymnasium.Space, gymnasium.Space]
_Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, VectorInfos]
_ABOUT_MASKS = ("layout", "mask_format", "check_actions")


@dataclasses.dataclass
class _Pending:
    """An ``_async`` call that has not been waited for."""

    kind: str
    future: concurrent.futures.Future[Any] | None  # None for a step, which the pool holds
    given_up: bool = False  # its wait timed out or was interrupted


class VectorEnv(gymnasium.vector.VectorEnv, Saving):
    """Takes the place of ``gymnasium.vector.AsyncVectorEnv``, with the same arguments.

    A fault truncates that env's episode and shows in ``infos["envloom_fault"]``. With
    ``on_fault="raise"``, the env's own exception is raised instead. Each of a PettingZoo env's
    simultaneous agents is a row, and the attribute ``num_envs`` counts rows.

    Args:
        env_fns: A callable for each env.
        shared_memory: Ignored, as is ``daemon``: memory is always shared, and envs may start
            processes.
        copy: False spares the copy of a large observation, unless you keep it.
        context: The option ``start_method``. ``"forkserver"`` is ``"template"``, the default.
        worker: Must be None.
        observation_mode: ``"same"``, ``"different"`` (in their bounds), or the batched and the
            single observation space.
        autoreset_mode: Any of Gymnasium's three; next-step by default.
        max_concurrency: At most this many workers.
        num_envs: How many envs, where ``env_fns`` is one id or callable for all.
        **options: Those of :func:`make`, such as ``num_workers`` and ``on_fault``.

    Attributes:
        pool: The pool underneath, for ``panics()`` and ``stats()``.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env]] | Callable[..., Any] | str | Pool,
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: _ObservationMode = "same",
        autoreset_mode: str | AutoresetMode | None = None,
        max_concurrency: int | None = None,
        *,
        num_envs: Integer | None = None,
        **options: Unpack[AdapterOptions],
    ) -> None:
        if worker is not None:
            raise ValueError(
                f"worker: expected None but received {worker!r:.80}. envloom runs its own "
                "workers; put that logic in a wrapper."
            )
        _check_observation_mode(observation_mode)
        self.copy, self.observation_mode = copy, observation_mode
        self.shared_memory, self.context, self.daemon = shared_memory, context, daemon
        self.worker, self.max_concurrency = worker, max_concurrency
        kinds = ("reset", "step", "call")
        self._in_halves = {kind for kind in kinds if common.has_own_halves(self, VectorEnv, kind)}
        self._private = not isinstance(env_fns, Pool)
        if isinstance(env_fns, Pool):  # from `as_gymnasium`
            common.refuse_options(
                options or context or autoreset_mode or max_concurrency or num_envs
            )
            self._attach(env_fns)
            return
        if context is not None:
            if "start_method" in options:
                raise TypeError("expected context or start_method but received both")
            options["start_method"] = common.start_method_of("context", context)
        elif "start_method" in options:
            options["start_method"] = common.start_method_of(
                "start_method", options["start_method"]
            )
        if options.keys().isdisjoint(_ABOUT_MASKS):  # Gymnasium only passes a mask on
            options["layout"] = "minimal_nomask"
        if autoreset_mode is not None:
            if "autoreset" in options:
                raise TypeError("expected autoreset_mode or autoreset but received both")
            options["autoreset"] = AutoresetMode(autoreset_mode)
        elif options.get("autoreset") is None and not options.get("batched"):
            options["autoreset"] = AutoresetMode.NEXT_STEP
        if max_concurrency is not None:
            most = integer(1, sys.maxsize)("max_concurrency", max_concurrency)
            options["num_workers"] = min(options.get("num_workers") or system.usable_cores(), most)

        self.env_fns = env_fns
        launch, same = describe_launch(env_fns, num_envs, options), observation_mode == "same"
        try:
            common.open_for_adapter(launch, self._attach, same_bounds=same)
        except SpecMismatch as error:  # as the type that Gymnasium raises
            hint = ". If only the observations' bounds differ, pass observation_mode='different'."
            raise RuntimeError(f"{error}{hint if same else ''}") from error

    def _attach(self, pool: Pool) -> None:
        common.refuse_misfits(pool, "A Gymnasium vector env", takes_agents=True)
        self.pool, self._core = pool, core_of(pool)
        layout, observation_mode = self._core.layout, self.observation_mode
        self._pending: _Pending | None = None
        self._fault_share = FaultShare(pool, "A Gymnasium learner")
        self._has_agents, self._rows_per_env = bool(pool.agents), len(pool.agents) or 1
        self.num_envs = pool.num_envs * self._rows_per_env
        self.autoreset_mode = AutoresetMode[str(layout.options.autoreset).upper()]
        self.metadata = {**layout.spec.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = layout.spec.render_mode
        self.single_action_space = pool.single_action_space
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.single_observation_space = pool.single_observation_space
        if pool.reward_space is not None:  # one row's, as in MO-Gymnasium's vector envs
            self.reward_space = pool.reward_space
        if observation_mode == "same":
            self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        elif observation_mode == "different":
            self.observation_space = batch_differing_spaces(self.get_attr("observation_space"))
        elif isinstance(observation_mode, tuple):
            self.observation_space, self.single_observation_space = observation_mode

    @property
    def np_random_seed(self) -> Any:
        """Each env's seed."""
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    def reset(
        self, *, seed: Seed = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, VectorInfos]:
        """Reset every env, or those that ``options["reset_mask"]`` marks."""
        if "reset" in self._in_halves:
            self.reset_async(seed=seed, options=options)
            return self.reset_wait()
        self._require_idle("reset")
        return self._prepare_reset(seed, options)()

    def reset_async(self, seed: Seed = None, options: dict[str, Any] | None = None) -> None:
        """Start a reset; ``reset_wait`` gives its result."""
        self._require_idle("reset_async")
        self._pending = _Pending("reset", _in_background(self._prepare_reset(seed, options)))

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, VectorInfos]:
        """The result of ``reset_async``. See ``step_wait`` about ``timeout``."""
        return self._wait("reset", timeout)

    def step(self, actions: Any) -> _Step:
        """Step every env: observations, float64 rewards, terminations, truncations and infos."""
        if "step" in self._in_halves:
            self.step_async(actions)
            return self.step_wait()
        if self._pending or self.closed or not self._core.scheduler.fast_path_ok:
            self._require_steppable("step")
        return self._step_result(common.raising_env_errors(self.pool.step, actions))

    def step_async(self, actions: Any) -> None:
        """Start a step; ``step_wait`` gives its result."""
        self._require_steppable("step_async")
        self.pool.send(actions)
        self._pending = _Pending("step", None)

    def step_wait(self, timeout: float | None = None) -> _Step:
        """The result of ``step_async``.

        Raises ``multiprocessing.TimeoutError`` after ``timeout`` seconds. Then wait again, or
        make another call, which first lets the step finish and drops its result.
        """
        return self._wait("step", timeout)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's result of a method, or its attribute if that is not callable."""
        if "call" in self._in_halves:
            self.call_async(name, *args, **kwargs)
            return self.call_wait()
        self._require_idle("call")
        return self._call(name, args, kwargs)

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start a call; ``call_wait`` gives its results."""
        self._require_idle("call_async")
        self._pending = _Pending("call", _in_background(lambda: self._call(name, args, kwargs)))

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """The results of ``call_async``. See ``step_wait`` about ``timeout``."""
        return self._wait("call", timeout)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Each env's attribute. As in Gymnasium, one that is callable is called."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute where each env has it. A list or tuple holds a value per env."""
        self._require_idle("set_attr")
        if not isinstance(values, (list, tuple)):
            self.pool.set_attr(name, values)
        elif len(values) != self.num_envs:
            raise ValueError(wrong("values", f"{self.num_envs}, one per env,", len(values)))
        else:
            calls = [Call("set", name, dumps_by_value(value)) for value in values]
            by_env = calls[:: self._rows_per_env]
            if agent_rows.for_each_row(by_env, self._rows_per_env) != calls:
                raise ValueError(wrong("values", "the same for all the agents of an env", values))
            self._core.call(dict(enumerate(by_env)))

    def render(self) -> tuple[Any, ...]:
        """Each env's image."""
        self._require_idle("render")
        return tuple(agent_rows.for_each_row(self.pool.render(), self._rows_per_env))

    def close_extras(
        self, timeout: float | None = None, terminate: bool = False, **_: object
    ) -> None:
        """Close the pool. A pending reset or call gets ``timeout`` seconds, unless terminated."""
        if not hasattr(self, "pool"):  # some Gymnasium releases close after a failed __init__
            return
        if self._pending and (future := self._pending.future):
            # Its thread is inside the pool, and must be out before the pool is closed.
            late = concurrent.futures.wait([future], 0 if terminate else timeout).not_done
            if late and self._private and self.pool.server_pid != os.getpid():  # not inline
                # Its workers end with it. A gentler signal would wait for the hung env.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.pool.server_pid, signal.SIGKILL)
            concurrent.futures.wait([future])
        self._pending = None
        self.pool.close()

    def __del__(self) -> None:
        """Gymnasium 1.1 would close the pool here. It closes itself once nobody holds it."""

    def __enter__(self) -> VectorEnv:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checkpoint(self) -> Checkpoint:
        if self._pending and self._pending.future:  # its thread is inside the pool
            self._require_idle("save")
        return super()._checkpoint()

    def _load(self, checkpoint: Checkpoint, strict: bool) -> Any:
        self._require_idle("load")
        return super()._load(checkpoint, strict)

    def _go_on(self, batch: Batch, checkpoint: Checkpoint) -> Any:
        return self._observations(batch)

    def _require_open(self) -> None:
        if self.closed:
            raise misuse.ClosedEnvironmentError("this vector env is closed")

    def _require_idle(self, method: str) -> None:
        self._require_open()
        if pending := self._pending:
            if not pending.given_up:
                text = f"{method} came while a {pending.kind} was pending: call {pending.kind}_wait"
                raise misuse.AlreadyPendingCallError(text, pending.kind)
            self._wait(pending.kind, None)

    def _require_steppable(self, method: str) -> None:
        self._require_idle(method)
        if not self._core.scheduler.was_reset:
            raise misuse.ResetNeeded("call reset() before the first step")

    def _wait(self, kind: str, timeout: float | None) -> Any:
        self._require_open()
        pending = self._pending
        if pending is None or pending.kind != kind:
            raise misuse.NoAsyncCallError(f"no {kind} is pending: call {kind}_async first", kind)
        pending.given_up = True  # unless this wait gets to its end
        if pending.future is None:
            try:
                batch = common.raising_env_errors(self._receive, timeout)
            except Exception:
                self._pending = pending if self._core.scheduler.owed else None
                raise
            self._pending = None
            return self._step_result(batch)
        if concurrent.futures.wait([pending.future], timeout).not_done:
            raise _timed_out(kind, timeout)
        self._pending = None
        return pending.future.result()

    def _receive(self, timeout: float | None) -> Batch:
        try:
            return self.pool.recv(timeout)
        except TimeoutError:  # the wait's: an env's own is still inside an EnvPanic here
            raise _timed_out("step", timeout) from None

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        results = self._core.call_each("call", name, (args, kwargs), None)
        return tuple(agent_rows.for_each_row(results, self._rows_per_env))

    def _prepare_reset(self, seed: Seed, options: Any) -> Callable[[], tuple[Any, VectorInfos]]:
        """Check the arguments now, and return the reset to run."""
        envs, width = list(range(self.pool.num_envs)), self._rows_per_env
        if isinstance(seed, (int, np.integer)):
            seed = range(int(seed), int(seed) + len(envs))  # a lease's ids do not start at 0
        elif seed is not None and len(seed) != self.num_envs:
            raise ValueError(f"seed: expected {self.num_envs} seeds but received {len(seed)}")
        elif seed is not None:
            seed = seed[::width]  # an env gets its first agent's
        if isinstance(options, dict) and "reset_mask" in options:
            rows = _marked(options.pop("reset_mask"), self.num_envs)  # Gymnasium pops it too
            envs = agent_rows.whole_envs(rows, width, "options['reset_mask']")
        seeds = None if seed is None else [seed[env] for env in envs]
        pickled = pickled_options(options, len(envs))

        def reset() -> tuple[Any, VectorInfos]:
            batch = common.raising_env_errors(self._core.reset, envs, seeds, pickled)
            infos = vector_infos(batch, self._add_info, stepped=False)
            for row, fault in common.fault_infos(self.pool, batch).items():
                if row // width in envs:  # the others repeat their last step's status
                    self._add_info(infos, fault, row)
            return self._observations(batch), infos

        return reset

    def _observations(self, batch: Batch) -> Any:
        return common.observations(batch, copy=self.copy)

    def _step_result(self, batch: Batch) -> _Step:
        frame, infos = frame_of(batch), {}
        if self._has_agents:
            terminated, truncated = agent_rows.endings(frame)
        else:
            terminated, truncated = frame.copy_of("terminated"), frame.copy_of("truncated")
        if any_ended := 1 in terminated.tobytes() + truncated.tobytes():
            self._fault_share.count(batch, terminated | truncated)
        if self._has_agents or not frame.is_quiet() or (any_ended and frame.layout.same_step):
            infos = vector_infos(batch, self._add_info, stepped=True)
            for row, fault in common.fault_infos(self.pool, batch).items():
                self._add_info(infos, fault, row)
        plain = self.copy and frame.layout.plain_obs
        obs = frame.copy_of("obs.0") if plain else self._observations(batch)
        return obs, frame.copy_of("rewards64"), terminated, truncated, infos


def _check_observation_mode(mode: object) -> None:
    if isinstance(mode, tuple) and len(mode) == 2:
        if not all(isinstance(space, gymnasium.Space) for space in mode):
            raise TypeError(f"observation_mode: expected two spaces but received {mode!r:.200}")
    elif mode not in ("same", "different"):
        expected = "'same', 'different' or the batched and the single space"
        raise ValueError(wrong("observation_mode", expected, mode))


def _marked(mask: object, size: int) -> list[int]:
    what = "options['reset_mask']"
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"{what}: expected a NumPy array but received {type(mask).__name__}")
    if mask.shape != (size,):
        raise ValueError(f"{what}: expected shape {(size,)} but received {mask.shape}")
    if mask.dtype != bool:
        raise TypeError(f"{what}: expected dtype bool but received {mask.dtype}")
    if not mask.any():
        raise ValueError(f"{what}: expected at least one env but received none")
    return np.flatnonzero(mask).tolist()


def _timed_out(kind: str, timeout: float | None) -> Exception:
    return multiprocessing.TimeoutError(f"{kind}_wait timed out after {timeout} seconds")


def _in_background(work: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    """A pool's resets and calls block. The thread is a daemon, so that a hung one bars no exit."""
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="envloom-async", daemon=True).start()
    return future
