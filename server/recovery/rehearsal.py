"""A rehearsal tries steps in a fork that the kernel keeps from changing anything outside it.

    this process                          the fork
    judges each call (effects.py) ◄────── stops at any system call that is not plainly harmless
    collects the results          ◄────── runs the work, with its logs muted
                                          writes to private copies of shared memory

So "these steps touch nothing outside" is shown, for C as for Python, and is not guessed.
"""

import contextlib
import errno
import faulthandler
import fcntl
import gc
import importlib
import mmap
import os
import random
import resource
import select
import signal
import socket
import stat
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np

from envloom.server.instances.muting import Mute, is_log
from envloom.server.recovery.threads import ALLOCATOR_THREADS, needed_threads
from envloom.shared import system
from envloom.shared.memory.control import IDLE_MARK, read_mark
from envloom.shared.system import mappings, seccomp
from envloom.shared.system.effects import Effect, Judge, unwatched_calls
from envloom.shared.text import clip, one_line

_LOOK_SECONDS = 0.1
_RESULT, _EFFECT, _END = range(3)


class Rehearsal:
    """This is what the work is given: words that the watching process can read."""

    def __init__(self) -> None:
        self.words = memoryview(mmap.mmap(-1, 24)).cast("Q")
        self.marker, self.beat = self.words[:1], self.words[1:2]  # as those of a worker
        self.marker[0] = IDLE_MARK

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """In here, files that are written go to a private folder, and are no effect."""
        self.words[2] += 1
        try:
            yield
        finally:
            self.words[2] -= 1


@dataclass
class Outcome:
    """This is what a rehearsal found. Whatever that is, it has changed nothing."""

    results: list[Any] = field(default_factory=list)  # what the work yielded
    effects: dict[int, str] = field(default_factory=dict)  # the first under each marker
    failure: str | None = None  # why it could not be run, or did not reach its end
    marker: int = IDLE_MARK  # where it stopped

    @property
    def why(self) -> str | None:
        """Says why it has shown nothing, as in "it wrote to /tmp/orders.db"."""
        return next(iter(self.effects.values()), self.failure)

    @property
    def shown(self) -> bool:
        """Whether the work ran to its end and touched nothing outside."""
        return self.why is None


Work = Callable[[Rehearsal], Iterable[Any]]


def unavailable() -> str | None:
    """Says why this process can hold no rehearsal, as far as that is known without a fork."""
    if lacking := seccomp.lacking():
        return f"a rehearsal needs {lacking}"
    of_python = {thread.name for thread in threading.enumerate()}
    return _held_thread([name for name in needed_threads() if name in of_python])


def _held_thread(names: list[str]) -> str | None:
    """An effect could leave through it, and a fork may wait for it for ever."""
    names = [name for name in names if name not in ALLOCATOR_THREADS]
    return f"its worker holds a thread ({one_line(names[0])})" if names else None


def rehearse(
    work: Work,
    *,
    beat: memoryview,
    seconds: float,
    logs: bool = True,
    modules: Iterable[str] = (),
    envs: int = 1,
) -> Outcome:
    """Runs ``work``, a generator, in a fork. A call with an effect fails there with EPERM.

    Args:
        work: What it yields is pickled into the outcome.
        beat: A word that is raised meanwhile, for the watchdog.
        seconds: The longest that the work may go without a yield, or a move of its words.
        logs: Whether a file that Python opens only for writing is muted. Otherwise that is an
            effect. Logs that are open already are always muted.
        modules: These are imported first, while that may still have effects.
        envs: The rehearsal stops once so many envs have had an effect.
    """
    if why := unavailable():
        return Outcome(failure=why)
    with contextlib.ExitStack() as stack:
        try:
            temporary = tempfile.TemporaryDirectory(prefix="envloom-", ignore_cleanup_errors=True)
            folder = os.path.realpath(stack.enter_context(temporary))
            ours, theirs = map(stack.enter_context, socket.socketpair())
            for end in (ours, theirs):
                end.settimeout(None)  # an import may have called socket.setdefaulttimeout
            rehearsal, generator = Rehearsal(), random.getstate()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of forking with threads, which is checked next
                pid = os.fork()
        except OSError as error:
            return Outcome(failure=f"no rehearsal could be started: {error.strerror}")
        if not pid:
            random.setstate(generator)  # it reseeds itself in a fork
            _run(work, rehearsal, theirs, _Setting(folder, beat, logs, modules))
        stack.callback(_end, pid)
        theirs.close()
        if why := _held_thread(needed_threads()):  # a math library has stopped its own for the fork
            return Outcome(failure=why)
        outcome = _Watcher(pid, rehearsal, ours, folder, stack).watch(beat, seconds, envs)
        outcome.marker = rehearsal.marker[0]
        return outcome


def _end(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, ChildProcessError):  # an env may ignore SIGCHLD
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


