"""The learner's side of the hot path: write a command, and wait until it is done.

Shared memory holds the truth about what is in flight, and a command reaches all its workers in
one store. So after a KeyboardInterrupt at any point, ``wait_idle`` can pick up where things stand.
Workers are numbered from 0 within the lease here, and envs likewise.
"""

from collections.abc import Callable, Iterator, Sequence
from os import read
from time import perf_counter_ns
from typing import cast

from envloom.client.core.connection import LOOK_SECONDS, Connection
from envloom.client.core.countdown import Countdown
from envloom.client.core.mapped import MappedTransport
from envloom.client.core.rollouts.arrays import Request
from envloom.shared import system
from envloom.shared.faults.panic import Alert, Panic
from envloom.shared.memory import control
from envloom.shared.memory.buffers import BufferPlan, Buffers
from envloom.shared.memory.control import (
    GIVES_WAY,
    GOES_ON,
    NEXT_COMMAND,
    STEP,
    Control,
    Reply,
)
from envloom.shared.memory.doorbell import Poller, fence, order, ring
from envloom.shared.memory.rollout import RolloutMemory
from envloom.shared.protocol.channel import readable
from envloom.shared.protocol.stats import Stats
from envloom.shared.speedups import publish, sleep_on_word

_EVERY_16TH = 15 * NEXT_COMMAND
_PLAIN_SLEEP_MS = 100  # after which a wait also minds the server's records and stops


class _AnyDone:
    """Reads as a word that rises when one of some workers is done."""

    def __init__(
        self, done_of: Callable[[Sequence[int]], list[int]], workers: Sequence[int]
    ) -> None:
        self._done_of, self._workers = done_of, workers

    def __iter__(self) -> Iterator[int]:
        yield len(self._done_of(self._workers))


