"""A rollout whose policy runs in the learner, on one group of envs while the others step."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from envloom.client.batch import Batch, frame_of
from envloom.client.core.countdown import Countdown
from envloom.client.core.rollouts.acting import Acting, Record, changed_extras, copy_fields
from envloom.client.core.rollouts.arrays import Arrays, Entry, Request, entries
from envloom.client.core.rollouts.draws import Draws
from envloom.client.core.scheduler import StepScheduler
from envloom.client.core.transport import write_actions
from envloom.client.frames import Frame
from envloom.client.keeping.batches import HandedFrame
from envloom.client.rollout import Rollout
from envloom.shared.errors import EnvPanic, FaultBudgetError, UsageError


class LearnerRollout:
    """Its ``run`` takes the steps. ``halted`` ends it early, from any thread."""

    def __init__(
        self, scheduler: StepScheduler, request: Request, policy: Callable[..., Any]
    ) -> None:
        self._scheduler, self._request, self._policy = scheduler, request, policy
        self._transport = transport = scheduler.transport
        self._per_env = len(transport.layout.spec.agents) or 1
        self._arrays = self._lay_out(entries(transport.layout))
        for k, part in enumerate(request.state):
            self._arrays[f"state.{k}"] = np.stack([part, part])
        self._extras: tuple[tuple[Entry, ...], Arrays] | None = None
        self._error: EnvPanic | FaultBudgetError | None = None
        self.halted = threading.Event()

    def run(self) -> Rollout:
        scheduler, request = self._scheduler, self._request
        start = scheduler.begin_roll()
        groups = [self._group(x) for x in scheduler.groups or [self._transport.everyone]]
        self._transport.draws = request.first_draw + request.steps
        try:
            for _ in range(request.steps + 1):
                if self.halted.is_set():
                    raise UsageError("the rollout was dropped")
                for group in groups:
                    next(group)
        except BaseException:
            scheduler.drop_steps()
            raise
        extras = self._extras[1] if self._extras else {}
        arrays = self._arrays | {f"extra.{name}": x for name, x in extras.items()}
        rollout = scheduler.rollout_of(arrays, request, start)
        if self._error:
            self._error.batch, self._error.rollout = rollout.batch, rollout
            raise self._error
        return rollout

    def _group(self, workers: Sequence[int]) -> Iterator[None]:
        """Play one group's part, and pause wherever the group is stepping."""
        transport, request, layout = self._transport, self._request, self._transport.layout
        envs = slice(transport.shards[workers[0]].start, transport.shards[workers[-1]].stop)
        rows = slice(envs.start * self._per_env, envs.stop * self._per_env)
        record = Record(layout, {name: x[:, rows] for name, x in self._arrays.items()})
        lay_out, ids = partial(self._extras_of, rows), transport.env_ids[envs]
        acting = Acting(self._policy, layout, ids, record, request.state_form, lay_out)
        frame: Frame = transport.frame(workers, kept=True).copy()
        batch, draws = Batch(frame), Draws(int(frame.per_env("seed_origin")[0, 0]), envs.start)
        for step in range(request.steps):
            copy_fields(record.before, frame, step)
            acting.act(step, batch, draws.generator(request.first_draw + step))
            shape = len(ids), *layout.agent_shape
            chosen = [x[step].reshape(*shape, *x.shape[2:]) for x in record.actions]
            write_actions(transport, envs, chosen)
            self._scheduler.start(workers)
            yield
            batch = self._receive(workers)
            frame = cast(HandedFrame, frame_of(batch)).source
            copy_fields(record.after, frame, step)
            if layout.same_step:
                record.put_finals(frame, step)
        yield

    def _receive(self, workers: Sequence[int]) -> Batch:
        try:
            return self._scheduler.collect(Countdown(None), workers)
        except (EnvPanic, FaultBudgetError) as error:  # a rollout runs to its end first
            if not self._error or (type(self._error), type(error)) == (EnvPanic, FaultBudgetError):
                self._error = error
            batch: Batch = error.batch
            return batch

    def _lay_out(self, wanted: Sequence[Entry], prefix: str = "") -> Arrays:
        size = self._request.steps, len(self._transport.env_ids) * self._per_env
        room_for = self._scheduler.keeper.spares.room_for
        return {
            name: room_for(prefix + name, (*size, *shape), np.dtype(dtype))
            for name, dtype, shape in wanted
        }

    def _extras_of(self, rows: slice, wanted: tuple[Entry, ...]) -> Arrays:
        self._extras = self._extras or (wanted, self._lay_out(wanted, "extra."))
        if wanted != self._extras[0]:
            raise changed_extras(self._extras[0], wanted)
        return {name: array[:, rows] for name, array in self._extras[1].items()}
