"""Telling a hang from the progress markers, at no cost to the workers."""

from typing import NamedTuple

from envloom.shared import system
from envloom.shared.memory import control
from envloom.shared.memory.control import Control, Stage
from envloom.shared.options import Options

_OWN_CODE_SECONDS = 5.0  # at least, since no env is at fault if a busy machine starves a worker


class Hang(NamedTuple):
    marker: int
    message: str
    stopped: bool


class Watchdog:
    def __init__(self, options: Options, words: Control) -> None:
        self._control = words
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
        self._stalls: dict[int, tuple[tuple[int, ...], float]] = {}

    def forget(self, worker: int) -> None:
        self._stalls.pop(worker, None)

    def look(self, worker: int, pid: int, seconds: float, *, owes_work: bool) -> Hang | None:
        progress = self._control.progress[worker]
        marker, done = int(progress[control.MARKER]), int(progress[control.DONE])
        command = int(self._control.commands[worker])
        owes_work = owes_work or self._control.is_rolling(worker)
        if marker == control.IDLE_MARK and command == done and not owes_work:
            self.forget(worker)
            return None
        position = (marker, command, done, int(progress[control.BEAT]))
        last, stalled = self._stalls.get(worker, ((), 0.0))
        # A long gap between two looks means that we were suspended, and the worker with us.
        stalled = stalled + min(seconds, 2 * self.interval) if position == last else 0.0
        self._stalls[worker] = position, stalled
        if self._step_timeout and stalled > self._step_timeout and system.is_stopped(pid):
            return Hang(marker, "the process was stopped for longer than step_timeout", True)
        name, limit = self._limits[control.read_mark(marker)[0]]
        if limit is not None and stalled > limit:
            return Hang(marker, f"no answer within {name} ({limit:g} s)", False)
        return None
