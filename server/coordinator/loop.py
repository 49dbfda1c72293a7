"""The coordinator: it starts a supervisor, answers clients and signals, and steps no env."""

import contextlib
import itertools
import logging
import os
import pickle
import signal
import socket
from collections.abc import Callable

from envloom.server import processes
from envloom.server.coordinator.base_supervisor import BaseSupervisor, Services
from envloom.server.coordinator.checkpoints import Checkpoints
from envloom.server.coordinator.events import Events, Link
from envloom.server.coordinator.record_relay import RecordRelay
from envloom.server.coordinator.sessions import MAX_SESSIONS, Session
from envloom.server.coordinator.supervisor import Supervisor
from envloom.server.terminating import SPREAD_SECONDS
from envloom.shared import errors, limits, system
from envloom.shared.faults.panic import Alert, explain, is_round
from envloom.shared.faults.panic_log import PanicLog
from envloom.shared.memory.control import COORDINATOR, TEMPLATE
from envloom.shared.protocol import messages
from envloom.shared.protocol.channel import readable
from envloom.shared.protocol.endpoints import Listener
from envloom.shared.protocol.launch import ResolvedLaunch

logger = logging.getLogger("envloom.server")

_ORPHANED_SECONDS = 1.0  # for closing the envs of a learner that died
_STEP_SECONDS = 10.0  # for the step in flight when a pool is closed
_LAST_WORDS_SECONDS = 10.0
_LOOK_SECONDS = 0.25  # at whether the learner lives, on a system that does not tell


