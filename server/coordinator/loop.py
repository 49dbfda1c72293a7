"""The coordinator's one loop: it waits on workers, clients and signals, and steps no env."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

from envloom.server.coordinator import sessions, stats
from envloom.server.coordinator.sessions import Session
from envloom.server.coordinator.supervisor import Supervisor
from envloom.shared import errors, system
from envloom.shared.faults.panic import panic_to_plain
from envloom.shared.faults.panic_log import PanicLog
from envloom.shared.protocol.channel import PROTOCOL_VERSION, Channel, Message, readable
from envloom.shared.protocol.endpoints import Listener
from envloom.shared.protocol.launch import Launch

logger = logging.getLogger("envloom.server")

_ORPHANED_SECONDS = 1.0  # for closing the envs of a learner that died
_CLOSE_SECONDS = 10.0


class Coordinator:
    def __init__(self, launch: Launch, listener: Listener | None, owner: Session | None) -> None:
        self._launch, self._listener = launch, listener
        self._private = owner is not None
        self._sessions = [owner] if owner else []
        self._log = PanicLog(launch, self._alert)
        self._supervisor = Supervisor(launch, self._log)
        self._began = time.monotonic()
        self._deadline: float | None = None
        self._stopping = False
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the learner's thread may have had some
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._wakeup, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda *_: None)

    def run(self, on_start: Callable[[], None]) -> None:
        """Serve until stopped. Raises what kept the pool from starting or going on."""
        reason: errors.EnvloomError = errors.ServerGone("the server was stopped")
        try:
            self._supervisor.start()
            try:
                self._loop(lambda: self._supervisor.started)
                if not self._stopping:
                    on_start()
                self._loop(lambda: False)
            except errors.EnvloomError as error:
                reason = error
                self._stop(_ORPHANED_SECONDS)
                with contextlib.suppress(errors.EnvloomError):  # the first error is the cause
                    self._loop(lambda: False)
                raise
        finally:
            self._supervisor.kill()
            if self._listener:
                self._listener.close()
            for session in self._sessions:
                session.channel.send(errors.to_message(reason))

    def _loop(self, finished: Callable[[], bool]) -> None:
        looked = time.monotonic()
        interval = self._supervisor.watchdog.interval
        while not finished() and not (self._stopping and self._supervisor.gone):
            self._poll(max(looked + interval - time.monotonic(), 0))
            now = time.monotonic()
            if self._deadline is not None and now > self._deadline:
                return
            if now - looked >= interval:
                self._supervisor.tick(now - looked)
                looked = now
                self._drop_the_dead()

    def _poll(self, timeout: float) -> None:
        poller = select.poll()
        handlers: dict[int, Callable[[], None]] = {self._wakeup: self._on_signal}
        channels = self._supervisor.channels()
        # Until the pool is up, a client's greeting waits in its socket.
        listening = self._supervisor.started
        for session in self._sessions:
            if session.death is not None:
                handlers[session.death] = lambda session=session: self._drop(session)  # type: ignore[misc]
            channels[session.channel] = lambda session=session: self._read(session)  # type: ignore[misc]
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
        os.read(self._wakeup, 4096)
        logger.info("stopping" if not self._stopping else "stopping at once")
        self._stop(0 if self._stopping else None)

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
        session.channel.send(errors.to_message(error))
        self._drop(session)

    def _drop(self, session: Session) -> None:
        if session not in self._sessions:
            return
        self._sessions.remove(session)
        session.close()
        if session.workers:
            logger.info("learner %s left", session.pid)
        if session.owner:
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
                message = session.channel.take() if self._supervisor.started else None
                if message is None:
                    break
                answer, descriptors = self._answer(session, message)
                session.channel.send({**answer, "id": message.get("id")}, descriptors)
        except EOFError:
            self._drop(session)
        except (errors.Refused, errors.SpecMismatch) as error:
            self._refuse(session, error)

    def _answer(self, session: Session, message: Message) -> tuple[Message, list[int]]:
        kind = message["type"]
        if kind == "hello" and not session.greeted:
            return self._greet(session, message)
        if not session.greeted:
            raise errors.Refused(f"expected a hello but received {kind!r:.40}")
        workers = session.workers or range(len(self._supervisor.posts))
        answer: Message = {"type": kind}
        if kind == "alerts":
            answer["alerts"] = list(session.alerts)
            session.alerts.clear()
        elif kind == "panics":
            panics = self._log.since(_integer(message, "since") or 0, workers)
            answer.update(panics=list(map(panic_to_plain, panics)), total=self._log.total)
        elif kind == "stats":
            answer["stats"] = self._stats(workers)
        elif kind == "stop":
            logger.info("stopping")
            self._stop(_CLOSE_SECONDS if session.owner else None)
        elif kind == "release":
            session.workers = range(0)
        else:
            raise errors.Refused(f"unknown request {kind!r:.40}")
        return answer, []

    def _greet(self, session: Session, hello: Message) -> tuple[Message, list[int]]:
        supervisor = self._supervisor
        assert supervisor.buffers is not None
        layout = supervisor.buffers.layout
        if hello.get("protocol") != PROTOCOL_VERSION:
            raise errors.SpecMismatch(
                f"the server speaks protocol version {PROTOCOL_VERSION} and the client "
                f"{hello.get('protocol')!r:.40}. Run the same release of envloom on both sides."
            )
        expected = _integer(hello, "spec_hash")
        if expected not in (None, layout.spec_hash):
            raise errors.SpecMismatch(
                f"expected spec_hash {expected} ({expected:#x}) but the server's is "
                f"{layout.spec_hash} ({layout.spec_hash:#x})"
            )
        descriptors = [supervisor.control_file]
        if hello.get("role") == "learner":
            if self._private and not session.owner:
                raise errors.Refused("this pool is private to the learner that made it")
            self._drop_the_dead()
            taken = {worker for each in self._sessions for worker in each.workers}
            session.workers = sessions.lease(layout.shards, taken, _integer(hello, "num_envs"))
            logger.info("learner %s leased %d workers", session.pid, len(session.workers))
            posts = [supervisor.posts[worker] for worker in session.workers]
            descriptors += supervisor.buffer_files
            descriptors += [post.bells.go_ring for post in posts]
            descriptors += [post.bells.done_wait for post in posts]
        session.greeted = True
        return {
            "type": "welcome",
            "name": self._launch.name,
            "pid": os.getpid(),
            "spec": supervisor.posts[0].spec,
            "options": layout.options.plain(),
            "first_env_id": layout.first_env_id,
            "workers": [session.workers.start, session.workers.stop],
        }, descriptors

    def _stats(self, workers: range) -> dict[str, Any]:
        assert self._supervisor.buffers is not None
        layout = self._supervisor.buffers.layout
        return {
            "name": self._launch.name,
            "env": self._launch.recipe.name,
            "pid": os.getpid(),
            "private": self._private,
            "seed": layout.options.seed,
            "spec_hash": layout.spec_hash,
            "uptime_seconds": time.monotonic() - self._began,
            "learners": [each.pid for each in self._sessions if each.workers],
            **stats.snapshot(self._supervisor, self._log, workers),
        }

    def _alert(self, worker: int | None, news: Message) -> None:
        for session in self._sessions:
            if session.workers and (worker is None or worker in session.workers):
                session.alerts.append(news)
        self._supervisor.control.alerts[0] += 1


def _integer(message: Message, key: str) -> int | None:
    value = message.get(key)
    if value is not None and type(value) is not int:
        raise errors.Refused(f"{key}: expected an integer but received {value!r:.40}")
    return value


def adopt_owner(launch: Launch) -> Session | None:
    if launch.owner is None:
        return None
    pid, descriptor = launch.owner
    os.set_inheritable(descriptor, False)
    return Session.open(socket.socket(fileno=descriptor), pid, owner=True)
