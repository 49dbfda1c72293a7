"""A thread that kills and stops one pool's workers, standbys and template, and no other process."""

from __future__ import annotations

import contextlib
import os
import random
import signal
import threading
import time
from collections import Counter
from collections.abc import Iterable

from envloom.shared import system
from envloom.shared.errors import Refused
from envloom.shared.memory.control import PID, STANDBY, Control
from envloom.shared.protocol.channel import readable
from envloom.stress.leaks import descendants, template_of

_TARGETS = ["worker"] * 6 + ["standby"] * 3 + ["template"]
_STOPS = {"worker": 0.03, "standby": 0.3, "template": 0.3}  # a stopped worker costs a timeout
_RENEWALS = 0.3  # of the signals, which wait for a new standby
_SECOND_BLOWS = 0.4  # of the kills, which are followed by another signal as the pool recovers
# After five kills in one restore the pool may give an episode up. Two between a worker's batches
# stay short of that, so that no signal excuses a COLLATERAL row.
_SIGNALS_PER_BATCH = 2
_TEMPLATE = -1  # in place of a worker's index


class Signaller:
    """It also ends the server if no batch comes for ``patience`` seconds, and sets ``hung``."""

    def __init__(
        self, server_pid: int, words: Control, seed: int, interval: float | None, patience: float
    ) -> None:
        self.sent: Counter[tuple[str, str]] = Counter()  # by what was done, and at which moment
        self.workers: set[int] = set()  # that got a signal
        self.standbys: set[int] = set()  # the same; one may have just become a worker
        self.templates_killed = 0
        self.hung = False
        self._server_pid, self._words = server_pid, words
        self._interval, self._patience = interval, patience
        self._random = random.Random(seed)
        self._blows: Counter[int] = Counter()
        self._dying: list[int] = []  # pidfds
        self._fed = time.monotonic()
        self._lock = threading.Lock()
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._run, name="signaller", daemon=True)

    def __enter__(self) -> Signaller:
        server = system.watch_process(self._server_pid)  # our child, and not yet reaped
        if server is None:
            raise Refused("a stress run needs Linux 5.3, to be sure which processes it signals")
        self._server = server
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._thread.join()
        for descriptor in self._dying:
            _send(descriptor, signal.SIGKILL)  # leave no worker stopped
        for descriptor in (self._server, *self._dying):
            os.close(descriptor)
        del self._words  # which would keep the segment mapped

    def answered(self, workers: Iterable[int]) -> None:
        """These workers have returned a batch."""
        self._fed = time.monotonic()
        for worker in (*workers, _TEMPLATE):
            self._blows[worker] = 0

    def cease(self) -> bool:
        """Send no more signals. True once every process that must end of one has ended."""
        with self._lock:
            self._interval = None
            self._forget_the_dead()
            return not self._dying

    def strike(self, target: str, worker: int, pid: int, number: int, moment: str) -> bool:
        """Signal ``pid``, if it is proved to be this pool's."""
        with self._lock:
            self._forget_the_dead()
            worker = _TEMPLATE if target == "template" else worker
            spent = self._blows[worker] >= _SIGNALS_PER_BATCH
            spared = spent or pid in (0, self._server_pid) or pid in self.workers
            descriptor = None if spared or not self._interval else system.watch_process(pid)
            if descriptor is None:
                return False
            # Only the server's descendants are signalled. The descriptor names one process
            # for good: if the pid has since gone to another, the signal reaches nobody.
            sent = pid in descendants(self._server_pid) and _send(descriptor, number)
            killed = number == signal.SIGKILL
            if sent and (killed or target == "worker"):
                self._dying.append(descriptor)
            else:
                os.close(descriptor)
            if sent:
                self.sent[f"{'kill' if killed else 'stop'} {target}", moment] += 1
                if target == "template":
                    self.templates_killed += killed
                else:
                    (self.workers if target == "worker" else self.standbys).add(pid)
                self._blows[worker] += 1
            return sent

    def _run(self) -> None:
        chance = self._random
        while not self._leaving.wait(self._pause()):
            if time.monotonic() - self._fed > self._patience:
                self.hung = True
                _send(self._server, signal.SIGKILL)
                return
            worker = chance.randrange(len(self._words.commands))
            renews = chance.random() < _RENEWALS and self._await_renewal(worker)
            heir = self._pid("standby", worker)
            hit = self._strike_one(worker, "renewal" if renews else "any", 0)
            if hit and chance.random() < _SECOND_BLOWS:
                time.sleep(chance.uniform(0, 0.1) ** 2)
                self._strike_one(worker, "takeover", heir)

    def _strike_one(self, worker: int, moment: str, heir: int) -> bool:
        """True if a worker dies of it. ``heir`` is the standby that is to take its place."""
        target = self._random.choice(_TARGETS)
        number = signal.SIGSTOP if self._random.random() < _STOPS[target] else signal.SIGKILL
        pid = self._pid(target, worker)
        if target == "worker" and pid in self.workers:
            target, pid = "standby", heir
        sent = self.strike(target, worker, pid, number, moment)
        return sent and number == signal.SIGKILL and target != "standby"

    def _pid(self, target: str, worker: int) -> int:
        if target == "template":
            return template_of(self._server_pid)
        words = self._words
        return int(
            words.notices[worker, PID] if target == "worker" else words.progress[worker, STANDBY]
        )

    def _pause(self) -> float:
        interval = self._interval
        return min(self._random.expovariate(1 / interval), 5.0) if interval else 0.1

    def _await_renewal(self, worker: int) -> bool:
        """Until the worker has named a new standby, and has the old one yet to end."""
        old, deadline = self._pid("standby", worker), time.monotonic() + 0.05
        while old and self._interval and time.monotonic() < deadline:
            if self._pid("standby", worker) != old:
                return True
            time.sleep(0.0002)
        return False

    def _forget_the_dead(self) -> None:
        for descriptor in readable(self._dying, 0):
            self._dying.remove(descriptor)
            os.close(descriptor)


def _send(descriptor: int, number: int) -> bool:
    with contextlib.suppress(ProcessLookupError):
        system.signal_watched(descriptor, number)
        return True
    return False
