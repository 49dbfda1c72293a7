"""Running envs in a throwaway fork of this process, where what they do leaves no trace."""

import builtins
import contextlib
import faulthandler
import fcntl
import io
import logging
import os
import resource
import signal
import stat
import sys
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import IO, Any

from envloom.server.instances import global_generators
from envloom.shared import system

Finding = tuple[str, Any]  # a name and a value
_LOOK_SECONDS = 0.2
_REFUSED = (
    *("subprocess.Popen", "os.system", "os.fork", "os.exec", "os.posix_spawn", "os.kill"),
    *("socket.connect", "socket.bind", "socket.sendto", "sqlite3.connect"),
    *("os.remove", "os.rename", "os.rmdir", "os.link", "os.symlink"),
)


def in_a_fork(
    prepare: Callable[[], Iterator[tuple[float, Finding]]], beat: memoryview, seconds: float
) -> Iterator[Finding]:
    """The findings that are yielded there, until that ends, dies or hangs. An exception is one,
    named "cut_short". Only ``prepare`` itself may still make files.

    With each it yields the seconds that the next may take. The first may take ``seconds``.
    """
    generators, (reader, writer) = global_generators.saved(), os.pipe()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of threads that it can do without
            pid = os.fork()
    except OSError:
        pid = -1
    if not pid:
        try:
            global_generators.put_back(generators)  # `random` reseeds itself in a fork
            line = Connection(writer, readable=False)
            work = prepare()
            _cut_off(writer)
            for item in work:
                line.send(item)
        except BaseException as error:
            line.send((0, ("cut_short", repr(error))))
        finally:
            os._exit(0)
    os.close(writer)
    try:
        with Connection(reader, writable=False) as line, contextlib.suppress(EOFError):
            while seconds > 0:
                beat[0] += 1
                if line.poll(_LOOK_SECONDS):
                    seconds, value = line.recv()
                    yield value
                else:
                    seconds -= _LOOK_SECONDS
    finally:
        if pid > 0:
            os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):  # an env may have ignored SIGCHLD
                os.waitpid(pid, 0)


def _cut_off(spared: int) -> None:
    system.die_with_parent()
    faulthandler.disable()
    logging.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.dont_write_bytecode = True
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in system.open_descriptors() - {spared, nowhere}:
        is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
        if is_file and system.is_scratch_file(descriptor):
            continue
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
            os.dup2(nowhere, descriptor)
        elif is_file:  # a fork shares its offsets
            with system.read_from_start(descriptor) as own:
                os.lseek(own.fileno(), os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own.fileno(), descriptor)
    real = builtins.open

    def open_(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> IO[Any]:
        if not isinstance(file, int) and set(mode) & set("wax+"):
            file, mode = os.devnull, mode.replace("x", "w")
        return real(file, mode, *args, **kwargs)

    vars(builtins)["open"] = vars(io)["open"] = open_
    sys.addaudithook(_refuse)


def _refuse(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        path, _, flags = arguments
        refused = flags & os.O_ACCMODE and not isinstance(path, int) and path != os.devnull
    elif event == "os.truncate":
        refused = not isinstance(arguments[0], int)
    else:
        refused = event in _REFUSED or (event == "os.mkdir" and not os.path.isdir(arguments[0]))
    if refused:
        raise PermissionError(f"{event} is refused while a saved state is on trial")
