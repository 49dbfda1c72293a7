"""A client's control connection to a server, and the private server behind ``make``."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import socket
import subprocess
from typing import Any

from envloom.shared import errors
from envloom.shared.faults.panic import Panic, panic_from_plain
from envloom.shared.protocol import endpoints
from envloom.shared.protocol.channel import PROTOCOL_VERSION, Channel, Message
from envloom.shared.protocol.launch import Launch, server_command, server_environment
from envloom.shared.protocol.stats import Stats

_EXIT_SECONDS = 15.0  # longer than the server gives its own workers


class Connection:
    """``welcome`` is the server's answer to the greeting; its descriptors close with this."""

    def __init__(self, peer: socket.socket, server: subprocess.Popen[bytes] | None = None) -> None:
        peer.settimeout(None)  # whatever socket.setdefaulttimeout says
        self._channel = Channel(peer)
        self._server = server
        self._pid = os.getpid()
        self._requests = 0
        self._gone: errors.EnvloomError | None = None
        self._closed = False
        self.welcome: Message = {"fds": []}

    @classmethod
    def to_named(
        cls, name: str, role: str, timeout: float | None = None, **terms: Any
    ) -> Connection:
        """``role`` is ``"learner"``, which leases workers, or ``"watcher"``."""
        _fill_standard_descriptors()
        return cls(endpoints.dial(name))._greet(role, timeout, terms)

    @classmethod
    def to_private(cls, launch: Launch) -> Connection:
        _fill_standard_descriptors()
        ours, theirs = socket.socketpair()
        with theirs:
            launch_file = dataclasses.replace(launch, owner=(os.getpid(), theirs.fileno())).write()
            try:
                server = subprocess.Popen(
                    server_command(launch_file),
                    env=server_environment(),
                    stdin=subprocess.DEVNULL,
                    stdout=2 if launch.prints_to_stderr else None,
                    pass_fds=(launch_file, theirs.fileno()),
                    start_new_session=True,  # Ctrl-C is for the learner alone
                )
            except BaseException:
                ours.close()
                raise
            finally:
                os.close(launch_file)
        return cls(ours, server)._greet("learner", None, {})

    def _greet(self, role: str, timeout: float | None, terms: dict[str, Any]) -> Connection:
        try:
            hello = {"protocol": PROTOCOL_VERSION, "role": role, **terms}
            self.welcome = self.request("hello", timeout, **hello)
        except BaseException:
            self.close()
            raise
        return self

    def request(self, kind: str, timeout: float | None = None, /, **fields: Any) -> Message:
        if self._gone:
            raise self.gone()
        self._requests += 1
        self._channel.send({"type": kind, "id": self._requests, **fields})
        while True:  # past the answers to requests that were interrupted
            try:
                answer = self._channel.receive(timeout)
            except EOFError:
                raise self.gone() from None
            if answer["type"] == "error":
                self._gone = errors.from_message(answer)
                raise self._gone
            if answer.get("id") == self._requests:
                return answer

    def stats(self, timeout: float | None = None) -> Stats:
        return self.request("stats", timeout)["stats"]

    def panics(self, since: int = 0, timeout: float | None = None) -> tuple[list[Panic], int]:
        """The kept panics after the first ``since``, and how many there have been in all."""
        answer = self.request("panics", timeout, since=since)
        return list(map(panic_from_plain, answer["panics"])), answer["total"]

    def stop(self, timeout: float) -> None:
        self.request("stop", timeout)

    def gone(self) -> errors.ServerGone:
        """The error for a server that has ended, with its last words if it had any."""
        with contextlib.suppress(EOFError, OSError):
            while self._gone is None:
                answer = self._channel.receive(0.05)
                self._gone = errors.from_message(answer) if answer["type"] == "error" else None
        self._gone = self._gone or errors.ServerGone("the server has died")
        return errors.ServerGone(str(self._gone))

    def close(self) -> None:
        """Stop a private server, or hand back a lease. A fork only lets go of its copies."""
        if self._closed:
            return
        self._closed = True
        original = os.getpid() == self._pid
        greeted = self.welcome.get("type") == "welcome"
        try:
            if original and greeted and range(*self.welcome["workers"]):
                with contextlib.suppress(errors.EnvloomError, OSError):
                    self.request("stop" if self._server else "release", _EXIT_SECONDS)
            if original and self._server:
                if not greeted:
                    self._channel.close()
                self._await_exit(self._server)
        finally:
            self._channel.close()
            for descriptor in self.welcome["fds"]:
                os.close(descriptor)
            if self._server and not original:
                self._server.returncode = 0  # not this process's child: do not warn that it runs

    def _await_exit(self, server: subprocess.Popen[bytes]) -> None:
        try:
            server.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _fill_standard_descriptors() -> None:
    """If stdout is closed, a socket or doorbell would take its number, and get every print."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
