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

    def __init__(self, folder: str) -> None:
        self.folder = folder  # its private one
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
    died: bool = False  # that failure was the end of its process
    marker: int = IDLE_MARK  # where it stopped

    @property
    def why(self) -> str | None:
        """Says why it has shown nothing, as in "it wrote to /tmp/orders.db"."""
        return next(iter(self.effects.values()), self.failure)

    @property
    def shown(self) -> bool:
        """Tells whether the work ran to its end and touched nothing outside."""
        return self.why is None

    def note(self, marker: int, effect: str) -> None:
        """Adds an effect, unless that marker has had one."""
        self.effects.setdefault(marker, f"it {clip(one_line(effect), 300)}")


Work = Callable[[Rehearsal], Iterable[Any]]


def unavailable() -> str | None:
    """Says why this process can hold no rehearsal, as far as that is known without a fork."""
    if lacking := seccomp.lacking():
        return f"a rehearsal needs {lacking}"
    of_python = {thread.name for thread in threading.enumerate()}
    return _held_thread([name for name in needed_threads() if name in of_python])


def _held_thread(names: list[str]) -> str | None:
    """Names a thread through which an effect could leave, or which a fork may wait for."""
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
            rehearsal = Rehearsal(os.path.realpath(stack.enter_context(temporary)))
            ours, theirs = map(stack.enter_context, socket.socketpair())
            for end in (ours, theirs):
                end.settimeout(None)  # an import may have called socket.setdefaulttimeout
            generator = random.getstate()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of forking with threads, which is checked next
                pid = os.fork()
        except OSError as error:
            return Outcome(failure=f"no rehearsal could be started: {error.strerror}")
        if not pid:
            random.setstate(generator)  # it reseeds itself in a fork
            _run(work, rehearsal, theirs, lambda x: _cut_off(rehearsal, x, beat, logs, modules))
        stack.callback(_end, pid)
        theirs.close()
        if why := _held_thread(needed_threads()):  # a math library has stopped its own for the fork
            return Outcome(failure=why)
        outcome, poll = Outcome(), select.poll()
        poll.register(ours, select.POLLIN)
        events = _events(poll, beat, seconds, lambda: (*rehearsal.words, len(outcome.results)))
        try:
            next(events)
            for descriptor in socket.recv_fds(ours, 1, 1)[1]:
                stack.callback(os.close, descriptor)
                poll.register(descriptor, select.POLLIN)
                judge = Judge(pid, seccomp.Listener(descriptor), rehearsal.folder)
            line = stack.enter_context(Connection(os.dup(ours.fileno())))
            while len({read_mark(marker)[1] for marker in outcome.effects}) < envs:
                if next(events) != ours.fileno():
                    _answer(judge, rehearsal, outcome)
                elif not _hear(line, outcome):
                    break
            else:
                outcome.failure = "its rehearsal was stopped"
        except StopIteration:
            outcome.failure = "its rehearsal hung"
        outcome.marker = rehearsal.marker[0]
        return outcome


def _end(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, ChildProcessError):  # an env may ignore SIGCHLD
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _events(
    poll: select.poll, beat: memoryview, seconds: float, progress: Callable[[], object]
) -> Iterator[int]:
    """Yields descriptors that can be read, until ``progress`` has not changed for so long."""
    position, stalled, now = None, 0.0, time.monotonic()
    while stalled <= seconds:
        beat[0] += 1
        yield from (x for x, events in poll.poll(1000 * _LOOK_SECONDS) if events & select.POLLIN)
        before, position = position, progress()
        then, now = now, time.monotonic()  # a long gap means that the job was suspended
        stalled = stalled + min(now - then, 2 * _LOOK_SECONDS) if position == before else 0.0


def _hear(line: Connection, outcome: Outcome) -> bool:
    """Takes a message of the fork's. Returns False once that has ended."""
    try:
        kind, value = line.recv()
    except (EOFError, OSError):
        kind, value, outcome.died = _END, "its rehearsal died", True
    if kind == _RESULT:
        outcome.results.append(value)
    elif kind == _EFFECT:
        outcome.note(*value)
    else:
        outcome.failure = value
    return kind != _END


def _answer(judge: Judge, rehearsal: Rehearsal, outcome: Outcome) -> None:
    """Allows or refuses the system call at which the fork waits."""
    if call := judge.listener.receive():
        try:
            result = judge.result_of(call, building=bool(rehearsal.words[2]))
        except Effect as effect:
            result = -errno.EPERM
            outcome.note(rehearsal.marker[0], str(effect))
        except (OSError, OverflowError, ValueError) as error:  # a bad descriptor or path
            result = -(getattr(error, "errno", None) or errno.EINVAL)
            if isinstance(error, PermissionError):  # or this process may not look at it
                outcome.note(rehearsal.marker[0], f"made the system call {call.name}")
        judge.listener.answer(call, result)


def _run(
    work: Work, rehearsal: Rehearsal, end: socket.socket, cut_off: Callable[[Connection], int]
) -> NoReturn:
    """This is the fork's whole life."""
    try:
        gc.freeze()  # the finalizers of the parent's garbage are the parent's
        line, listener, failure = Connection(end.fileno()), [], None
        try:
            try:
                listener.append(cut_off(line))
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


def _cut_off(
    rehearsal: Rehearsal, line: Connection, beat: memoryview, logs: bool, modules: Iterable[str]
) -> int:
    """Parts the fork from all that it shares. Returns the descriptor of its calls' listener."""
    system.die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a job that is preempted must still be saved
    signal.set_wakeup_fd(-1)
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    tempfile.tempdir = os.environ["TMPDIR"] = rehearsal.folder
    Mute({}, opened=False)
    for name in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    sys.dont_write_bytecode = True
    for descriptor in system.open_descriptors():
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and not is_log(descriptor):
            _take_own_offset(descriptor)
    Mute({}, opened=logs)
    own, beats_at = (np.asarray(x).ctypes.data for x in (rehearsal.words, beat))

    def tell(mapping: mappings.SharedMapping) -> None:
        if beats_at not in mapping.addresses:
            name = mapping.name if os.path.isfile(mapping.name) else "shared memory"
            line.send((_EFFECT, (rehearsal.marker[0], f"wrote to {name}")))

    mappings.copy_on_write([x for x in mappings.shared_mappings() if own not in x.addresses], tell)
    beat[0] += 1  # made private now, before a library such as pygame takes SIGSEGV over
    return seccomp.stop_all_but(unwatched_calls(line.fileno()))


def _take_own_offset(descriptor: int) -> None:
    """Opens a file anew, since a fork shares its offset and locks with its parent."""
    access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
    own = system.open_again(descriptor, access)
    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    system.move_descriptor(own, descriptor)
