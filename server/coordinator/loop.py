"""The coordinator's one loop: it waits on workers, clients and signals, and steps no env."""

import contextlib
import functools
import logging
import os
import pickle
import select
import signal
import socket
import time
from collections.abc import Callable

from envloom.server.coordinator import sessions, stats
from envloom.server.coordinator.checkpoints import Checkpoints
from envloom.server.coordinator.record_relay import RecordRelay
from envloom.server.coordinator.sessions import Session
from envloom.server.coordinator.supervisor import Supervisor, TemplateMain
from envloom.server.terminating import SPREAD_SECONDS
from envloom.shared import errors, limits, system
from envloom.shared.faults.panic import Alert, explain, is_round
from envloom.shared.faults.panic_log import PanicLog
from envloom.shared.memory.control import COORDINATOR, TEMPLATE
from envloom.shared.protocol import messages
from envloom.shared.protocol.channel import Channel, readable
from envloom.shared.protocol.endpoints import Listener
from envloom.shared.protocol.launch import ResolvedLaunch

logger = logging.getLogger("envloom.server")

_ORPHANED_SECONDS = 1.0  # for closing the envs of a learner that died
_STEP_SECONDS = 10.0  # for the step in flight when a pool is closed
_LAST_WORDS_SECONDS = 10.0


