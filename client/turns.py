"""Whose turn it is: which workers are stepping, which batch comes next, and which go stale.

A KeyboardInterrupt may come between any two lines. ``interrupted`` is true from before a command
is given until all is in order again, and the next call then takes stock from shared memory.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from envloom.client.alerts import Alerts
from envloom.client.barrier import Barrier
from envloom.client.batch import Batch
from envloom.client.frames import Frame
from envloom.shared.control import CALL, RESET, STEP
from envloom.shared.errors import ServerGone, UsageError


class Turns:
    def __init__(self, barrier: Barrier, batch_size: int, *, copy: bool) -> None:
        self.barrier = barrier
        self.batch_size = batch_size
        self.in_step = batch_size == len(barrier.env_ids)  # else ready-first
        self.copies = copy
        self.alerts = Alerts(barrier.layout.options.on_fault)
        self.owed: dict[int, bool] = {}  # workers whose step recv has to return: is it ready?
        self.returned: Sequence[int] = barrier.everyone  # the workers of the latest batch
        self.was_reset = False
        self.interrupted = False
        self.clear = False  # whether `step_everyone` may be called with no more checks
        self._can_be_clear = self.in_step and barrier.layout.options.autoreset != "disabled"
        self._sizes = [len(shard) for shard in barrier.shards]
        self._alerts_seen = barrier.alerts[0]
        self._handed_out: list[dict[int, Batch]] = [{}, {}]  # by slot and worker

    def step_everyone(self) -> Batch:
        """``start``, ``collect`` and ``deliver`` in one, for the usual synchronous step."""
        barrier = self.barrier
        slot = 1 - barrier.slot(0)
        handed_out = self._handed_out[slot]
        if handed_out:
            handed_out[0]._expire()
        self.clear, self.interrupted = False, True
        try:
            barrier.step_everyone(slot)
        except BaseException:
            self.owed = dict.fromkeys(barrier.everyone if barrier.slot(0) == slot else (), False)
            raise
        self.clear, self.interrupted = True, False
        if self.copies or barrier.alerts[0] != self._alerts_seen:
            return self._deliver(barrier.everyone)
        batch = handed_out[0] = Batch(barrier.whole[slot])
        return batch

    def take_stock(self, *, wait: bool = True) -> None:
        if self.interrupted:
            barrier = self.barrier
            if wait and self.in_step:
                barrier.settle(barrier.everyone)
            else:
                barrier.nudge(barrier.everyone)
                barrier.settle([w for w in barrier.everyone if w not in self.owed])
            self.owed = {worker: barrier.is_done(worker) for worker in self.owed}

    def check_idle(self, workers: Sequence[int]) -> None:
        if not self.was_reset:
            raise UsageError("call reset() before the first step")
        dropped = self.in_step and self.interrupted  # its caller never got to see that step
        if not (dropped or self.owed.keys().isdisjoint(workers)):
            raise UsageError("these envs are still stepping: call recv() before the next send")

    def start(self, workers: Sequence[int]) -> None:
        self._expire(workers)
        self.clear, self.interrupted = False, True
        self.barrier.start(STEP, workers)
        self.owed.update(dict.fromkeys(workers, False))
        self.interrupted = False

    def collect(self, timeout: float | None) -> Batch:
        barrier, owed = self.barrier, self.owed
        if not owed:
            raise UsageError("nothing is stepping: call send() before recv()")
        deadline = None if timeout is None else time.monotonic() + timeout
        self.interrupted, expired = True, False
        missing = self.batch_size - sum([self._sizes[w] for w, ready in owed.items() if ready])
        while missing > 0 and not expired and not all(owed.values()):
            remaining = None if deadline is None else min(deadline - time.monotonic(), 86_400)
            for worker in barrier.finished(remaining):
                if owed.get(worker) is False:
                    owed[worker] = True
                    missing -= self._sizes[worker]
            expired = remaining is not None and remaining <= 0
        workers = self._first_ready()
        if workers is None:
            self.interrupted = False
            raise TimeoutError(f"no batch was ready within {timeout} seconds")
        # In one store, which an interrupt cannot split.
        self.owed = {worker: ready for worker, ready in owed.items() if worker not in workers}
        self._in_order()
        return self._deliver(sorted(workers))

    def reset(self, requests: dict[int, Any], *, whole: bool) -> Batch:
        workers = list(requests)
        if not (whole or self.interrupted or self.owed.keys().isdisjoint(workers)):
            raise UsageError("these envs are still stepping: call recv() before a partial reset")
        self.clear, self.interrupted = False, True
        self._settle(workers)
        self.owed = {w: ready for w, ready in self.owed.items() if w not in requests}
        self._expire(workers)
        self.barrier.ask(RESET, requests)
        self._settle(workers)
        self.was_reset = True
        self._in_order()
        return self._deliver(workers)

    def call(self, requests: dict[int, Any]) -> list[Any]:
        """Every env's reply, in the order of the requests."""
        workers, dropped = list(requests), self.interrupted
        self.clear, self.interrupted = False, True
        self._settle(workers)
        self.barrier.ask(CALL, requests)
        self._settle(workers)
        if not (dropped and self.owed):
            self._in_order()
        return [reply for worker in workers for reply in self.barrier.reply(worker)]

    def current_frame(self) -> Frame:
        if not self.was_reset:
            raise UsageError("call reset() first")
        self._settle(self.barrier.everyone)
        return self.barrier.frame(self.barrier.everyone)

    def finish_copies(self) -> None:
        """Wait for whatever still reads the slots, which the next learner of a lease overwrites."""
        for batches in self._handed_out:
            for wait in [fence for batch in batches.values() for fence in batch._fences]:
                wait()

    def _in_order(self) -> None:
        self.interrupted = False
        self.clear = self._can_be_clear and self.was_reset and not self.owed

    def _settle(self, workers: Sequence[int]) -> None:
        """Wait for some workers. Steps that they owe stay for ``collect``."""
        self.barrier.settle(workers)
        self.owed = {worker: self.barrier.is_done(worker) for worker in self.owed}

    def _first_ready(self) -> set[int] | None:
        """Enough ready workers for a batch, or all that are owed. Oldest first, so none starves."""
        workers, size = set(), 0
        for worker, ready in self.owed.items():
            if ready:
                workers.add(worker)
                size += self._sizes[worker]
                if size >= self.batch_size:
                    return workers
        return workers if len(workers) == len(self.owed) else None

    def _expire(self, workers: Sequence[int]) -> None:
        for worker in workers:
            batch = self._handed_out[1 - self.barrier.slot(worker)].pop(worker, None)
            if batch is not None:
                batch._expire()

    def _deliver(self, workers: Sequence[int]) -> Batch:
        barrier = self.barrier
        frame = barrier.frame(workers)
        batch = Batch(frame.copy() if self.copies else frame)
        if not self.copies:
            for worker in workers[:1] if self.in_step else workers:
                self._handed_out[barrier.slot(worker)][worker] = batch
        self.returned = workers
        if barrier.alerts[0] != self._alerts_seen:
            self._alerts_seen = barrier.alerts[0]
            with contextlib.suppress(ServerGone):  # the batch is whole; the next call will tell
                if error := self.alerts.hear(barrier.take_alerts()):
                    error.batch = batch
                    raise error
        return batch