class Coordinator:
    _supervisor: BaseSupervisor

    def __init__(
        self,
        launch: ResolvedLaunch,
        supervise: Callable[[ResolvedLaunch, Services], BaseSupervisor],
        run_template: Callable[..., None],
        records: socket.socket,
    ) -> None:
        """``records`` is where the envs' log records arrive."""
        self._launch, self._supervise, self._events = launch, supervise, Events()
        self._sessions: list[Session] = []
        self._early: list[messages.Message] = []  # the owner's, from before the pool was up
        self._owner = self._adopt_owner(*launch.owner) if launch.owner else None
        self._records = RecordRelay(records, self._owner.link if self._owner else None)
        self._events.on_input(records, self._records.relay)
        self._log = PanicLog(launch.options, self._alert, launch.write_reports)
        self._log.unwritten = {} if launch.hands_over_reports else None
        self._services = Services(
            self._events, self._log, self._sessions, self._records.tell, run_template
        )
        self._checkpoints: Checkpoints | None = None
        self._is_open = self._stopping = self._is_out_of_time = False

    def run(self) -> int:
        """Serves until it is stopped, and returns the exit status."""
        failure: errors.EnvloomError | None = None
        try:
            with contextlib.ExitStack() as stack:
                limits.allow_descriptors(self._launch.options.num_workers)
                listener = self._listen(stack)
                self._supervisor = self._supervise(self._launch, self._services)
                stack.callback(lambda: self._supervisor.kill())
                self._serve(listener)
        except errors.EnvloomError as error:
            failure = error
        except OSError as error:
            kind = errors.ServerGone if self._is_open else errors.StartError
            failure = kind(f"the server failed: {limits.describe(error)}")
        if failure and not self._owner:
            logger.error("%s", failure)
        self._records.relay()
        for session in self._sessions:
            reason = failure or errors.ServerGone("the server was stopped")
            session.link.send(messages.Error.of(reason))
        self._records.finish(_LAST_WORDS_SECONDS)
        return 2 if failure else 0  # as for any error of the command line

    def _listen(self, stack: contextlib.ExitStack) -> socket.socket | None:
        name = self._launch.name or ""
        try:
            listener = stack.enter_context(contextlib.closing(Listener(name)))
        except (errors.Refused, OSError):
            if self._owner:  # a private pool needs its socket only to be watched
                return None
            raise
        if self._launch.metrics_address:
            from envloom.server.coordinator.metrics import start_exporter  # which few servers need

            start_exporter(name, *self._launch.metrics_address)
        return listener.socket

    def _serve(self, listener: socket.socket | None) -> None:
        self._handle_signals()
        try:
            self._start()
            if isinstance(self._supervisor, Supervisor) and self._launch.checkpoint:
                self._resume(self._supervisor)
            if not self._stopping:
                self._open(listener)
            self._loop()
        except errors.EnvloomError:
            self._stop(_ORPHANED_SECONDS)
            with contextlib.suppress(errors.EnvloomError):  # the first error is the cause
                self._loop()
            raise
        if self._checkpoints and self._checkpoints.has_failed:
            raise errors.StateError("the last checkpoint was not saved")

    def _loop(self, finished: Callable[[], bool] = lambda: False) -> None:
        def is_over() -> bool:
            leases = (session.workers for session in self._sessions)
            if self._checkpoints and not self._stopping and self._checkpoints.attend(list(leases)):
                self._stop(None)
            return finished() or self._is_out_of_time or (self._stopping and self._supervisor.gone)

        self._events.run_until(is_over)

    def _start(self) -> None:
        self._supervisor.start()
        try:
            self._loop(lambda: self._supervisor.started)
            return
        except errors.Clash as clash:
            self._launch, why = self._launch.isolated(clash), str(clash).partition(". ")[0]
        limits.allow_descriptors(self._launch.options.num_workers)
        self._supervisor.dismiss()  # so that the envs that were built are closed
        while not (self._supervisor.gone or self._stopping):
            with contextlib.suppress(errors.Clash):
                self._loop(lambda: self._supervisor.gone)
        if not self._stopping:
            self._supervisor.kill(for_another=True)
            logger.info("taking isolate=True, since %s", why)
            self._supervisor = self._supervise(self._launch, self._services)
            self._start()

    def _resume(self, supervisor: Supervisor) -> None:
        def wait_until(done: Callable[[], bool]) -> None:
            self._loop(done)
            if self._stopping:
                raise errors.ServerGone("the server was stopped as it resumed")

        if not self._stopping:
            checkpoints = Checkpoints(supervisor)
            checkpoints.resume(wait_until)
            self._checkpoints = checkpoints

    def _open(self, listener: socket.socket | None) -> None:
        launch, options, self._is_open = self._launch, self._launch.options, True
        logger.info(
            "serving %r as %r: %d envs on %d workers, seed %d. Attach with envloom.connect(%r).",
            launch.recipe.name, launch.name, options.num_envs, options.num_workers, options.seed,
            launch.name,
        )  # fmt: skip
        if listener:
            self._events.on_input(listener, lambda: self._accept(listener))
        if self._owner:
            self._read(self._owner)

    def _handle_signals(self) -> None:
        def note(number: int, _: object) -> None:  # at once, since the workers wait for it
            if number == signal.SIGTERM:
                self._supervisor.control.terminated[COORDINATOR] = 1

        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the learner's thread may have had some
        wakeup, _ = processes.signal_pipe()
        self._events.on_input(wakeup, lambda: self._on_signals(set(os.read(wakeup, 4096))))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, note)

    def _on_signals(self, numbers: set[int]) -> None:
        if signal.SIGCHLD in numbers:
            self._supervisor.reap()
        if not numbers - {signal.SIGCHLD}:
            return
        may_be_saved = self._owner and self._supervisor.started and not self._launch.recipe.is_async
        if signal.SIGTERM in numbers and may_be_saved:
            self._events.after(SPREAD_SECONDS, self._heed_sigterm)
        elif self._stopping or (self._checkpoints and self._checkpoints.is_last):
            logger.info("stopping at once")
            self._stop(0)
        else:
            self._leave()

    def _heed_sigterm(self) -> None:
        """If the whole job had it, the learner may want to save, and will then leave."""
        if not self._is_job_ending:
            self._stop(None)

    @property
    def _is_job_ending(self) -> bool:
        return bool(self._supervisor.control.terminated[TEMPLATE])

    def _leave(self) -> None:
        """Stops in good order."""
        logger.info("stopping")
        if self._checkpoints and not self._stopping:
            self._checkpoints.begin_last()
        else:
            self._stop(None)

    def _stop(self, seconds: float | None) -> None:
        """With no limit, the step in flight still has its timeouts."""
        self._stopping = True
        self._supervisor.dismiss()
        if seconds is None:
            seconds = self._supervisor.patience if self._supervisor.started else _ORPHANED_SECONDS
        if seconds is not None:
            self._events.after(seconds, lambda: setattr(self, "_is_out_of_time", True))

    def _adopt_owner(self, pid: int, descriptor: int) -> Session:
        def look() -> None:
            if os.getppid() != pid:
                self._drop(owner)
            self._events.after(_LOOK_SECONDS, look)

        os.set_inheritable(descriptor, False)
        owner = self._add_session(socket.socket(fileno=descriptor), pid, owner=True)
        if owner.death is None:
            self._events.after(0, look)
        return owner

    def _add_session(self, connection: socket.socket, pid: int | None, *, owner: bool) -> Session:
        link = Link(self._events, connection, lambda: self._read(session), trusted=owner)
        session = Session(link, pid, system.watch_process(pid) if pid else None, owner)
        if session.death is not None:
            self._events.on_input(session.death, lambda: self._drop(session))
        self._sessions.append(session)
        return session

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except OSError:
            return
        pid, uid = system.peer_of(connection)
        session = self._add_session(connection, pid, owner=False)
        if uid != os.geteuid():
            self._refuse(session, errors.Refused("this server belongs to another user"))
        elif len(self._sessions) > MAX_SESSIONS:
            silent = [each for each in self._sessions if not each.greeted and not each.owner]
            limit = f"a server takes at most {MAX_SESSIONS} connections"
            self._refuse(silent[0], errors.Refused(limit))

    def _refuse(self, session: Session, error: errors.EnvloomError) -> None:
        session.link.send(messages.Error.of(error))
        self._drop(session)

    def _drop(self, session: Session) -> None:
        if session not in self._sessions:
            return
        self._sessions.remove(session)
        session.link.close()
        if session.death is not None:
            self._events.selector.unregister(session.death)
            os.close(session.death)
        if session.workers:
            logger.info("learner %s left", session.pid)
            self._supervisor.control.halt(session.workers)
        if session.owner and self._is_job_ending:
            self._stop(None)
            self._events.after(_STEP_SECONDS, self._supervisor.kill_stragglers)
        elif session.owner:
            self._stop(_ORPHANED_SECONDS)

    def _read(self, session: Session) -> None:
        try:
            if not self._is_open:
                self._early += session.link.arrived()
            else:
                early, self._early = self._early, []
                for request in itertools.chain(early, session.link.arrived()):
                    self._records.relay()
                    if answer := self._answer(session, request):
                        answer.id = request.id
                        session.link.send(answer)
        except (errors.Refused, errors.SpecMismatch) as error:
            self._refuse(session, error)
        if not session.link.is_open:
            self._drop(session)

    def _answer(self, session: Session, request: messages.Message) -> messages.Message | None:
        match request:
            case messages.Hello() if session.greeted:
                raise errors.Refused("expected one hello but received another")
            case messages.Hello():
                self._admit(session, request)
                return self._supervisor.answer(session, request)
            case _ if not session.greeted:
                raise errors.Refused(
                    f"expected a hello but received {request.__struct_config__.tag!r}"
                )
            case messages.GetAlerts():
                alerts = [session.alerts.popleft() for _ in range(len(session.alerts))]
                return messages.Alerts(alerts)
            case messages.GetPanics(since):
                panics = session.scope.panics if session.scope else self._log
                reports = pickle.dumps(self._log.take_unwritten() if session.owner else {}, 5)
                return messages.Panics(panics.since(since), panics.total, reports)
            case messages.Stop():
                self._leave()
                if session.owner:
                    self._events.after(_STEP_SECONDS, self._supervisor.kill_stragglers)
            case messages.Ping():
                pass
            case _:
                return self._supervisor.answer(session, request)
        return messages.Done()

    def _admit(self, session: Session, hello: messages.Hello) -> None:
        if hello.role == "learner":
            if self._owner and not session.owner:
                raise errors.Refused("this pool is private to the learner that made it")
            for other in list(self._sessions):  # whose workers this one may want
                if other.death is not None and readable([other.death], 0):
                    self._drop(other)
        session.greeted = True

    def _alert(self, worker: int | None, alert: Alert) -> None:
        known = self._log.signatures.get(alert.panic.signature) if alert.panic else None
        if alert.warning:
            logger.warning("%s", alert.warning)
        elif known and known.count == 1:
            logger.warning("%s", explain(known.first), extra={"panic": known.first})
        elif known and is_round(known.count):
            logger.warning(
                "signature %s has now fired %s times", known.first.signature, f"{known.count:,}"
            )
        for session in self._sessions:
            if session.workers and (worker is None or worker in session.workers):
                session.alerts.append(alert)
        self._supervisor.control.alerts[0] += 1
