"""A client's control connection to a server, and the private server behind ``make``."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import signal
import socket
import subprocess
import time
from collections import deque
from typing import Literal, TypeVar

from envloom.client.core.forked import ForkedServer
from envloom.shared import errors, system
from envloom.shared.faults.panic import Alert
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.options import ResolvedOptions
from envloom.shared.protocol import endpoints, log_records, messages
from envloom.shared.protocol.channel import PROTOCOL_VERSION, Channel
from envloom.shared.protocol.launch import Launch, server_command, server_environment
from envloom.shared.protocol.stats import Stats

LOOK_SECONDS = 1.0
_OWN_STOP_SECONDS, _STOP_SECONDS = 3.0, 30.0  # for a private server, and for a named one
_EXIT_SECONDS = 15.0  # longer than the server gives a step in flight

Answer = TypeVar("Answer", bound=messages.Message)


class Connection(contextlib.AbstractContextManager["Connection"]):
    """``welcome`` is the server's answer to the greeting; its descriptors close with this."""

    def __init__(
        self,
        peer: socket.socket,
        hello: messages.Hello,
        timeout: float | None,
        server: subprocess.Popen[bytes] | ForkedServer | None = None,
    ) -> None:
        peer.settimeout(None)  # whatever socket.setdefaulttimeout says
        self._channel = Channel(peer)
        self._server, self.is_private = server, server is not None
        self._pid = os.getpid()
        self._requests = self._stopped_looks = 0
        self._gone: errors.EnvloomError | None = None
        self._closed = self._is_reading = False
        self._records: deque[bytes] = deque()
        try:
            self.welcome = self._request(hello, messages.Welcome, timeout)
        except BaseException:
            self.close()
            raise

    @classmethod
    def to_named(
        cls,
        name: str,
        role: Literal["learner", "watcher"],
        timeout: float | None = None,
        num_envs: int | None = None,
        spec_hash: int | None = None,
    ) -> Connection:
        _fill_standard_descriptors()
        hello = messages.Hello(PROTOCOL_VERSION, role, num_envs, spec_hash)
        return cls(endpoints.dial(name), hello, timeout)

    @classmethod
    def to_private(cls, launch: Launch) -> Connection:
        ours, server = start_private(launch)
        return cls(ours, messages.Hello(PROTOCOL_VERSION, "learner"), None, server)

    def _request(
        self, request: messages.Message, kind: type[Answer], timeout: float | None = None
    ) -> Answer:
        if self._gone:
            raise self.gone()
        request.id = self._requests = self._requests + 1
        self._channel.send(request)
        try:
            self._is_reading = True
            while True:  # past the answers to requests that were interrupted
                try:
                    answer = self._receive(timeout or LOOK_SECONDS)
                except EOFError:
                    raise self.gone() from None
                except TimeoutError:
                    if timeout:
                        raise
                    self.mind_a_stop()
                    continue
                if self._gone:
                    raise self._gone
                if isinstance(answer, kind) and answer.id == request.id:
                    return answer
                if kind is messages.Welcome:  # no handler can make a request of its own yet
                    self._deliver_records()
        finally:
            self._is_reading = False
            self._deliver_records()

    def _receive(self, timeout: float) -> messages.Message:
        message = self._channel.receive(timeout)
        if isinstance(message, messages.Logged):
            self._records += message.records
        elif isinstance(message, messages.Error):
            self._gone = message.exception()
        return message

    def _deliver_records(self) -> None:
        while self._records:
            log_records.deliver(self._records.popleft())

    def hear_records(self) -> None:
        """Give the learner's handlers what the envs have logged so far."""
        if self._server:
            with contextlib.suppress(errors.EnvloomError, TimeoutError):  # the next wait will tell
                self._request(messages.Ping(), messages.Done, LOOK_SECONDS)

    def hear_arrived_records(self) -> None:
        """The same for those that have come, with no wait."""
        if self._is_reading:  # a signal handler waits, and must leave the answer where it is
            return
        try:
            self._is_reading = True
            with contextlib.suppress(EOFError, OSError):
                while self._server and not self._gone:
                    self._receive(0)
        finally:
            self._is_reading = False
        self._deliver_records()

    def begin_lease(self) -> None:
        self._request(messages.BeginLease(), messages.Done)

    def alerts(self) -> list[Alert]:
        return self._request(messages.GetAlerts(), messages.Alerts).alerts

    def stats(self, timeout: float | None = None) -> Stats:
        return self._request(messages.GetStats(), messages.Snapshot, timeout).stats

    def panics(self, since: int = 0, timeout: float | None = None) -> messages.Panics:
        """The kept panics after the first ``since``, and how many there have been in all."""
        return self._request(messages.GetPanics(since), messages.Panics, timeout)

    def stop(self, timeout: float) -> None:
        self._request(messages.Stop(), messages.Done, timeout)

    def layout(self) -> MemoryLayout:
        welcome = self.welcome
        options = ResolvedOptions(**welcome.options)
        return MemoryLayout(pickle.loads(welcome.spec), options, welcome.first_env_id)

    def mind_a_stop(self) -> None:
        """Call this every ``LOOK_SECONDS`` of a wait. Nobody else sees a stopped server."""
        pid = self._server.pid if self._server else system.peer_of(self._channel.socket)[0]
        self._stopped_looks = self._stopped_looks + 1 if pid and system.is_stopped(pid) else 0
        seconds = self._stopped_looks * LOOK_SECONDS
        if self._server and seconds >= _OWN_STOP_SECONDS:
            self._server.send_signal(signal.SIGCONT)
        elif seconds >= _STOP_SECONDS:
            self._stopped_looks = 0
            raise errors.ServerGone(
                f"the server (pid {pid}) has been stopped for {seconds:g} s: send it SIGCONT"
            )

    def gone(self) -> errors.ServerGone:
        """The error for a server that has ended, with its last words if it had any."""
        with contextlib.suppress(EOFError, OSError):
            while self._gone is None:
                self._receive(0.05)
        self._deliver_records()
        self._gone = self._gone or errors.ServerGone(f"the server has died. {errors.RESUME}")
        return errors.ServerGone(str(self._gone))

    def close(self) -> None:
        """Stop a private server, or hand back a lease. A fork only lets go of its copies."""
        if self._closed:
            return
        self._closed = True
        original = os.getpid() == self._pid
        greeted = hasattr(self, "welcome")
        try:
            if original and greeted and range(*self.welcome.workers):
                farewell = messages.Stop() if self._server else messages.Release()
                with contextlib.suppress(errors.EnvloomError, OSError):
                    self._request(farewell, messages.Done, _EXIT_SECONDS)
            if original and self._server:
                if not greeted:
                    self._channel.close()
                else:
                    self._await_last_words()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._server.wait(_EXIT_SECONDS)
                self._server.kill()  # does nothing to one that has exited
                self._server.wait()
        finally:
            self._channel.close()
            for descriptor in self.welcome.fds if greeted else ():
                os.close(descriptor)
            if self._server and not original:
                self._server.returncode = 0  # not this process's child: do not warn that it runs

    def _await_last_words(self) -> None:
        """The server sends them once its envs are closed."""
        options = ResolvedOptions(**self.welcome.options)
        patience = options.time_to_close(-(-options.num_envs // options.num_workers))
        deadline = time.monotonic() + _EXIT_SECONDS + patience
        with contextlib.suppress(EOFError, ConnectionError):
            while not self._gone and time.monotonic() < deadline:
                try:
                    self._receive(LOOK_SECONDS)
                except TimeoutError:
                    self.mind_a_stop()
                self._deliver_records()

    def __exit__(self, *_: object) -> None:
        self.close()


def start_private(launch: Launch) -> tuple[socket.socket, subprocess.Popen[bytes] | ForkedServer]:
    """Starts a server that ends with this process, and returns the line to it."""
    _fill_standard_descriptors()
    ours, theirs = socket.socketpair()
    owner, settings = (os.getpid(), theirs.fileno()), log_records.LogSettings.here()
    launch = dataclasses.replace(launch, owner=owner, log_settings=settings)
    with theirs:
        try:
            forks = launch.options.start_method == "fork"
            server = ForkedServer(launch, ours) if forks else _new_server(launch, theirs)
        except BaseException:
            ours.close()
            raise
    return ours, server


def _new_server(launch: Launch, line: socket.socket) -> subprocess.Popen[bytes]:
    launch_file = launch.write()
    try:
        return subprocess.Popen(
            server_command(launch_file, private=True),
            env=server_environment(),
            stdin=subprocess.DEVNULL,
            stdout=2 if launch.prints_to_stderr else None,
            pass_fds=(launch_file, line.fileno()),
        )
    finally:
        os.close(launch_file)


def _fill_standard_descriptors() -> None:
    """If stdout is closed, a socket or doorbell would take its number, and get every print."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
