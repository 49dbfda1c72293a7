"""What the supervisors of a pool and of an async pool share: the template and the watchdog."""

import abc
import contextlib
import dataclasses
import logging
import math
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from envloom.server import processes
from envloom.server.coordinator.blame import DEATHS_WITHOUT_PROGRESS
from envloom.server.coordinator.events import Events, Link
from envloom.server.coordinator.sessions import Session
from envloom.server.coordinator.watchdog import Watchdog, ending
from envloom.shared import errors, system
from envloom.shared.faults.panic_log import PanicLog
from envloom.shared.memory.control import (
    DONE,
    IDLE_MARK,
    MARKER,
    ROLLED,
    ROLLOUT,
    Control,
    Stage,
    read_mark,
)
from envloom.shared.protocol import messages
from envloom.shared.protocol.launch import ResolvedLaunch

logger = logging.getLogger("envloom.server")

IF_SLOW = "If it is too slow, raise start_timeout."
_IF_IMPORT_DIES = "Import its modules in `python -X faulthandler` to see where."
# A watch over memory takes a tenth of the coordinator's time at most, or near a cap a quarter.
_PAUSE_PER_WORK, _LEAST_PAUSE_PER_WORK = 10, 3
_LONGEST_WAIT = 86_400.0


class Services(NamedTuple):
    """This is what the coordinator gives a supervisor."""

    events: Events
    log: PanicLog
    sessions: Sequence[Session]
    tell_owner: Callable[[messages.Message], None]
    run_template: Callable[..., None]  # takes the launch, the control segment and a socket


