"""A private server that is a fork of the learner, for ``start_method="fork"``."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
import traceback

from envloom.shared import system
from envloom.shared.protocol.launch import Launch


class ForkedServer:
    """It has what a ``Connection`` uses of ``subprocess.Popen``."""

    def __init__(self, launch: Launch, learners_end: socket.socket) -> None:
        from envloom.server.main import forked_server  # other learners load none of the server

        for stream in (sys.stdout, sys.stderr):  # or each worker would print what they hold
            with contextlib.suppress(Exception):
                stream.flush()
        system.libc.fflush(None)
        self.returncode: int | None = None
        self.pid = os.fork()
        if not self.pid:
            try:
                learners_end.close()
                forked_server(launch)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)

    def _has_ended(self) -> bool:
        if self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
                self.returncode = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # the learner ignores SIGCHLD, or has reaped it
                self.returncode = 0
        return self.returncode is not None

    def wait(self, timeout: float = float("inf")) -> None:
        deadline = time.monotonic() + timeout
        while not self._has_ended():
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("the server", timeout)
            time.sleep(0.002)

    def send_signal(self, number: int) -> None:
        if not self._has_ended():
            os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
