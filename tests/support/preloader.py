"""The interpreter behind ``warm_servers``. It runs ``python -c`` commands in forks of itself."""

import ctypes
import fcntl
import gc
import importlib
import json
import os
import socket
import sys

from setproctitle import setproctitle

from envloom.shared import system

# A server imports pytest for each env that is defined in a test's module.
_PRELOADED = ("envloom.server.main", "pytest")


def main():
    """Requests come on stdin. Each has a pipe for the fork's pid, then the fork's descriptors."""
    setproctitle("pytest preloader")  # it finds its room only while the environment is untouched
    requests = socket.socket(fileno=0)
    while (request := socket.recv_fds(requests, 1 << 20, 16))[0]:
        answer, *descriptors = request[1]
        for name in _PRELOADED:  # only now, since many runs start no pool
            importlib.import_module(name)
        gc.freeze()
        if not (pid := _fork_sibling()):
            requests.detach()
            os.close(answer)
            return _run(descriptors, **json.loads(request[0]))
        os.write(answer, b"%d" % pid)
        for descriptor in request[1]:
            os.close(descriptor)


def _fork_sibling():
    """With the fork handlers, so that each server has its own random numbers."""
    python = ctypes.pythonapi
    python.PyOS_BeforeFork()
    pid = system.fork_sibling()
    (python.PyOS_AfterFork_Parent if pid else python.PyOS_AfterFork_Child)()
    return pid


def _run(descriptors, numbers, arguments, environment, cwd):
    aside = [fcntl.fcntl(x, fcntl.F_DUPFD, max(numbers + descriptors) + 1) for x in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(aside, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    importlib.invalidate_caches()
    sys.modules["numpy.random"].seed()
    code, *sys.argv[1:] = arguments
    exec(code, vars(sys.modules["__main__"]))
