"""The watchdog ends workers that hang or pass ``memory_cap``, and says why a worker has died.

It reads the markers and the system's figures, at no cost to the workers.
"""

import contextlib
import math
import os
import re
import signal
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from envloom.server.coordinator.events import Events
from envloom.server.tracebacks import DUMP_SIGNAL, cause_of_death, cause_of_passing_the_cap
from envloom.shared import system
from envloom.shared.faults.panic import SIGNALS, Cause
from envloom.shared.faults.status import Status
from envloom.shared.memory.control import BEAT, DONE, MARKER, Control, Stage, read_mark
from envloom.shared.options import Options
from envloom.shared.protocol.messages import Died
from envloom.shared.system.memory_cap import family_of, memory_of, seconds_to_pass

MAX_DUMP = 1 << 18
_OWN_CODE_SECONDS = 5.0  # at least, since no env is at fault if a busy machine starves a worker
_DUMP_SECONDS = 0.25  # for a worker to write its stack before SIGKILL
# Under "fork" they are beneath the server's own, and are no part of the fault.
_LEARNERS_FRAMES = re.compile(r"( in forked_server\n)(?:  .*\n)*")


class Death(NamedTuple):
    """This is why a worker has ended."""

    code: Status
    cause: Cause
    hung_at: int | None  # the marker for which the watchdog ended it, if it did
    outside: bool  # another program has killed or stopped it


class _Kill(NamedTuple):
    marker: int
    message: str
    was_stopped: bool


class Watchdog:
    def __init__(self, options: Options, events: Events, words: Control, pids: np.ndarray) -> None:
        """``pids`` is kept up to date by the caller, and has 0 for a worker with no process."""
        self._events, self._control, self._pids = events, words, pids
        self._step_timeout = step = options.step_timeout
        self._limits: dict[Stage, tuple[str, float | None]] = {
            Stage.STEP: ("step_timeout", step),
            Stage.RESET: ("reset_timeout", options.reset_timeout),
            Stage.CALL: ("reset_timeout", options.reset_timeout),
            Stage.BUILD: ("start_timeout", options.start_timeout),
            Stage.RESTORE: ("restore_timeout", max(options.restore_timeout, 1.0)),
            Stage.CAPTURE: ("reset_timeout", options.reset_timeout),
            Stage.CLOSE: ("close_timeout", options.close_timeout),
            Stage.IMPORT: ("start_timeout", options.start_timeout),
            Stage.POLICY: ("step_timeout", step and max(step, _OWN_CODE_SECONDS)),
            Stage.IDLE: ("step_timeout", step and max(step, _OWN_CODE_SECONDS)),
        }
        shortest = min(limit for _, limit in self._limits.values() if limit)
        self.interval = min(max(shortest / 8, 0.01), 0.25)
        self._cap, self._looked = int(options.memory_cap or 0), time.monotonic()
        self._stalls: dict[int, tuple[tuple[int, ...], float]] = {}  # where, and for how long
        self._kills: dict[int, _Kill] = {}
        self.passed_cap: dict[int, str] = {}  # by worker: its traceback, or nothing

    def forget(self, worker: int) -> None:
        """Notes that it has made progress which its marker does not show."""
        self._stalls.pop(worker, None)

    def look_for_hangs(self, workers: np.ndarray) -> None:
        """Call it every ``interval``, with the workers that owe some work."""
        # A long gap between two looks means that we were suspended, and the workers with us.
        seconds = min(time.monotonic() - self._looked, 2 * self.interval)
        before, self._stalls, self._looked = self._stalls, {}, time.monotonic()
        for worker in workers.tolist():
            marker, done, beat = self._control.progress[worker, (MARKER, DONE, BEAT)].tolist()
            position = marker, done, beat, int(self._control.commands[worker])
            last, stalled = before.get(worker, ((), 0.0))
            stalled = stalled + seconds if position == last else 0.0
            self._stalls[worker] = position, stalled
            name, limit = self._limits[read_mark(marker)[0]]
            is_late = self._step_timeout and stalled > self._step_timeout
            if is_late and system.is_stopped(int(self._pids[worker])):
                text = "the process was stopped for longer than step_timeout"
                self._end(worker, _Kill(marker, text, True))
            elif limit is not None and stalled > limit:
                self._end(worker, _Kill(marker, f"no answer within {name} ({limit:g} s)", False))

    def look_at_memory(
        self, workers: np.ndarray, spared: int, orphans: Mapping[int, list[int]]
    ) -> float:
        """Returns the seconds within which to look again. ``orphans`` are by their worker's pid.

        A worker sees only its private memory, and only once a call has returned.
        """
        markers, soonest = self._control.progress[workers, MARKER].tolist(), math.inf
        for worker, marker in zip(workers.tolist(), markers, strict=True):
            family = family_of(pid := int(self._pids[worker]), orphans.get(pid, ()))
            size = memory_of(family, self._cap, spared)
            soonest = min(soonest, seconds := seconds_to_pass(size, self._cap))
            if size > self._cap:
                is_deaf = worker in self._kills and seconds < 0  # as in one long system call
                if worker not in self._kills:
                    self.passed_cap.setdefault(worker, "")
                    self._end(worker, _Kill(marker, "", False))
                for each in family if is_deaf else family[1:]:
                    with contextlib.suppress(OSError):
                        os.kill(each, signal.SIGKILL)
        return soonest

    def _end(self, worker: int, kill: _Kill) -> None:
        def send(number: int) -> None:
            if self._kills.get(worker) is kill:  # and so it has not been judged yet
                with contextlib.suppress(ProcessLookupError):  # its reaper ends its group
                    os.kill(pid, number)

        if (pid := int(self._pids[worker])) and self._kills.setdefault(worker, kill) is kill:
            send(signal.SIGKILL if kill.was_stopped else DUMP_SIGNAL)
            self._events.after(_DUMP_SECONDS, lambda: send(signal.SIGKILL))

    def judge(self, worker: int, died: Died, dumped: bytes, spared: int) -> Death:
        """``dumped`` is what the worker wrote of its stack. The watchdog then forgets it."""
        self.forget(worker)
        kill, stack = self._kills.pop(worker, None), self.passed_cap.pop(worker, None)
        dump = _LEARNERS_FRAMES.sub(r"\1", dumped.decode(errors="replace"))
        if stack is not None or 0 < self._cap < died.peak_memory - spared:  # and was refused more
            stack = stack or cause_of_death("", dump, None, hung=True).traceback
            code, cause = Status.OUT_OF_MEMORY, cause_of_passing_the_cap(self._cap, stack)
        elif kill:
            number = signal.SIGSTOP if kill.was_stopped else None
            code, cause = Status.TIMEOUT, cause_of_death(kill.message, dump, number, hung=True)
        else:
            how = ending(died.code), dump, -died.code if died.code < 0 else None
            code, cause = Status.CRASH, cause_of_death(*how, hung=False)
        outside = kill.was_stopped if kill else died.code == -signal.SIGKILL
        return Death(code, cause, kill.marker if kill else None, outside)


def ending(code: int) -> str:
    """Puts a process's exit code into words."""
    if code >= 0:
        return f"the process exited with code {code}"
    name = SIGNALS[-code].name if -code in SIGNALS else f"signal {-code}"
    outside = " (from outside, or by the out-of-memory killer)" if -code == signal.SIGKILL else ""
    return f"the process was killed by {name}{outside}"
