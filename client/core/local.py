"""The learner's side of the hot path: write a command, and wait until it is done.

Shared memory holds the truth about what is in flight, and a command reaches all its workers in
one store. So after a KeyboardInterrupt at any point, ``wait_idle`` can pick up where things stand.
Workers are numbered from 0 within the lease here, and envs likewise.
"""

import math
import pickle
import time
from collections.abc import Callable, Sequence
from os import read
from typing import cast

import numpy as np

from envloom.client.core.connection import LOOK_SECONDS, Connection
from envloom.client.frames import Frame, GatheredFrame, JoinedFrame, SlotFrame
from envloom.shared import system
from envloom.shared.faults.panic import Alert, Panic
from envloom.shared.memory import control
from envloom.shared.memory.buffers import KEPT, Buffers
from envloom.shared.memory.control import (
    CALL,
    NEXT_COMMAND,
    RESET,
    STEP,
    Control,
    Reply,
    Requests,
)
from envloom.shared.memory.doorbell import Poller, fence, order, ring
from envloom.shared.memory.mailbox import Mailboxes
from envloom.shared.protocol.channel import readable
from envloom.shared.protocol.stats import Stats
from envloom.shared.speedups import publish

_MAX_CACHED_FRAMES = 4096
_EVERY_16TH = 15 * NEXT_COMMAND


class _AnyDone:
    """Reads as a word that rises when one of some workers is done."""

    def __init__(
        self, done_of: Callable[[Sequence[int]], list[int]], workers: Sequence[int]
    ) -> None:
        self._done_of, self._workers = done_of, workers

    def __getitem__(self, _: int) -> int:
        return len(self._done_of(self._workers))


