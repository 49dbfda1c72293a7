"""A thread that kills and stops one pool's workers at random moments, and no other process."""

from __future__ import annotations

import contextlib
import os
import random
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterable

from envloom.client.pool import Pool
from envloom.shared import system
from envloom.shared.protocol.channel import readable
from envloom.stress.leaks import lineage

_STOPS = 0.1  # of the signals; each costs a timeout
_SECOND_BLOWS = 0.4  # of the kills, which are followed by one at the replacement as it recovers
# After five kills in one restore the pool may give an episode up. Two between a worker's batches
# stay short of that, so that every COLLATERAL row is a failure.
_SIGNALS_PER_BATCH = 2


class Signaller:
    """It also ends the server if no batch comes for ``patience`` seconds, and sets ``hung``."""

    def __init__(self, pool: Pool, seed: int, interval: float | None, patience: float) -> None:
        self.signalled: set[int] = set()
        self.hung = False
        self._pool, self._interval, self._patience = pool, interval, patience
        self._random = random.Random(seed)
        self._blows: Counter[int] = Counter()
        self._dying: list[int] = []  # pidfds
        self._fed = time.monotonic()
        self._lock = threading.Lock()
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._run, name="signaller", daemon=True)

    def __enter__(self) -> Signaller:
        self._server = os.pidfd_open(self._pool.server_pid)  # our child, and not yet reaped
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._thread.join()
        for descriptor in self._dying:
            _send(descriptor, signal.SIGKILL)  # leave none stopped
        for descriptor in (self._server, *self._dying):
            os.close(descriptor)

    def answered(self, workers: Iterable[int]) -> None:
        """These workers have returned a batch."""
        self._fed = time.monotonic()
        for worker in workers:
            self._blows[worker] = 0

    def cease(self) -> bool:
        """Send no more signals. True once every worker that got one has ended."""
        with self._lock:
            self._interval = None
            self._forget_the_dead()
            return not self._dying

    def _run(self) -> None:
        while not self._leaving.wait(self._pause()):
            if time.monotonic() - self._fed > self._patience:
                self.hung = True
                _send(self._server, signal.SIGKILL)
                return
            worker = self._random.randrange(len(self._pool.worker_pids))
            if self._random.random() < _STOPS:
                self._strike(worker, signal.SIGSTOP)
            elif self._strike(worker, signal.SIGKILL) and self._random.random() < _SECOND_BLOWS:
                self._await_replacement(worker)
                self._strike(worker, self._random.choice([signal.SIGKILL] * 9 + [signal.SIGSTOP]))

    def _pause(self) -> float:
        interval = self._interval
        return min(self._random.expovariate(1 / interval), 1.0) if interval else 0.1

    def _await_replacement(self, worker: int) -> None:
        deadline = time.monotonic() + 0.5
        while self._pool.worker_pids[worker] in self.signalled and time.monotonic() < deadline:
            time.sleep(0.0005)
        time.sleep(self._random.uniform(0, 0.015))

    def _strike(self, worker: int, number: int) -> bool:
        with self._lock:
            self._forget_the_dead()
            pid = self._pool.worker_pids[worker]
            spared = pid in self.signalled or self._blows[worker] >= _SIGNALS_PER_BATCH
            descriptor = None if spared or not self._interval else system.watch_process(pid)
            if descriptor is None:
                return False
            # The descriptor names one process for good. If the pid has since gone to another,
            # whichever of them this describes, the signal reaches nobody.
            ours = lineage(lineage(pid).parent).parent == self._pool.server_pid
            if not (ours and _send(descriptor, number)):
                os.close(descriptor)
                return False
            self.signalled.add(pid)
            self._blows[worker] += 1
            self._dying.append(descriptor)
            return True

    def _forget_the_dead(self) -> None:
        for descriptor in readable(self._dying, 0):
            self._dying.remove(descriptor)
            os.close(descriptor)


def _send(descriptor: int, number: int) -> bool:
    with contextlib.suppress(ProcessLookupError):
        signal.pidfd_send_signal(descriptor, number)
        return True
    return False
