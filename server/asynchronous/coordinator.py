"""An async pool's coordinator. It ends workers that hang or outgrow their cap, and says why."""

import contextlib
import dataclasses
import functools
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from envloom.server import processes
from envloom.server.asynchronous.oversight import Oversight
from envloom.server.asynchronous.template import run_template
from envloom.server.coordinator.record_relay import RecordRelay
from envloom.server.coordinator.sessions import MAX_SESSIONS, Session
from envloom.server.coordinator.shard_state import ending
from envloom.server.coordinator.template_process import TemplateProcess
from envloom.shared import errors, system
from envloom.shared.asynchronous.folders import Folders, remove
from envloom.shared.asynchronous.table import Table
from envloom.shared.faults.panic_log import PanicTally
from envloom.shared.protocol import messages
from envloom.shared.protocol.channel import Channel
from envloom.shared.protocol.endpoints import Listener
from envloom.shared.protocol.launch import ResolvedLaunch

_ORPHANED_SECONDS = 1.0  # for the envs of a learner that has died to close


class AsyncCoordinator:
    def __init__(
        self,
        launch: ResolvedLaunch,
        listener: Listener | None,
        owner: Session,
        records: socket.socket,
        logs: int,
    ) -> None:
        """What the workers log to ``logs`` arrives in ``records``."""
        self._launch, self._listener, self._owner = launch, listener, owner
        self._learner = Channel(owner.channel.socket)  # which may send descriptors and panics
        self._watchers: list[Session] = []
        self._files = Table.create(launch.options.num_envs)
        self._table, self._panics = Table(launch, self._files), PanicTally()
        self._records, self._logs = RecordRelay(records, self._learner), logs
        self._template, self._bystanders = TemplateProcess(), system.own_children()
        self._began, self._deadline = time.monotonic(), float("inf")
        self._is_loaded = self._has_started = self._is_orphaned = False
        self._spawning: set[int | None] = set()  # the ids of requests that the template has
        self._ending: dict[int, int | None] = {}  # by worker: the id of the request to end it
        self._report_dir = ""
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, lambda *_: self._stop())
        self._folders = Folders.create()
        self._oversight = Oversight(launch.options, self._table, self._folders)

    def run(self) -> None:
        """Serves until it is stopped, and leaves nothing behind."""
        reason: errors.EnvloomError = errors.ServerGone("the server was stopped")
        try:
            self._start_template()
            while time.monotonic() < self._deadline:
                self._poll(self._oversight.look())
                self._mind_the_template()
                if self._owner.death is None and os.getppid() != self._owner.pid:
                    self._lose_learner()
                if self._is_orphaned and not self._table.pids.any():
                    break
            if self._is_loaded:
                self._template.dismiss(self._launch.options.close_timeout)
        except errors.EnvloomError as error:
            reason = error
        finally:
            self._template.end()
            processes.end_children()
            remove(self._folders.root)
            if self._listener:
                self._listener.close()
        self._records.relay()
        for channel in self._learner, *(x.channel for x in self._watchers):
            channel.send(messages.Error.of(reason))
        self._records.finish(_ORPHANED_SECONDS)

    def _stop(self) -> None:
        self._deadline = 0

    def _lose_learner(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + _ORPHANED_SECONDS)
        self._is_orphaned = True

    def _poll(self, seconds: float) -> None:
        assert self._template.link is not None
        channels: dict[Channel, Callable[[], None]] = {self._template.link: self._read_template}
        channels |= {x.channel: functools.partial(self._read_watcher, x) for x in self._watchers}
        handlers: dict[int, Callable[[], None]] = {self._records.fileno(): self._records.relay}
        if not self._is_orphaned:
            channels[self._learner] = self._read_learner
            if self._owner.death is not None:
                handlers[self._owner.death] = self._lose_learner
        if self._listener:
            handlers[self._listener.socket.fileno()] = self._accept
        poller = select.poll()
        for descriptor in handlers:
            poller.register(descriptor, select.POLLIN)
        for channel, handler in channels.items():
            poller.register(channel, select.POLLIN | select.POLLOUT * channel.sending)
            handlers[channel.fileno()] = handler
        for descriptor, _ in poller.poll(seconds * 1000):
            handlers[descriptor]()

    def _start_template(self) -> None:
        given = self._launch, self._table.control, self._folders, self._logs
        self._is_loaded = False
        self._template.start(functools.partial(run_template, *given))

    def _mind_the_template(self) -> None:
        self._template.continue_if_stopped()
        waited = self._template.seconds_waited(owes_a_worker=not self._is_loaded)
        if waited > (limit := self._launch.options.start_timeout or float("inf")):
            raise errors.StartError(f"importing the env took longer than start_timeout={limit:g}")

    def _read_template(self) -> None:
        link = self._template.link
        assert link is not None
        with contextlib.suppress(EOFError):
            link.flush()
            link.fill()
            while link is self._template.link and (message := link.take()):
                self._hear_template(message)
            return
        self._replace_template()  # not in a handler, whose exception its forks would inherit

    def _hear_template(self, message: messages.Message) -> None:
        match message:
            case messages.Died(pid, code, peak):
                for worker in np.flatnonzero(self._table.pids == pid).tolist():
                    self._note_death(worker, code, peak)
            case messages.Done() | messages.Error() if message.id is not None:
                self._spawning.discard(message.id)
                self._learner.send(message)
            case messages.Done():
                self._is_loaded = True
                if not self._has_started:
                    self._has_started = True
                    self._learner.send(messages.Serving(self._folders.root, fds=self._files))
            case messages.Unforkable():
                options = dataclasses.replace(self._launch.options, start_method="spawn")
                self._launch = dataclasses.replace(self._launch, options=options)
                self._template.dismiss(options.close_timeout)
                self._template.end()
                self._start_template()
            case messages.Error():
                raise message.exception()

    def _replace_template(self) -> None:
        """Its workers have died with it."""
        how = ending(self._template.end())
        if not self._is_loaded:
            raise errors.StartError(f"loading {self._launch.recipe.name!r} failed: {how}")
        processes.end_children(self._bystanders.__contains__)
        for worker in np.flatnonzero(self._table.pids).tolist():
            self._note_death(worker, -signal.SIGKILL, 0)
        while self._spawning:
            refusal = messages.Error.of(errors.StartError(f"the template died: {how}"))
            refusal.id = self._spawning.pop()
            self._learner.send(refusal)
        self._start_template()

    def _note_death(self, worker: int, code: int, peak: int) -> None:
        status, cause = self._oversight.judge(worker, code, peak)
        self._table.pids[worker] = 0
        self._records.relay()
        self._learner.send(messages.Ended(worker, status, cause))
        if worker in self._ending:
            self._learner.send(messages.Done(id=self._ending.pop(worker)))

    def _read_learner(self) -> None:
        try:
            self._learner.flush()
            self._learner.fill()
        except EOFError:
            self._lose_learner()
        while request := self._learner.take():
            self._hear_learner(request)

    def _hear_learner(self, request: messages.Message) -> None:
        match request:
            case messages.Spawn():
                assert self._template.link is not None
                self._spawning.add(request.id)
                self._template.link.send(request)
                os.close(request.fds[0])
            case messages.End(worker) if pid := int(self._table.pids[worker]):
                self._ending[worker] = request.id
                with contextlib.suppress(ProcessLookupError):  # the template ends what it started
                    os.kill(pid, signal.SIGKILL)
            case messages.End():
                self._learner.send(messages.Done(id=request.id))
            case messages.Panics(panics):
                for panic in panics:
                    self._panics.keep(panic)
                    if panic.report_path:
                        self._report_dir = str(Path(panic.report_path).parent)
            case messages.Stop():
                self._stop()

    def _accept(self) -> None:
        assert self._listener is not None
        with contextlib.suppress(OSError):
            connection, _ = self._listener.socket.accept()
            if system.peer_of(connection)[1] != os.geteuid() or len(self._watchers) >= MAX_SESSIONS:
                connection.close()
            else:
                self._watchers.append(Session.open(connection, None))

    def _read_watcher(self, session: Session) -> None:
        channel = session.channel
        try:
            channel.flush()
            channel.fill()
            while request := channel.take():
                if channel.sending:
                    raise errors.Refused("a request came before the last answer was read")
                answer = self._answer_watcher(request)
                answer.id = request.id
                channel.send(answer)
        except (EOFError, errors.Refused, errors.SpecMismatch) as error:
            if isinstance(error, errors.EnvloomError):
                channel.send(messages.Error.of(error))
            self._watchers.remove(session)
            session.close()

    def _answer_watcher(self, request: messages.Message) -> messages.Message:
        match request:
            case messages.Hello(role="watcher"):
                options = self._launch.options.plain()
                about = self._launch.name or "", os.getpid(), b"", options, 0, (0, 0)
                return messages.Welcome(*about, fds=self._files[:1])
            case messages.GetStats():
                about_us = os.getpid(), time.monotonic() - self._began, self._report_dir
                return messages.Snapshot(self._table.stats(self._panics, *about_us))
            case messages.GetPanics(since):
                return messages.Panics(self._panics.since(since), self._panics.total, b"")
            case messages.Stop():
                self._stop()
                return messages.Done()
        raise errors.Refused("this async pool is private to the learner that made it")
