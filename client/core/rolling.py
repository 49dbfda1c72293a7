"""Running a rollout, in the workers or in the learner, with or without waiting for it."""

from __future__ import annotations

import concurrent.futures
import threading
import weakref
from typing import Any, Literal

from envloom.client.core.countdown import Countdown
from envloom.client.core.learner_rollout import LearnerRollout
from envloom.client.core.pool_core import PoolCore
from envloom.client.core.rollouts.arrays import Request
from envloom.client.core.rollouts.requests import request_for
from envloom.client.core.scheduler import StepScheduler
from envloom.client.rollout import Rollout
from envloom.shared.checks import one_of
from envloom.shared.errors import UsageError
from envloom.shared.memory.rollout import require_memory

Where = Literal["workers", "learner"]


def rollout(core: PoolCore, policy: Any, steps: object, state: Any, where: Where) -> Rollout:
    request, in_learner = _checked(core, policy, steps, state, where)
    if in_learner:
        return LearnerRollout(core.scheduler, request, policy).run()
    try:
        return _InWorkers(core.scheduler, request).finish()
    except BaseException:
        core.transport.halt()
        raise


def start_rollout(
    core: PoolCore, policy: Any, steps: object, state: Any, where: Where
) -> RolloutHandle:
    request, in_learner = _checked(core, policy, steps, state, where)
    scheduler = core.scheduler
    if in_learner:
        return RolloutHandle(core, _InThread(scheduler, request, policy))
    try:
        return RolloutHandle(core, _InWorkers(scheduler, request))
    except BaseException:
        core.transport.halt()
        raise


def _checked(
    core: PoolCore, policy: Any, steps: object, state: Any, where: Where
) -> tuple[Request, bool]:
    """Also whether the learner is to run it. Actions that are given need no policy anywhere."""
    scheduler = core.begin()
    in_learner = one_of(Where)("where", where) == "learner" and callable(policy)
    request, size = request_for(
        core.layout, len(core.env_ids), policy, steps, state, sends_policy=not in_learner
    )
    scheduler.check_idle(core.transport.everyone)
    if size > core.largest_rollout:
        require_memory(size, core.largest_rollout)
        core.largest_rollout = size
    return request._replace(first_draw=core.transport.draws), in_learner


class _Job:
    """A rollout that is under way, as the scheduler knows it."""

    handle: weakref.ref[RolloutHandle] | None = None
    given_up = False  # a wait for it was interrupted

    def refusal(self) -> str | None:
        """Why no other call may be made now. None if it may drop this rollout."""
        if self.given_up or self.handle is None:
            return None
        if self.handle() is None:
            self.given_up = True
            return "a rollout was started and its handle was not kept: call again to drop it"
        return "a rollout is under way: call its handle's result() first"

    def await_thread(self) -> None:
        """Wait until no other thread is inside the pool."""


class _InWorkers(_Job):
    def __init__(self, scheduler: StepScheduler, request: Request) -> None:
        self._scheduler, self._request = scheduler, request
        self._start = scheduler.start_roll(request)

    def wait(self, timeout: float | None) -> bool:
        return self._scheduler.transport.await_roll(timeout)

    def finish(self) -> Rollout:
        return self._scheduler.finish_roll(self._request, self._start)

    def halt(self) -> None:
        self._scheduler.transport.halt()


class _InThread(_Job):
    def __init__(self, scheduler: StepScheduler, request: Request, policy: Any) -> None:
        self._rollout = LearnerRollout(scheduler, request, policy)
        self._future: concurrent.futures.Future[Rollout] = concurrent.futures.Future()
        scheduler.rolling, scheduler.fast_path_ok = self, False
        # A daemon, which an executor's thread is not, so that the learner's exit need not wait.
        self._thread = threading.Thread(target=self._run, name="envloom-rollout", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            self._future.set_result(self._rollout.run())
        except BaseException as error:
            self._future.set_exception(error)

    def wait(self, timeout: float | None) -> bool:
        if threading.current_thread() is self._thread:
            raise UsageError("a rollout's policy may not call its own pool")
        return not concurrent.futures.wait([self._future], timeout).not_done

    def finish(self) -> Rollout:
        return self._future.result()

    def halt(self) -> None:
        self._rollout.halted.set()
        self.await_thread()

    def await_thread(self) -> None:
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self.wait(None)


class RolloutHandle:
    """A rollout that :meth:`Pool.start_rollout` has started."""

    def __init__(self, core: PoolCore, job: _InWorkers | _InThread) -> None:
        self._core = core
        self._job: _InWorkers | _InThread | None = job
        self._outcome: concurrent.futures.Future[Rollout] = concurrent.futures.Future()
        job.handle, core.scheduler.rolling = weakref.ref(self), job

    def done(self) -> bool:
        """Return whether ``result`` would not have to wait."""
        job = self._running()
        return job is None or job.wait(0)

    def result(self, timeout: float | None = None) -> Rollout:
        """Wait for the rollout and return it, or raise what ``rollout`` would have.

        After a TimeoutError or Ctrl-C the rollout goes on, and this may be called again. After
        Ctrl-C, any other call of the pool drops it.
        """
        countdown = Countdown(timeout)
        if job := self._running():
            job.given_up = True  # unless this wait gets to its end
            if not job.wait(timeout and min(timeout, threading.TIMEOUT_MAX)):
                job.given_up = False
                raise countdown.error("the rollout did not end")
            try:
                self._outcome.set_result(job.finish())
            except Exception as error:
                self._outcome.set_exception(error)
            self._core.scheduler.rolling = self._job = None
        return self._outcome.result()

    def _running(self) -> _InWorkers | _InThread | None:
        if self._outcome.done():
            return None
        if self._core.refusal or self._core.scheduler.rolling is not self._job:
            why = self._core.refusal or "it was dropped after an interrupt"
            self._outcome.set_exception(UsageError(f"this rollout has no result: {why}"))
            self._job = None
        return self._job
