"""Private servers that start without their imports, which are three quarters of a pool's cost.

An interpreter that has made those imports forks, and the fork runs the server's usual command, as a
child of the test's process. It has none of the test's memory, so envs travel as they always do.

A server starts as a user's does if the test has changed what a new process would inherit, if the
learner is a subprocess, or under ENVLOOM_TEST_COLD=1.
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from envloom.client.core import connection
from envloom.client.core.forked import ForkedServer
from envloom.shared import system
from envloom.shared.protocol.launch import server_command, server_environment

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from tests.support.preloader import main; main()"
)
_SET_FOR_EACH_TEST = ("ENVLOOM_RUNTIME_DIR", "XDG_STATE_HOME", "PYTEST_CURRENT_TEST")
_STATUS_LINES = ("Tgid", "Uid", "Gid", "Umask", "SigBlk", "SigIgn", "Cpus_allowed")
_cold_server = connection._new_server


class WarmServers:
    """It takes turns between two interpreters, so that a pool has neither the addresses nor the
    hash seed of the one before, and a state that depends on those still fails to travel.
    """

    def __init__(self):
        self._preloaders, self._inherited = [], None

    def prepare(self):
        """Call it before each test, so that no test sees a child of this process come or go."""
        if os.environ.get("ENVLOOM_TEST_COLD") == "1" or not system.FORKS_SIBLINGS:
            return
        if (inherited := _inherited()) != self._inherited:
            self.close()
            self._preloaders, self._inherited = [_Preloader(), _Preloader()], inherited
            connection._new_server = self._new_server

    def _new_server(self, launch, line):
        if _inherited() != self._inherited:
            return _cold_server(launch, line)
        self._preloaders.reverse()
        with open(launch.write(), "rb") as file, open(os.devnull) as nothing:
            standard = {0: nothing.fileno(), 1: 2 if launch.prints_to_stderr else 1, 2: 2}
            descriptors = standard | {x.fileno(): x.fileno() for x in (file, line)}
            command = server_command(file.fileno(), private=True)
            return _Server(self._preloaders[0].run(command, descriptors))

    def close(self):
        connection._new_server, self._inherited = _cold_server, None
        while self._preloaders:
            self._preloaders.pop().close()


def _inherited():
    """What a new process would take from this one, and a fork of a preloader cannot."""
    status = Path("/proc/thread-self/status").read_text().splitlines()
    return (
        {name: value for name, value in os.environ.items() if name not in _SET_FOR_EACH_TEST},
        [line for line in status if line.startswith(_STATUS_LINES)],
        Path("/proc/self/limits").read_text(),
        sys.executable,
    )


class _Preloader:
    def __init__(self):
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-c", _BOOT, json.dumps(list(map(str, sys.path)))]
            self._process = subprocess.Popen(command, stdin=theirs, env=server_environment())

    def run(self, command, descriptors):
        """Start a ``python -c`` command with these descriptors, by number, and return its pid."""
        assert command[1] == "-c"
        request = {"numbers": list(descriptors), "arguments": command[2:], "cwd": os.getcwd()}
        message = json.dumps(request | {"environment": server_environment()}).encode()
        reader, writer = os.pipe()
        with open(reader, "rb", buffering=0) as answer:
            with open(writer, "wb"):
                socket.send_fds(self._requests, [message], [writer, *descriptors.values()])
            return int(answer.read(32))

    def close(self):
        self._requests.close()
        self._process.kill()
        self._process.wait()


class _Server(ForkedServer):
    def __init__(self, pid):
        self.pid, self.returncode = pid, None