class LocalTransport:
    def __init__(self, connection: Connection, lease: range | None = None) -> None:
        """``lease`` may name just some of the connection's workers."""
        self.connection = connection
        self.layout = layout = connection.layout()
        leased, descriptors = range(*connection.welcome.workers), connection.welcome.fds
        self._lease = lease = lease or leased
        self.control = words = Control.map(descriptors[0], len(layout.shards))
        self.buffers = buffers = Buffers(layout, *descriptors[1 : -2 * len(leased)])
        bells = descriptors[-2 * len(leased) :]

        shards = layout.shards[lease.start : lease.stop]
        envs = range(shards[0].start, shards[-1].stop)
        self.env_ids = range(layout.first_env_id + envs.start, layout.first_env_id + envs.stop)
        self.shards = [range(x.start - envs.start, x.stop - envs.start) for x in shards]
        self.everyone = range(len(lease))
        self.server_pid: int = connection.welcome.pid
        self.actions: Sequence[np.ndarray | Mailboxes | list[bytes]] = buffers.actions(envs)
        self.alerts: Sequence[int] = words.alerts.data
        self._requests: Mailboxes = buffers.part("requests", lease)
        self._replies: Mailboxes = buffers.part("replies", lease)
        self._commands = words.commands[lease.start : lease.stop]
        self._command = self._commands.data
        self._go = [bells[leased.index(worker)] for worker in lease]
        self._done_bells = [bells[len(leased) + leased.index(worker)] for worker in lease]
        self._done = [words.progress[worker, :1].data for worker in lease]
        self._asleep = words.asleep[lease.start : lease.stop].data
        self._awaited = words.awaited[lease.start : lease.stop].data
        self._places = words.places[lease.start : lease.stop]
        self._apart = self._places[:, control.APART] = not system.yields_to(self.server_pid)
        self._poll = Poller().poll
        self._both_slots = {name: buffers[f"slots/{name}"] for name in layout.slot_fields}
        self._frames: dict[tuple[int, int, int], SlotFrame] = {}
        self.whole: Sequence[Frame] = [SlotFrame(buffers, slot, lease) for slot in (0, 1)]
        self._sequence = int(self._commands.max()) // NEXT_COMMAND * NEXT_COMMAND

        # The learner before may have died mid-step, and left its workers in different slots.
        self.wait_idle(self.everyone)
        if strays := [w for w in self.everyone if self.slot(w) != self.slot(0)]:
            self.ask(RESET, {worker: {} for worker in strays})
            self.wait_idle(strays)

    def slot(self, worker: int) -> int:
        return self._command[worker] & 1

    def step_everyone(self, slot: int) -> None:
        """The whole of a synchronous step: ``start`` and ``wait_idle`` in one."""
        self._sequence = sequence = self._sequence + NEXT_COMMAND
        word = sequence | STEP | slot
        if publish(self._command, word, self._asleep) or self._apart or not sequence & _EVERY_16TH:
            self._ring(self.everyone)
        for worker, done in enumerate(self._done):
            if done[0] != word and (
                (self._apart and self._in_the_way()) or not self._poll(done, word - 1)
            ):
                self._sleep([worker], math.inf)
        if order:
            order()

    def start(self, operation: int, workers: Sequence[int]) -> None:
        self._sequence += NEXT_COMMAND
        word, flip = self._sequence | operation, operation != CALL
        command = self._command
        if order:
            order()
        if len(workers) == 1:
            command[workers[0]] = word | (command[workers[0]] & 1) ^ flip
        else:
            self._commands.put(workers, [word | (command[w] & 1) ^ flip for w in workers])
        fence()
        self._ring(workers)

    def _ring(self, workers: Sequence[int]) -> None:
        """Those that sleep. One on this core comes last, since it may take the core at once."""
        here = self._places[:, control.LEARNER_CORE] = system.current_core()
        sleepers = [worker for worker in workers if self._asleep[worker]]
        if len(sleepers) > 1:
            sleepers.sort(key=(self._places[:, control.CORE] == here).tolist().__getitem__)
        for worker in sleepers:
            ring(self._go[worker])

    def ask(self, operation: int, requests: Requests) -> None:
        for worker, request in requests.items():
            self._requests[worker] = pickle.dumps(request)
        self.start(operation, list(requests))

    def reply(self, worker: int) -> list[Reply]:
        return pickle.loads(self._replies[worker])

    def is_done(self, worker: int) -> bool:
        return self._done[worker][0] == self._command[worker]

    def nudge(self, workers: Sequence[int]) -> None:
        for worker in workers:
            if not self.is_done(worker):
                ring(self._go[worker])

    def wait_idle(self, workers: Sequence[int]) -> None:
        self.nudge(workers)
        for worker in workers:
            self.finished([worker], None)

    def finished(self, workers: Sequence[int], timeout: float | None) -> list[int]:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        if not (done := self._done_of(workers)) and timeout != 0:
            if not (self._apart and self._in_the_way()):
                self._poll(cast(memoryview, _AnyDone(self._done_of, workers)), 0)
            done = self._done_of(workers) or self._sleep(workers, deadline)
        if order:
            order()
        return done

    def _in_the_way(self) -> bool:
        """Whether polling would hold up a worker on this core."""
        return system.current_core() in self._places[:, control.CORE].tolist()

    def _done_of(self, workers: Sequence[int]) -> list[int]:
        return [w for w in workers if self._done[w][0] == self._command[w]]

    def _sleep(self, workers: Sequence[int], deadline: float) -> list[int]:
        bells = [self._done_bells[worker] for worker in workers]
        for worker in workers:
            self._awaited[worker] = 1
        fence()
        while not (done := self._done_of(workers)) and (left := deadline - time.monotonic()) > 0:
            rung = readable(bells, min(left, LOOK_SECONDS))
            if b"" in [read(bell, 256) for bell in rung] and not self._done_of(workers):
                raise self.connection.gone()
            if not rung:
                self.connection.mind_a_stop()
        for worker in workers:
            self._awaited[worker] = 0
        return done

    def frame(self, workers: Sequence[int], *, kept: bool = False) -> Frame:
        command, first, last = self._command, workers[0], workers[-1]
        slots = [(command[worker] & 1) + KEPT * kept for worker in workers]
        if last - first == len(workers) - 1 and len(set(slots)) == 1:
            return self._slot_frame(slots[0], first, last + 1)
        parts = [self._slot_frame(slot, w, w + 1) for slot, w in zip(slots, workers)]  # noqa: B905
        return JoinedFrame(parts) if kept else GatheredFrame(self._both_slots, parts)

    def _slot_frame(self, slot: int, start: int, stop: int) -> SlotFrame:
        frame = self._frames.get((slot, start, stop))
        if frame is None:
            if len(self._frames) >= _MAX_CACHED_FRAMES:
                self._frames.clear()
            frame = SlotFrame(self.buffers, slot, self._lease[start:stop])
            self._frames[slot, start, stop] = frame
        return frame

    def worker_pids(self) -> list[int]:
        return self.control.notices[self._lease.start : self._lease.stop, control.PID].tolist()

    def take_alerts(self) -> list[Alert]:
        return self.connection.alerts()

    def panics(self) -> list[Panic]:
        return self.connection.panics()[0]

    def stats(self) -> Stats:
        return self.connection.stats()

    def close(self) -> None:
        self.connection.close()
