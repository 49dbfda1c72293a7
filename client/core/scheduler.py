"""Which workers are stepping, and which batch comes next.

A KeyboardInterrupt may come between any two lines. ``interrupted`` is true from before a command
is given until all is in order again, and the next call then takes stock from shared memory.
"""

import contextlib
import itertools
import math
import secrets
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from envloom.client.batch import Batch, frame_of
from envloom.client.core.countdown import Countdown
from envloom.client.core.env_steps import EnvSteps
from envloom.client.core.fault_policy import FaultPolicy, remote_error
from envloom.client.core.rollouts.arrays import Arrays, Request
from envloom.client.core.transport import Transport
from envloom.client.frames import ChosenFrame, Frame
from envloom.client.keeping.keeper import Keeper
from envloom.client.rollout import Rollout, start_arrays
from envloom.shared.errors import EnvloomError, ServerGone, UsageError
from envloom.shared.memory.control import CALL, RESET, STEP, Reply, Requests
from envloom.shared.memory.fields import Phase
from envloom.shared.text import printable

_RUNNING = int(Phase.RUNNING)


class Rolling(Protocol):
    """A rollout that was started, and whose result has not been taken."""

    def refusal(self) -> str | None: ...
    def await_thread(self) -> None: ...
    def halt(self) -> None: ...