class LocalTransport(MappedTransport):
    def __init__(self, connection: Connection, lease: range | None = None) -> None:
        """``lease`` may name just some of the connection's workers."""
        self.connection = connection
        layout = connection.layout()
        leased, descriptors = range(*connection.welcome.workers), connection.welcome.fds
        lease = lease or leased
        words = Control.map(descriptors[0], len(layout.shards))
        buffers = Buffers(BufferPlan(layout), *descriptors[2 : -2 * len(leased)])
        super().__init__(words, buffers, lease, RolloutMemory(descriptors[1]))
        bells = descriptors[-2 * len(leased) :]

        self.outlasts_learner = not connection.is_private
        self.server_pid: int = connection.welcome.pid
        self._alerts_heard = self.alerts[0]
        self._go = [bells[leased.index(worker)] for worker in lease]
        self._done_bells = [bells[len(leased) + leased.index(worker)] for worker in lease]
        self._asleep = words.asleep[lease.start : lease.stop].data
        self._awaited = words.awaited[lease.start : lease.stop].data
        self._all_done = words.progress[lease.start : lease.stop, control.DONE].data
        flags = [self._awaited[worker : worker + 1] for worker in self.everyone]
        self._waits = list(zip(self.everyone, self._done, flags, self._done_bells, strict=True))
        self._places = words.places[lease.start : lease.stop]
        self._apart = self._places[:, control.APART] = not system.yields_to(self.server_pid)
        self._poll, self._workers_cores = Poller().poll, set[int]()
        self._in_turns = False  # the latest command was for only some workers

        self.halt()
        self.wait_idle(self.everyone)

    def step_everyone(self, slot: int) -> None:
        """The whole of a synchronous step: ``start`` and ``wait_idle`` in one."""
        self._sequence = sequence = self._sequence + NEXT_COMMAND
        word = sequence | STEP | slot
        if publish(self._command, word, self._asleep) or self._apart or not sequence & _EVERY_16TH:
            self._ring(self.everyone)
        self._await_everyone(word - 1)

    def _await_everyone(self, past: int) -> None:
        """Wait until each worker has done a command beyond ``past``."""
        if (self._apart and self._in_the_way()) or not self._poll(self._all_done, past):
            for worker, done, flag, bell in self._waits:
                if done[0] <= past and not sleep_on_word(done, past, flag, bell, _PLAIN_SLEEP_MS):
                    self._sleep([worker], Countdown(None))
        if order:
            order()

    def _await_chunk(self, end: int) -> None:
        self._await_everyone(end - 1)

    def start(self, operation: int, workers: Sequence[int]) -> None:
        self._in_turns = len(workers) < len(self.everyone)
        gives_way = self._in_turns and operation == STEP
        self._write_commands(operation | GIVES_WAY * gives_way, workers)
        fence()
        self._ring(workers)

    def _ring(self, workers: Sequence[int]) -> None:
        """Those that sleep. One on this core comes last, since it may take the core at once."""
        here = self._places[:, control.LEARNER_CORE] = system.current_core()
        if self._apart or self._in_turns:
            # Once for a command, and not for each worker that is waited for.
            self._workers_cores = set(self._places[:, control.CORE].tolist())
        sleepers = [worker for worker in workers if self._asleep[worker]]
        if len(sleepers) > 1:
            sleepers.sort(key=(self._places[:, control.CORE] == here).tolist().__getitem__)
        for worker in sleepers:
            ring(self._go[worker])

    def reply(self, worker: int) -> list[Reply]:
        if self.alerts[0] != self._alerts_heard:
            self._alerts_heard = self.alerts[0]
            self.connection.hear_records()
        return super().reply(worker)

    def nudge(self, workers: Sequence[int]) -> None:
        for worker in workers:
            if not self.is_done(worker):
                ring(self._go[worker])

    def start_roll(self, request: Request) -> None:
        super().start_roll(request)
        self._wake_rolling()

    def await_roll(self, timeout: float | None) -> bool:
        """Asleep, and with no flag that would have the workers ring at every step."""
        countdown = Countdown(timeout)
        while busy := self._wake_rolling():
            if not self._listen(busy, left := countdown.left(LOOK_SECONDS)):
                raise self.connection.gone()
            if not left:
                return False
        return True

    def _wake_rolling(self) -> list[int]:
        """Return the workers that have not ended their rollout, and see that they know of it."""
        busy = [w for w in self.everyone if self.control.is_rolling(self._lease[w])]
        for worker in busy:
            self.control.notices[self._lease[worker], control.ATTENTION] = perf_counter_ns()
        fence()
        self._ring(busy)
        return busy

    def _await_commands(self, workers: Sequence[int]) -> None:
        self.nudge(workers)
        for worker in workers:
            self.finished([worker], None)

    def finished(self, workers: Sequence[int], timeout: float | None) -> list[int]:
        if not (done := self._done_of(workers)) and timeout != 0:
            # Each yield of a poll would cost this process its claim to the core when it next wakes.
            if not ((self._apart or self._in_turns) and self._in_the_way()):
                self._poll(cast(memoryview, _AnyDone(self._done_of, workers)), 0)
            done = self._done_of(workers) or self._sleep(workers, Countdown(timeout))
        if order:
            order()
        return done

    def _in_the_way(self) -> bool:
        """Whether polling would hold up a worker on this core."""
        return system.current_core() in self._workers_cores

    def _done_of(self, workers: Sequence[int]) -> list[int]:
        return [w for w in workers if self._done[w][0] == self._command[w] & ~GOES_ON]

    def _sleep(self, workers: Sequence[int], countdown: Countdown) -> list[int]:
        for worker in workers:
            self._awaited[worker] = 1
        fence()
        while not (done := self._done_of(workers)) and (left := countdown.left(LOOK_SECONDS)):
            if not self._listen(workers, left) and not self._done_of(workers):
                raise self.connection.gone()
        for worker in workers:
            self._awaited[worker] = 0
        return done

    def _listen(self, workers: Sequence[int], seconds: float) -> bool:
        """Sleep until one of their bells rings. False if the server has gone."""
        rung = readable([self._done_bells[worker] for worker in workers], seconds)
        if not rung:
            if seconds >= LOOK_SECONDS:  # which it counts in
                self.connection.mind_a_stop()
            self.connection.hear_arrived_records()
        try:
            return b"" not in [read(bell, 256) for bell in rung]
        except BlockingIOError:  # a signal handler has waited here meanwhile
            return True

    def take_alerts(self) -> list[Alert]:
        return self.connection.alerts()

    def panics(self) -> list[Panic]:
        return self.connection.panics().panics

    def stats(self) -> Stats:
        return self.connection.stats()

    def close(self) -> None:
        self.connection.close()
