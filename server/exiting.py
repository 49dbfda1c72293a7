"""What an interpreter does at its exit, for processes that end with ``os._exit``.

A fork must not unwind into its parent's code, so each step is taken here. The standard library
has only private names for them, which ``multiprocessing`` calls in its own children.
"""

# ruff: noqa: SLF001
# mypy: disable-error-code="attr-defined"

import atexit
import contextlib
import gc
import io
import logging
import math
import multiprocessing.process
import multiprocessing.util
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterable

from envloom.shared import system
from envloom.shared.protocol.log_records import all_loggers

logger = logging.getLogger("envloom.worker")

_BUFFERS = (io.BufferedWriter, io.BufferedRandom)
_kept: list[object] = []  # the parent's. Freed here, one of Ray's crashes the process


class _Keeper:
    """``atexit`` shows its handlers only to what ``unregister`` compares them with."""

    __hash__ = object.__hash__

    def __call__(self) -> None: ...

    def __eq__(self, handler: object) -> bool:
        _kept.append(handler)
        return False


def disown_inherited() -> None:
    """In a fork: the parent's finalizers and children stay the parent's, and queues and proxies
    of ``multiprocessing`` get locks and connections of their own.
    """
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False
    multiprocessing.process._children.clear()
    _kept.extend(multiprocessing.util._finalizer_registry.values())
    multiprocessing.util._finalizer_registry.clear()
    multiprocessing.util._run_after_forkers()


def adopt_finalizers() -> None:
    """In a standby that takes over: those of ``multiprocessing`` run only in their own process."""
    for finalizer in multiprocessing.util._finalizer_registry.values():
        finalizer._pid = os.getpid()


def forget_handlers() -> None:
    """In a fork of the learner, whose handlers are for its own exit and its own log records."""
    atexit.unregister(_Keeper())
    atexit._clear()
    logging._handlerList.clear()
    for each in all_loggers():
        _kept.extend(each.handlers)  # a file that is collected writes its buffer again
        each.handlers = []
    multiprocessing.process.current_process()._config["daemon"] = False  # envs may have children


def join_threads(seconds: float | None, beat: memoryview) -> None:
    """Wait for those that are no daemons. ``beat`` shows that the wait itself is not stuck."""
    for stop_executors in reversed(threading._threading_atexits):
        with contextlib.suppress(Exception):
            stop_executors()
    deadline = time.monotonic() + (seconds or math.inf)
    own = threading.current_thread()
    while threads := [x for x in threading.enumerate() if not x.daemon and x is not own]:
        if time.monotonic() > deadline:
            logger.warning("the thread %r did not end within close_timeout", threads[0].name)
            break
        beat[0] += 1
        with contextlib.suppress(RuntimeError):  # it is only just starting
            threads[0].join(0.005)
    beat[0] += 1


def run_handlers() -> None:
    """Those of ``atexit`` and ``multiprocessing``, and this process's own finalizers."""
    flush(written_files())  # in case one of them hangs
    atexit._run_exitfuncs()
    multiprocessing.util._exit_function()
    run_finalizers()
    logging.shutdown()


def run_finalizers() -> None:
    weakref.finalize._exitfunc()
    multiprocessing.util._run_finalizers()


def written_files() -> list[io.IOBase]:
    """The open file objects that were made since the last ``gc.freeze``, outermost first."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    files = []
    for file in (x for x in objects if type(x) in kinds):
        with contextlib.suppress(Exception):  # it is closed or detached
            if file.writable():
                files.append(file)
    return sorted(files, key=_depth)


def _depth(file: io.IOBase) -> int:
    """Text lies on a compressor, that on a buffer, and that on a descriptor."""
    if isinstance(file, io.TextIOBase):
        return 0
    return 3 if isinstance(file, io.RawIOBase) else 2 if isinstance(file, _BUFFERS) else 1


def flush(files: Iterable[io.IOBase]) -> None:
    for file in (*files, sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            file.flush()
    system.libc.fflush(None)


def close(files: list[io.IOBase]) -> None:
    """A compressed file is whole only once it is closed."""
    for file in files:
        with contextlib.suppress(Exception):
            if file.fileno() > 2:
                file.close()