class _Watcher:
    """This is the side of the process that forked."""

    def __init__(
        self,
        pid: int,
        rehearsal: Rehearsal,
        line: socket.socket,
        folder: str,
        stack: contextlib.ExitStack,
    ) -> None:
        self._pid, self._words, self._folder, self._stack = pid, rehearsal.words, folder, stack
        self._socket, self._line = line, stack.enter_context(Connection(os.dup(line.fileno())))
        self._poll, self._outcome = select.poll(), Outcome()
        self._poll.register(line, select.POLLIN)
        self._greeted = False

    def watch(self, beat: memoryview, seconds: float, envs: int) -> Outcome:
        outcome, position, stalled, now = self._outcome, None, 0.0, time.monotonic()
        while len({read_mark(marker)[1] for marker in outcome.effects}) < envs:
            beat[0] += 1
            for descriptor, events in self._poll.poll(1000 * _LOOK_SECONDS):
                if descriptor != self._socket.fileno():
                    if events & select.POLLIN:
                        self._answer()
                elif not self._hear():
                    return outcome
            before, position = position, (*self._words, len(outcome.results))
            then, now = now, time.monotonic()  # a long gap means that the job was suspended
            stalled = stalled + min(now - then, 2 * _LOOK_SECONDS) if position == before else 0.0
            if stalled > seconds:
                outcome.failure = "its rehearsal hung"
                return outcome
        outcome.failure = "its rehearsal was stopped"
        return outcome

    def _hear(self) -> bool:
        """Returns False once the fork has ended."""
        try:
            if not self._greeted:
                self._greeted = True
                for descriptor in socket.recv_fds(self._socket, 1, 1)[1]:
                    self._stack.callback(os.close, descriptor)
                    self._poll.register(descriptor, select.POLLIN)
                    self._listener = seccomp.Listener(descriptor)
                    self._judge = Judge(self._pid, self._listener, self._folder)
                return True
            kind, value = self._line.recv()
        except (EOFError, OSError):
            kind, value = _END, "its rehearsal died"
        if kind == _RESULT:
            self._outcome.results.append(value)
        elif kind == _EFFECT:
            self._note(*value)
        else:
            self._outcome.failure = value
        return kind != _END

    def _answer(self) -> None:
        if call := self._listener.receive():
            try:
                result = self._judge.result_of(call, building=bool(self._words[2]))
            except Effect as effect:
                result = -errno.EPERM
                self._note(self._words[0], str(effect))
            except (OSError, OverflowError, ValueError) as error:  # a bad descriptor or path
                result = -(getattr(error, "errno", None) or errno.EINVAL)
                if isinstance(error, PermissionError):  # or this process may not look at it
                    self._note(self._words[0], f"made the system call {call.name}")
            self._listener.answer(call, result)

    def _note(self, marker: int, effect: str) -> None:
        self._outcome.effects.setdefault(marker, f"it {clip(one_line(effect), 300)}")


@dataclass
class _Setting:
    folder: str
    beat: memoryview
    logs: bool
    modules: Iterable[str]


def _run(work: Work, rehearsal: Rehearsal, end: socket.socket, setting: _Setting) -> NoReturn:
    """This is the fork's whole life."""
    try:
        gc.freeze()  # the finalizers of the parent's garbage are the parent's
        line, listener, failure = Connection(end.fileno()), [], None
        try:
            try:
                listener.append(_cut_off(rehearsal, line, setting))
            finally:
                socket.send_fds(end, [b"!"], listener)
            for result in work(rehearsal):
                line.send((_RESULT, result))
            failure = unavailable()  # a thread that it has started may yet have an effect
        except BaseException as error:
            what = "its rehearsal raised" if listener else "no rehearsal could be started:"
            failure = f"{what} {clip(one_line(repr(error)), 300)}"
        line.send((_END, failure))
    finally:
        os._exit(0)


def _cut_off(rehearsal: Rehearsal, line: Connection, setting: _Setting) -> int:
    system.die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a job that is preempted must still be saved
    signal.set_wakeup_fd(-1)
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    tempfile.tempdir = os.environ["TMPDIR"] = setting.folder
    Mute({}, opened=False)
    for name in setting.modules:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    sys.dont_write_bytecode = True
    for descriptor in system.open_descriptors():
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and not is_log(descriptor):
            _take_own_offset(descriptor)
    Mute({}, opened=setting.logs)
    own, beat = (np.asarray(x).ctypes.data for x in (rehearsal.words, setting.beat))

    def tell(mapping: mappings.SharedMapping) -> None:
        if beat not in mapping.addresses:
            name = mapping.name if os.path.isfile(mapping.name) else "shared memory"
            line.send((_EFFECT, (rehearsal.marker[0], f"wrote to {name}")))

    mappings.copy_on_write([x for x in mappings.shared_mappings() if own not in x.addresses], tell)
    setting.beat[0] += 1  # made private now, before a library such as pygame takes SIGSEGV over
    return seccomp.stop_all_but(unwatched_calls(line.fileno()))


def _take_own_offset(descriptor: int) -> None:
    """A fork shares each file's offset and locks with its parent."""
    access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    own = system.open_again(descriptor, access)
    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(own, descriptor)
    os.close(own)