class StepScheduler:
    def __init__(
        self, transport: Transport, batch_size: int, groups: list[range], *, copy: bool
    ) -> None:
        self.transport = transport
        self.batch_size = batch_size
        self.synchronous = batch_size == len(transport.env_ids)  # else ready-first
        self.groups = groups  # of workers
        self.rolling: Rolling | None = None
        self.keeper = Keeper(copies=copy)
        self.faults = FaultPolicy(transport.layout.options.on_fault)
        self.owed: dict[int, bool] = {}  # workers whose step recv has to return: is it ready?
        self.returned: Sequence[int] = transport.everyone  # the workers of the latest batch
        self.returned_ids: np.ndarray | None = None  # its envs, if they are not all of those's
        self.env_steps = EnvSteps(transport, self.keeper)  # while it has any, `owed` is empty
        self._sending: tuple[Sequence[int], int] | None = None  # with their slot before it
        self.was_reset = False
        self.interrupted = False
        self.fast_path_ok = False  # whether `step_everyone` may be called with no more checks
        self._next_slot = 0  # right whenever it may
        self._has_fast_path = self.synchronous and transport.layout.options.autoreset != "disabled"
        self._sizes = [len(shard) for shard in transport.shards]
        self._alerts_seen = transport.alerts[0]
        self._latest = self.keeper.latest
        self._numbers = itertools.count(secrets.randbits(32) << 32)  # the upper half is the pool's
        self._timelines = np.full(transport.env_ids.stop, next(self._numbers), np.uint64)

    def step_everyone(self) -> Batch:
        """``start``, ``collect`` and ``deliver`` in one, for the usual synchronous step."""
        transport = self.transport
        slot = self._next_slot
        handout = self._latest[slot].get(0)
        if handout:
            handout.take_back()
        self.fast_path_ok, self.interrupted = False, True
        try:
            transport.step_everyone(slot)
        except BaseException:
            self.owed = dict.fromkeys(
                transport.everyone if transport.slot(0) == slot else (), False
            )
            raise
        self._next_slot, self.fast_path_ok, self.interrupted = 1 - slot, True, False
        if handout and handout.source.is_shared and transport.alerts[0] == self._alerts_seen:
            return handout.batch(self._timelines)
        return self._deliver(transport.everyone)

    def take_stock(self, *, wait: bool = True) -> None:
        if self.rolling:
            if refusal := self.rolling.refusal():
                raise UsageError(refusal)
            self.rolling.halt()
            self.rolling = None
        if self.interrupted:
            transport = self.transport
            if self._sending and transport.slot(self._sending[0][0]) != self._sending[1]:
                self.owed.update(dict.fromkeys(self._sending[0], False))
            self._sending = None
            if wait and self.synchronous:
                transport.wait_idle(transport.everyone)
            else:
                transport.nudge(transport.everyone)
                transport.wait_idle([w for w in transport.everyone if w not in self.owed])
            self.owed = {worker: transport.is_done(worker) for worker in self.owed}

    def check_idle(self, workers: Sequence[int], envs: Sequence[int] | None = None) -> None:
        """``envs`` are those of the workers' that matter, if not all do."""
        if not self.was_reset:
            raise UsageError("call reset() before the first step")
        dropped = self.synchronous and self.interrupted  # its caller never got to see that step
        is_owed = self.env_steps.steps and (envs is None or self.env_steps.envs() & {*envs})
        if is_owed or not (dropped or self.owed.keys().isdisjoint(workers)):
            raise UsageError("these envs are still stepping: call recv() before the next send")

    def start(self, workers: Sequence[int]) -> None:
        self._free_next_slots(workers)
        self._sending = workers, self.transport.slot(workers[0])
        self.fast_path_ok, self.interrupted = False, True
        self.transport.start(STEP, workers)
        self.owed.update(dict.fromkeys(workers, False))
        self._sending = None
        self.interrupted = False

    def start_envs(self, envs_by_worker: dict[int, list[int]]) -> None:
        self.env_steps.adopt(self.owed)
        self.owed = {}
        self.env_steps.send(envs_by_worker)

    def collect(self, countdown: Countdown, wanted: Sequence[int] = ()) -> Batch:
        """Return the step of the ``wanted`` workers, or else the next batch that is due."""
        if self.env_steps.steps:
            self.start_envs({})
            return self._deliver_envs(self.env_steps.collect(self.batch_size, countdown))
        if not self.owed:
            raise UsageError("nothing is stepping: call send() before recv()")
        wanted, left = wanted or self._oldest_group(), math.inf
        self.interrupted = True
        while not (workers := self._all_ready(wanted) if wanted else self._first_ready()):
            if not left:
                self.interrupted = False
                raise countdown.error()
            busy = [worker for worker in wanted or self.owed if not self.owed[worker]]
            for worker in self.transport.finished(busy, left := countdown.left()):
                if worker in self.owed:
                    self.owed[worker] = True
        return self._settle(workers)

    def _oldest_group(self) -> Sequence[int]:
        oldest = next(iter(self.owed))
        return next((group for group in self.groups if oldest in group), ())

    def _all_ready(self, workers: Sequence[int]) -> Sequence[int]:
        return workers if all(map(self.owed.get, workers)) else ()

    def _settle(self, workers: Sequence[int]) -> Batch:
        # In one store, which an interrupt cannot split.
        self.owed = {worker: ready for worker, ready in self.owed.items() if worker not in workers}
        self._in_order()
        return self._deliver(workers)

    def drop_steps(self) -> None:
        """Have the next call wait for the steps in flight, and return none of them."""
        self.fast_path_ok, self.interrupted, self.owed, self._sending = False, True, {}, None
        self.returned, self.returned_ids, self.env_steps.steps = self.transport.everyone, None, []

    def reset(self, requests: Requests, *, whole: bool, operation: int = RESET) -> Batch:
        workers = list(requests)
        transport, timelines = self.transport, self._timelines.copy()
        envs = [transport.shards[w][i] for w in workers for i in requests[w]]
        if whole:
            self.env_steps.steps = []
        is_owed = not self.env_steps.envs().isdisjoint(envs)
        if is_owed or not (whole or self.interrupted or self.owed.keys().isdisjoint(workers)):
            raise UsageError("these envs are still stepping: call recv() before a partial reset")
        timelines[[transport.env_ids[env] for env in envs]] = next(self._numbers)
        self._timelines = timelines
        return self.write_rows(operation, requests)

    def write_rows(self, operation: int, requests: Requests) -> Batch:
        """Give a command that makes a batch, and wait for it. Steps that were owed are dropped."""
        workers = list(requests)
        self.env_steps.finish(requests)
        self.fast_path_ok, self.interrupted = False, True
        self._wait_idle(workers)
        self.owed = {w: ready for w, ready in self.owed.items() if w not in requests}
        self._free_next_slots(workers)
        self.transport.ask(operation, requests)
        self._wait_idle(workers)
        self.was_reset = True
        self._in_order()
        if owed := self.env_steps.envs():  # whose rows would be ahead of the steps that recv has
            envs = [env for worker in workers for env in self.transport.shards[worker]]
            free = [place for place, env in enumerate(envs) if env not in owed]
            return self._deliver_envs(ChosenFrame(self.transport.frame(workers), free).copy())
        return self._deliver(workers)

    def step_chunk(self, columns: Sequence[np.ndarray]) -> Batch:
        transport, everyone = self.transport, self.transport.everyone
        field = transport.frame(everyone).per_env
        lengths = field("episode_length") * (field("phase") == _RUNNING)
        self.drop_steps()
        self.keeper.free_slots()
        transport.step_chunk(columns)
        self._in_order()
        return self._deliver(
            everyone, transport.frame(everyone).per_env("episode_length") - lengths
        )

    def begin_roll(self) -> Arrays:
        """Return where the envs stand, for ``rollout_of``."""
        self.drop_steps()
        return start_arrays(self.current_frame())

    def start_roll(self, request: Request) -> Arrays:
        start = self.begin_roll()
        self.keeper.free_slots()
        if self.transport.shares_rollouts:
            request = request._replace(buffer=self.keeper.free_a_buffer())
        self.transport.start_roll(request)
        return start

    def finish_roll(self, request: Request, start: Arrays) -> Rollout:
        arrays, failure = self.transport.finish_roll()
        self._in_order()
        if failure:
            text = f"the policy failed:\n{printable(failure.traceback)}"
            raise remote_error(failure.data, text) or EnvloomError(text)
        if self.transport.shares_rollouts:
            arrays = self.keeper.rollout_arrays(arrays)
        rollout = self.rollout_of(arrays, request, start)
        self._hear_alerts(rollout.batch, rollout)
        return rollout

    def rollout_of(
        self, arrays: Mapping[str, np.ndarray], request: Request, start: Arrays
    ) -> Rollout:
        self.returned = self.transport.everyone
        frame = self.transport.frame(self.returned).copy()
        frame.timelines_by_id = self._timelines
        last = [arrays[name][request.steps & 1].copy() for name, *_ in request.state_entries()]
        state = request.state_form.build(last) if request.state_form else None
        return Rollout(ChainMap(start, arrays), Batch(frame), state)  # type: ignore[arg-type]

    def call(self, requests: Requests) -> list[Reply]:
        """Every env's reply, in the order of the requests."""
        workers, dropped = list(requests), self.interrupted
        self.env_steps.finish(requests)
        self.fast_path_ok, self.interrupted = False, True
        self._wait_idle(workers)
        self.transport.ask(CALL, requests)
        self._wait_idle(workers)
        if not (dropped and self.owed):
            self._in_order()
        return [reply for worker in workers for reply in self.transport.reply(worker)]

    def current_frame(self) -> Frame:
        if not self.was_reset:
            raise UsageError("call reset() first")
        self._wait_idle(self.transport.everyone)
        return self.transport.frame(self.transport.everyone, kept=True)

    def _in_order(self) -> None:
        self._next_slot, self.interrupted = 1 - self.transport.slot(0), False
        is_free = not (self.owed or self.rolling)
        self.fast_path_ok = self._has_fast_path and self.was_reset and is_free

    def _wait_idle(self, workers: Sequence[int]) -> None:
        """Wait for some workers. Steps that they owe stay for ``collect``."""
        self.transport.wait_idle(workers)
        self.owed = {worker: self.transport.is_done(worker) for worker in self.owed}

    def _first_ready(self) -> Sequence[int]:
        """Enough ready workers for a batch, or all that are owed. Oldest first, so none starves."""
        workers, size = [], 0
        for worker, ready in self.owed.items():
            if ready:
                workers.append(worker)
                size += self._sizes[worker]
                if size >= self.batch_size:
                    return sorted(workers)
        return sorted(workers) if len(workers) == len(self.owed) else ()

    def _free_next_slots(self, workers: Sequence[int]) -> None:
        for worker in workers:
            self.keeper.free_slot(1 - self.transport.slot(worker), worker)

    def _deliver(self, workers: Sequence[int], steps_taken: np.ndarray | None = None) -> Batch:
        transport = self.transport
        places = [(transport.slot(w), w) for w in (workers[:1] if self.synchronous else workers)]
        batch = self.keeper.handout(transport.frame(workers), places).batch(self._timelines)
        frame_of(batch).steps_taken = steps_taken
        self.returned, self.returned_ids = workers, None
        self._hear_alerts(batch, None)
        return batch

    def _deliver_envs(self, frame: Frame) -> Batch:
        frame.timelines_by_id, self.returned_ids = self._timelines, frame.per_env("env_id").copy()
        self._hear_alerts(batch := Batch(frame), None)
        return batch

    def _hear_alerts(self, batch: Batch, rollout: Rollout | None) -> None:
        if self.transport.alerts[0] != self._alerts_seen:
            self._alerts_seen = self.transport.alerts[0]
            with contextlib.suppress(ServerGone):  # the batch is whole; the next call will tell
                if error := self.faults.hear(self.transport.take_alerts()):
                    error.batch, error.rollout = batch, rollout
                    raise error
