"""Applies the timeouts and ``memory_cap`` to an async pool's workers, and judges their deaths."""

import contextlib
import math
import os
import signal
import time
from typing import NamedTuple

import numpy as np

from envloom.server.coordinator.memory_watch import MemoryWatch
from envloom.server.coordinator.shard_state import ending
from envloom.server.coordinator.watchdog import Watchdog
from envloom.server.tracebacks import DUMP_SIGNAL, cause_of_death, cause_of_passing_the_cap
from envloom.shared.asynchronous.folders import Folders
from envloom.shared.asynchronous.table import Table
from envloom.shared.faults.panic import Cause
from envloom.shared.faults.status import Status
from envloom.shared.memory.control import DONE, IDLE_MARK, MARKER
from envloom.shared.options import Options

_DUMP_SECONDS = 0.25  # for a worker to write its stack before SIGKILL
_IDLE_PAUSE = 0.5  # between two looks at the memory of workers that are in no call
_MAX_DUMP = 1 << 18


class _Stopping(NamedTuple):
    code: Status
    message: str
    kill_at: float


class Oversight:
    def __init__(self, options: Options, table: Table, folders: Folders) -> None:
        self._table, self._folders, self._cap = table, folders, int(options.memory_cap or 0)
        self._watchdog, self._looked = Watchdog(options, table.control), time.monotonic()
        self._of_busy, self._of_all = MemoryWatch(self._cap), MemoryWatch(self._cap, _IDLE_PAUSE)
        self._stopping: dict[int, _Stopping] = {}

    def look(self) -> float:
        """Does what is due, and returns the seconds until more is."""
        now, interval = time.monotonic(), self._watchdog.interval
        if now >= self._looked + interval:
            self._look_for_hangs(now)
        due = self._looked + interval
        if self._cap:
            for watch, only_busy in (self._of_busy, True), (self._of_all, False):
                for worker in watch.look(self._pids(only_busy)) if now >= watch.due else ():
                    self._stop(worker, Status.OUT_OF_MEMORY, "")
                due = min(due, watch.due)
        return max(due - time.monotonic(), 0)

    def _pids(self, only_busy: bool) -> dict[int, int]:
        words, pids = self._table.control, self._table.pids
        workers = np.flatnonzero(pids)
        if only_busy:
            is_asked = words.commands[workers] != words.progress[workers, DONE]
            workers = workers[is_asked | (words.progress[workers, MARKER] != IDLE_MARK)]
        return dict(zip(workers.tolist(), pids[workers].tolist(), strict=True))

    def _look_for_hangs(self, now: float) -> None:
        seconds, self._looked = now - self._looked, now
        for worker, pid in self._pids(only_busy=True).items():
            if hang := self._watchdog.look(worker, pid, seconds, owes_work=False):
                self._stop(worker, Status.TIMEOUT, hang.message)
        for worker, stopping in list(self._stopping.items()):
            if now >= stopping.kill_at:
                self._stopping[worker] = stopping._replace(kill_at=math.inf)
                self._signal(worker, signal.SIGKILL)

    def _stop(self, worker: int, code: Status, message: str) -> None:
        if worker not in self._stopping:
            self._stopping[worker] = _Stopping(code, message, time.monotonic() + _DUMP_SECONDS)
            self._signal(worker, DUMP_SIGNAL)

    def _signal(self, worker: int, number: int) -> None:
        if pid := int(self._table.pids[worker]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def judge(self, worker: int, code: int, peak: int) -> tuple[Status, Cause]:
        """Says why a worker has ended, from its exit code and its peak of memory."""
        self._watchdog.forget(worker)
        stopping, dump = self._stopping.pop(worker, None), ""
        if code:
            with contextlib.suppress(OSError), open(self._folders.stack(worker), "rb") as file:
                dump = file.read(_MAX_DUMP).decode(errors="replace")
        if stopping and stopping.code == Status.TIMEOUT:
            return Status.TIMEOUT, cause_of_death(stopping.message, dump, None, hung=True)
        if stopping or 0 < self._cap < peak:
            stack = cause_of_death("", dump, None, hung=True).traceback
            return Status.OUT_OF_MEMORY, cause_of_passing_the_cap(self._cap, stack)
        number = -code if code < 0 else None
        return Status.CRASH, cause_of_death(ending(code), dump, number, hung=False)
