"""Ready-first steps of some of a shard's envs.

A worker takes one command at a time, and each overwrites the rows of the one before last. So envs
that are sent to a busy worker wait here, and the rows of a finished step are copied out at once.
A KeyboardInterrupt may come between any two lines, and ``_advance`` then picks up from there.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from envloom.client.core.countdown import Countdown
from envloom.client.core.transport import Transport
from envloom.client.frames import ChosenFrame, Frame, JoinedFrame
from envloom.client.keeping.keeper import Keeper
from envloom.shared.memory.control import STEP_SOME


@dataclass(eq=False)
class _Step:
    worker: int
    envs: list[int]  # positions within the pool
    slot: int | None = None  # into which it goes, once its command is about to be given
    rows: Frame | None = None  # once it is done


class EnvSteps:
    """This holds all the steps that ``recv`` owes, for as long as any is of part of a shard."""

    def __init__(self, transport: Transport, keeper: Keeper) -> None:
        self._transport, self._keeper = transport, keeper
        self.steps: list[_Step] = []  # the oldest first
        self.is_in_use = False  # by the call that a signal handler has interrupted

    def envs(self) -> set[int]:
        return {env for step in self.steps for env in step.envs}

    def adopt(self, workers: Iterable[int]) -> None:
        """Takes over the steps of whole shards that these workers have been given."""
        shards, slot, held = self._transport.shards, self._transport.slot, self.envs()
        self.steps += [_Step(w, [*shards[w]], slot(w)) for w in workers if shards[w][0] not in held]

    def send(self, envs_by_worker: dict[int, list[int]]) -> None:
        """Their actions have been written."""
        waiting = {step.worker: step.envs for step in self.steps if step.slot is None}
        begun = [step for step in self.steps if step.slot is not None]
        for worker, envs in envs_by_worker.items():
            waiting[worker] = sorted([*waiting.get(worker, ()), *envs])
        self.steps = begun + [_Step(worker, envs) for worker, envs in waiting.items()]
        self._advance()

    def finish(self, workers: Collection[int]) -> None:
        """Waits until these workers are free for another command. Their rows stay owed."""
        while busy := [worker for worker in self._advance() if worker in workers]:
            self._wait(busy, None)

    def collect(self, size: int, countdown: Countdown) -> Frame:
        """Returns the oldest steps that are done and make up so many envs, or else all."""
        left = math.inf
        while True:
            busy, ready, count = self._advance(), [], 0
            for step in self.steps:
                if step.rows and count < size:
                    ready.append(step)
                    count += len(step.envs)
            if count >= size or not busy:
                break
            if not left:
                raise countdown.error()
            self._wait(busy, left := countdown.left())
        frame = JoinedFrame([x.rows for x in sorted(ready, key=lambda x: x.envs) if x.rows]).copy()
        self.steps = [step for step in self.steps if step not in ready]
        return frame

    def _wait(self, workers: list[int], timeout: float | None) -> None:
        self._transport.nudge(workers)
        self._transport.finished(workers, timeout)

    def _advance(self) -> list[int]:
        """Copies out what is done, and gives free workers their next steps. Returns the busy."""
        busy: dict[int, None] = {}
        try:
            self.is_in_use = True
            for step in self.steps:
                if step.rows is None and step.worker not in busy and not self._go_on(step):
                    busy[step.worker] = None
        finally:
            self.is_in_use = False
        return list(busy)

    def _go_on(self, step: _Step) -> bool:
        transport, worker = self._transport, step.worker
        places = [env - transport.shards[worker].start for env in step.envs]
        if step.slot != transport.slot(worker):
            if not transport.is_done(worker):  # with a call that was interrupted
                return False
            step.slot = 1 - transport.slot(worker)
            self._keeper.free_slot(step.slot, worker)
            transport.ask(STEP_SOME, {worker: {"moving": places}})
        if transport.is_done(worker):
            transport.finished([worker], 0)  # which orders the reads of its rows
            step.rows = ChosenFrame(transport.frame([worker]), places).copy()
        return step.rows is not None