class BaseSupervisor(abc.ABC):
    """This keeps a template running, watches the workers, and hears of their deaths."""

    memory_pauses: tuple[float, float]  # between looks at a busy and an idle worker, far from a cap
    patience: float | None = None  # for dismissed workers to leave; None: by their own timeouts

    def __init__(
        self, launch: ResolvedLaunch, services: Services, control_file: int, pids: np.ndarray
    ) -> None:
        """``pids`` has an entry for each worker that there may be, and 0 for no process."""
        self.launch, self._pids, self.control_file = launch, pids, control_file
        self._events, self.log, self._sessions, self._tell_owner, self._run_template = services
        self.control = Control.map(control_file, len(pids))
        self.watchdog = Watchdog(launch.options, self._events, self.control, pids)
        self._bystanders = system.own_children()  # such as the metrics exporter
        self._start_method, self._template_pid = launch.options.start_method, 0
        self._asked: deque[messages.Spawn | None] = deque()  # of the template. None: to import
        self._failures = 0  # templates in a row that died with some of that undone
        self._has_imported = self._dismissed = self._is_over = False

    @property
    def started(self) -> bool:
        return self._has_imported

    @property
    def gone(self) -> bool:
        return not (self._asked or self._pids.any())

    @abc.abstractmethod
    def answer(self, session: Session, request: messages.Message) -> messages.Message | None:
        """Takes a request that depends on the kind of pool. None if no answer is due yet."""

    @abc.abstractmethod
    def _spawned(self, request: messages.Spawn, answer: messages.Spawned | messages.Error) -> None:
        """Takes the template's answer."""

    @abc.abstractmethod
    def _lost_template(self, how: str | None, unanswered: list[messages.Spawn]) -> None:
        """``how`` says how it died, and is None if it only made way for one that spawns."""

    @abc.abstractmethod
    def _bury(self, worker: int, died: messages.Died) -> None: ...

    def start(self) -> None:
        self._start_template()
        self._tick()
        if self.launch.options.memory_cap:
            self._watch_memory(in_calls=True)
            self._watch_memory(in_calls=False)

    def _start_template(self) -> None:
        options = dataclasses.replace(self.launch.options, start_method=self._start_method)
        launch = dataclasses.replace(self.launch, options=options)
        ours, theirs = socket.socketpair()
        with theirs:
            pid = processes.fork(lambda: self._run_template(launch, self.control, theirs))
        self._template_pid, self._template = pid, Link(self._events, ours, self._read_template)
        self._asked, self._heard_at = deque([None]), time.monotonic()

    def _spawn(self, request: messages.Spawn) -> None:
        self._asked.append(request)
        self._template.send(request)

    def _read_template(self) -> None:
        for message in (link := self._template).arrived():
            match message:
                case messages.Died():
                    self._died(message)
                case messages.Unforkable():
                    logger.info("importing the env started threads, so the workers are spawned")
                    self._start_method = "spawn"
                    self._dismiss_template()
                    self._replace_template(has_died=False)
                case messages.Spawned() | messages.Error() if request := self._asked[0]:
                    self._heard_at, self._failures = time.monotonic(), 0
                    self._asked.popleft()
                    self._spawned(request, message)
                case messages.Done():
                    self._heard_at, self._has_imported = time.monotonic(), True
                    self._asked.popleft()
                case messages.Error():
                    raise message.exception()
        if self._template_pid and link is self._template and not link.is_open:
            self._replace_template()

    def reap(self) -> None:
        """The children of a template that has died are the coordinator's."""
        self._read_template()
        deaths = processes.reap(self.control, {*self._bystanders, self._template_pid})
        # A worker that it had just forked holds its link open for a moment longer.
        if deaths and self._template_pid and system.has_ended(self._template_pid):
            self._replace_template(deaths)
        for death in deaths:
            self._died(death)

    def _died(self, died: messages.Died) -> None:
        for worker in np.flatnonzero(self._pids == died.pid).tolist():
            self._bury(worker, died)

    def _replace_template(
        self, reaped: Sequence[messages.Died] = (), *, has_died: bool = True
    ) -> None:
        """Its workers die with it. The coordinator adopts them and their standbys."""
        how, asked, self._asked = ending(self._end_template()), self._asked, deque()
        self._failures = self._failures + 1 if asked else 0
        if not self._dismissed:
            if has_died and (not self.started or self._failures > DEATHS_WITHOUT_PROGRESS):
                kind = errors.ServerGone if self.started else errors.StartError
                raise kind(f"loading {self.launch.recipe.name!r} failed: {how}. {_IF_IMPORT_DIES}")
            self._start_template()
        self._lost_template(how if has_died else None, list(filter(None, asked)))
        awaited = {*system.own_children(), *(x.pid for x in reaped), 0}
        for pid in set(self._pids.tolist()) - awaited:
            system.end_orphan(pid)
            self._died(messages.Died(pid, -signal.SIGKILL))

    def _dismiss_template(self) -> None:
        """Waits while it cleans up after the env's modules."""
        self._template.send(messages.Leave())
        with contextlib.suppress(EOFError, TimeoutError):
            while self._template.is_open:
                self._template.receive(self.launch.options.close_timeout or _LONGEST_WAIT)
        self._template.close()

    def _end_template(self) -> int:
        """Returns its exit code."""
        pid, self._template_pid = self._template_pid, 0
        self._template.close()
        if pid not in system.own_children():  # it has been reaped
            return -signal.SIGKILL
        processes.kill_group(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _tick(self) -> None:
        if self._is_over:
            return
        limit, now = self.launch.options.start_timeout, time.monotonic()
        if not self._asked:
            self._heard_at = now
        elif now - self._heard_at > (limit or math.inf):
            text = f"importing the env took longer than start_timeout={limit:g}. {IF_SLOW}"
            if self.started:
                raise errors.ServerGone(f"no new worker came: {text}")
            raise errors.StartError(text)
        if self._template_pid and system.is_stopped(self._template_pid):
            os.kill(self._template_pid, signal.SIGCONT)  # nobody else could tell of a death
        workers = np.flatnonzero(self._pids)
        self.watchdog.look_for_hangs(workers[self._owe_work(workers)])
        self._events.after(self.watchdog.interval, self._tick)

    def _owe_work(self, workers: np.ndarray) -> np.ndarray:
        """Returns, for each of these, whether it would be hanging if its marker stood still."""
        words = self.control
        done, marker, rolled = (words.progress[workers, x] for x in (DONE, MARKER, ROLLED))
        is_rolling = words.notices[workers, ROLLOUT] != rolled
        return (words.commands[workers] != done) | (marker != IDLE_MARK) | is_rolling

    def _watch_memory(self, *, in_calls: bool) -> None:
        """Looks again and again at the workers in calls, or the idle ones. Neither rehearses."""
        if self._is_over:
            return
        began, workers = time.thread_time(), np.flatnonzero(self._pids)
        if in_calls:
            chosen = self.control.progress[workers, MARKER] < Stage.RESTORE.mark()
        else:
            chosen = ~self._owe_work(workers) & self.started
        due = self.watchdog.look_at_memory(workers[chosen], self._own_memory(), self._orphans())
        work = time.thread_time() - began
        pause = max(self.memory_pauses[not in_calls], work * _PAUSE_PER_WORK)
        pause = min(pause, max(due, work * _LEAST_PAUSE_PER_WORK)) if in_calls else pause
        self._events.after(pause, lambda: self._watch_memory(in_calls=in_calls))

    def _own_memory(self) -> int:
        """Returns the pool's shared memory, which does not count against a worker's cap."""
        return 0

    def _orphans(self) -> dict[int, list[int]]:
        """Returns the processes that have left a worker's descendants, by that worker's pid."""
        return {}

    def _welcome(self, spec: bytes, workers: range, descriptors: list[int]) -> messages.Welcome:
        launch, fds = self.launch, [self.control_file, *descriptors]
        about = launch.name or "", os.getpid(), spec, launch.options.plain(), launch.first_env_id
        return messages.Welcome(*about, (workers.start, workers.stop), fds=fds)

    def dismiss(self) -> None:
        """Has each worker finish its command, close its envs and exit."""
        self._dismissed = True

    def kill_stragglers(self) -> None:
        """Kills those that were dismissed, and have not come to closing their envs."""
        for worker in np.flatnonzero(self._pids).tolist():
            if read_mark(int(self.control.progress[worker, MARKER]))[0] != Stage.CLOSE:
                processes.kill_group(int(self._pids[worker]))

    def kill(self, *, for_another: bool = False) -> None:
        """``for_another`` supervisor's sake, it spares the processes that are not the pool's."""
        self._is_over = True
        if self._template_pid and self._dismissed and self.gone:
            self._dismiss_template()
        for pid in filter(None, self._pids.tolist()):
            processes.kill_group(pid)
        if self._template_pid:
            self._end_template()
        processes.end_children(self._bystanders.__contains__ if for_another else lambda _: False)
