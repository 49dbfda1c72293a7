"""The template, as the coordinator sees it: the process that forks workers and tells of deaths."""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable

from envloom.server import processes
from envloom.shared import system
from envloom.shared.protocol.channel import Channel
from envloom.shared.protocol.messages import Leave

_LONGEST_WAIT = 86_400.0


class TemplateProcess:
    def __init__(self) -> None:
        self.link: Channel | None = None
        self.pid = 0
        self._owes_since = 0.0

    def start(self, main: Callable[[socket.socket], None]) -> None:
        ours, theirs = socket.socketpair()
        self.pid = processes.fork(lambda: main(theirs))
        theirs.close()
        ours.setblocking(False)
        self.link, self._owes_since = Channel(ours), time.monotonic()

    def seconds_waited(self, *, owes_a_worker: bool) -> float:
        """Call it at every tick."""
        if not owes_a_worker:
            self._owes_since = time.monotonic()
        return time.monotonic() - self._owes_since if owes_a_worker else 0.0

    def continue_if_stopped(self) -> None:
        """Nobody else could tell of a worker's death, or fork the next one."""
        if self.pid and system.is_stopped(self.pid):
            os.kill(self.pid, signal.SIGCONT)

    def dismiss(self, seconds: float | None) -> None:
        """Wait while it cleans up after the env's modules."""
        if self.link:
            self.link.send(Leave())
            with contextlib.suppress(EOFError, TimeoutError):
                while True:
                    self.link.receive(seconds or _LONGEST_WAIT)

    def end(self) -> int:
        """Returns its exit code."""
        pid, self.pid, code = self.pid, 0, -int(signal.SIGKILL)
        if self.link:
            self.link.close()
            self.link = None
        if pid in system.own_children():  # else it has been reaped
            processes.kill_group(pid)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return code