class Coordinator:
    def __init__(
        self,
        launch: ResolvedLaunch,
        listener: Listener | None,
        owner: Session | None,
        run_template: TemplateMain,
        records: socket.socket,
    ) -> None:
        self._records = RecordRelay(records, owner.channel if owner else None)
        self._launch, self._listener, self._run_template = launch, listener, run_template
        self._sessions = [owner] if owner else []
        self._log = PanicLog(launch.options, self._alert, launch.write_reports)
        self._log.unwritten = {} if launch.hands_over_reports else None
        self._supervisor = Supervisor(launch, self._log, run_template)
        self._began = time.monotonic()
        self._deadline: float | None = None
        self._step_deadline: float | None = None
        self._stopping = False
        self._terminated_at: float | None = None  # when a private server had SIGTERM
        self._checkpoints: Checkpoints | None = None
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the learner's thread may have had some
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._wakeup, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._note_signal)

    def _note_signal(self, number: int, _: object) -> None:
        """At once, since the workers wait for it. The loop does the rest."""
        if number == signal.SIGTERM:
            self._supervisor.control.terminated[COORDINATOR] = 1

    def run(self, on_start: Callable[[], None]) -> None:
        """Serve until stopped. Raises what kept the pool from starting or going on."""
        reason: errors.EnvloomError = errors.ServerGone("the server was stopped")
        try:
            try:
                self._start()
                if not self._stopping:
                    self._resume()
                if not self._stopping:
                    on_start()
                self._loop(lambda: False)
                if self._checkpoints and self._checkpoints.has_failed:
                    raise errors.StateError("the last checkpoint was not saved")
            except errors.EnvloomError as error:
                reason = error
                self._stop(_ORPHANED_SECONDS)
                with contextlib.suppress(errors.EnvloomError):  # the first error is the cause
                    self._loop(lambda: False)
                raise
        except OSError as error:
            if not isinstance(error, errors.EnvloomError):
                reason = errors.ServerGone(f"the server failed: {limits.describe(error)}")
            raise
        finally:
            self._supervisor.kill()
            if self._listener:
                self._listener.close()
            self._records.relay()
            for session in self._sessions:
                session.channel.send(messages.Error.of(reason))
            self._records.finish(_LAST_WORDS_SECONDS)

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
            self._supervisor = Supervisor(self._launch, self._log, self._run_template)
            self._start()

    def _resume(self) -> None:
        def wait_until(done: Callable[[], bool]) -> None:
            self._loop(done)
            if self._stopping:
                raise errors.ServerGone("the server was stopped as it resumed")

        if path := self._launch.checkpoint:
            checkpoints = Checkpoints(self._supervisor, path, self._launch.checkpoint_every)
            checkpoints.resume(wait_until)
            self._checkpoints = checkpoints

    @property
    def _is_open(self) -> bool:
        return self._supervisor.started and bool(self._checkpoints or not self._launch.checkpoint)

    def _loop(self, finished: Callable[[], bool]) -> None:
        looked = time.monotonic()
        interval = self._supervisor.watchdog.interval
        while not finished() and not (self._stopping and self._supervisor.gone):
            self._poll(max(looked + interval - time.monotonic(), 0))
            now = time.monotonic()
            leases = [session.workers for session in self._sessions]
            if self._checkpoints and not self._stopping and self._checkpoints.attend(leases):
                self._stop(None)
            if self._terminated_at and now > self._terminated_at + SPREAD_SECONDS:
                self._terminated_at = None
                if not self._is_job_ending:
                    self._stop(None)
            if self._deadline is not None and now > self._deadline:
                return
            if self._step_deadline is not None and now > self._step_deadline:
                self._supervisor.kill_stragglers()
            if now - looked >= interval:
                self._supervisor.tick(now - looked)
                looked = now
                self._drop_the_dead()

    def _poll(self, timeout: float) -> None:
        poller = select.poll()
        handlers: dict[int, Callable[[], None]] = {self._wakeup: self._on_signal}
        handlers[self._records.fileno()] = self._records.relay
        channels = self._supervisor.channels()
        # Until the pool is up, a client's greeting waits in its socket.
        listening = self._is_open
        for session in self._sessions:
            if session.death is not None:
                handlers[session.death] = functools.partial(self._drop, session)
            channels[session.channel] = functools.partial(self._read, session)
        if self._listener and listening:
            handlers[self._listener.socket.fileno()] = self._accept
        for descriptor in handlers:
            poller.register(descriptor, select.POLLIN)
        clients = {session.channel for session in self._sessions}
        by_descriptor: dict[int, Channel] = {}
        for channel in channels:
            # A client that does not read its answers is not read from, so they cannot pile up.
            muted = channel in clients and (channel.sending or not listening)
            poller.register(channel, select.POLLOUT * channel.sending | select.POLLIN * (not muted))
            by_descriptor[channel.fileno()] = channel
        for descriptor, events in poller.poll(timeout * 1000):
            if descriptor in handlers:
                handlers[descriptor]()
                continue
            channel = by_descriptor[descriptor]
            if channel.fileno() >= 0:  # an earlier handler may have closed it
                channel.flush()
                if events != select.POLLOUT or channel in clients:
                    channels[channel]()

    def _on_signal(self) -> None:
        numbers = set(os.read(self._wakeup, 4096))
        if signal.SIGCHLD in numbers:
            self._supervisor.reap()
        if not numbers - {signal.SIGCHLD}:
            return
        if signal.SIGTERM in numbers and self._launch.owner and self._supervisor.started:
            # If the whole job had it, the learner may want to save, and will then leave.
            self._terminated_at = time.monotonic()
        elif self._stopping or (self._checkpoints and self._checkpoints.is_last):
            logger.info("stopping at once")
            self._stop(0)
        else:
            self._leave()

    @property
    def _is_job_ending(self) -> bool:
        return bool(self._supervisor.control.terminated[TEMPLATE])

    def _leave(self) -> None:
        """Stop in good order."""
        logger.info("stopping")
        if self._checkpoints and not self._stopping:
            self._checkpoints.begin_last()
        else:
            self._stop(None)

    def _stop(self, seconds: float | None) -> None:
        """With no limit, the step in flight still has its timeouts."""
        self._stopping = True
        self._supervisor.dismiss()
        if not self._supervisor.started and seconds is None:
            seconds = _ORPHANED_SECONDS
        if seconds is not None:
            self._deadline = min(self._deadline or float("inf"), time.monotonic() + seconds)

    def _accept(self) -> None:
        assert self._listener is not None
        try:
            connection, _ = self._listener.socket.accept()
        except OSError:
            return
        pid, uid = system.peer_of(connection)
        session = Session.open(connection, pid)
        self._sessions.append(session)
        if uid != os.geteuid():
            self._refuse(session, errors.Refused("this server belongs to another user"))
        elif len(self._sessions) > sessions.MAX_SESSIONS:
            silent = [each for each in self._sessions if not each.greeted and not each.owner]
            limit = f"a server takes at most {sessions.MAX_SESSIONS} connections"
            self._refuse(silent[0], errors.Refused(limit))

    def _refuse(self, session: Session, error: errors.EnvloomError) -> None:
        session.channel.send(messages.Error.of(error))
        self._drop(session)

    def _drop(self, session: Session) -> None:
        if session not in self._sessions:
            return
        self._sessions.remove(session)
        session.close()
        if session.workers:
            logger.info("learner %s left", session.pid)
            self._supervisor.control.halt(session.workers)
        if session.owner and self._is_job_ending:
            self._stop(None)
            self._step_deadline = time.monotonic() + _STEP_SECONDS
        elif session.owner:
            self._stop(_ORPHANED_SECONDS)

    def _drop_the_dead(self) -> None:
        for session in list(self._sessions):
            if session.death is not None:
                if readable([session.death], 0):
                    self._drop(session)
            elif session.owner and os.getppid() != session.pid:
                self._drop(session)

    def _read(self, session: Session) -> None:
        try:
            session.channel.fill()
            while session in self._sessions and not session.channel.sending:
                message = session.channel.take() if self._is_open else None
                if message is None:
                    break
                self._records.relay()
                answer = self._answer(session, message)
                answer.id = message.id
                session.channel.send(answer)
        except EOFError:
            self._drop(session)
        except (errors.Refused, errors.SpecMismatch) as error:
            self._refuse(session, error)

    def _answer(self, session: Session, request: messages.Message) -> messages.Message:
        if isinstance(request, messages.Hello) and not session.greeted:
            return self._greet(session, request)
        kind = request.__struct_config__.tag
        if not session.greeted:
            raise errors.Refused(f"expected a hello but received {kind!r}")
        scope = session.scope
        match request:
            case messages.GetAlerts():
                return messages.Alerts(
                    [session.alerts.popleft() for _ in range(len(session.alerts))]
                )
            case messages.GetPanics(since):
                panics = scope.panics if scope else self._log
                reports = pickle.dumps(self._log.take_unwritten() if session.owner else {}, 5)
                return messages.Panics(panics.since(since), panics.total, reports)
            case messages.GetStats():
                learners = [each.pid for each in self._sessions if each.workers]
                uptime = time.monotonic() - self._began
                leases = [scope] if scope else [x.scope for x in self._sessions if x.scope]
                snapshot = stats.snapshot(self._supervisor, learners, uptime, leases, scope)
                return messages.Snapshot(snapshot)
            case messages.BeginLease() if session.workers:
                session.scope = stats.begin_lease(self._supervisor, session.workers, session.pid)
            case messages.Stop():
                self._leave()
                if session.owner:
                    self._step_deadline = time.monotonic() + _STEP_SECONDS
            case messages.Ping():
                pass
            case messages.Release():
                session.workers, session.scope = range(0), None
            case _:
                raise errors.Refused(f"unknown request {kind!r}")
        return messages.Done()

    def _greet(self, session: Session, hello: messages.Hello) -> messages.Welcome:
        supervisor = self._supervisor
        layout = supervisor.recorder.layout
        if hello.spec_hash not in (None, layout.spec_hash):
            raise errors.SpecMismatch(
                f"expected spec_hash {hello.spec_hash} ({hello.spec_hash:#x}) but the server's is "
                f"{layout.spec_hash} ({layout.spec_hash:#x})"
            )
        descriptors = [supervisor.control_file]
        if hello.role == "learner":
            if self._launch.owner and not session.owner:
                raise errors.Refused("this pool is private to the learner that made it")
            self._drop_the_dead()
            taken = {worker for each in self._sessions for worker in each.workers}
            session.workers = sessions.lease(layout.shards, taken, hello.num_envs)
            logger.info("learner %s leased %d workers", session.pid, len(session.workers))
            bells = [supervisor.shards[worker].bells for worker in session.workers]
            descriptors += [supervisor.rollout_file, *supervisor.buffer_files]
            descriptors += [x.go_ring for x in bells] + [x.done_wait for x in bells]
        session.greeted = True
        lease = session.workers.start, session.workers.stop
        about = self._launch.name or "", os.getpid(), supervisor.shards[0].spec
        return messages.Welcome(
            *about, layout.options.plain(), layout.first_env_id, lease, fds=descriptors
        )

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


def adopt_owner(launch: ResolvedLaunch) -> Session | None:
    if launch.owner is None:
        return None
    pid, descriptor = launch.owner
    os.set_inheritable(descriptor, False)
    return Session.open(socket.socket(fileno=descriptor), pid, owner=True)
