"""The process of one async env. It answers the learner's requests, one at a time."""

import contextlib
import faulthandler
import math
import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, NamedTuple

from setproctitle import setproctitle

from envloom.server import exiting
from envloom.server.asynchronous.dialects import Dialect, dialect_of
from envloom.server.asynchronous.obstacles import files_to_reopen
from envloom.server.asynchronous.own_loop import OwnLoop
from envloom.server.asynchronous.workdir import Workdir
from envloom.server.instances.attributes import get_attribute
from envloom.server.instances.builder import Builder
from envloom.server.recovery.held_files import HeldFile, Obstacle, reopen
from envloom.server.tracebacks import DUMP_SIGNAL, cause_of_exception, cause_of_passing_the_cap
from envloom.shared import generators, system
from envloom.shared.asynchronous.folders import Folders
from envloom.shared.asynchronous.frames import HEADER, MAX_PICKLE, READ_BYTES, Reply, too_large
from envloom.shared.faults.status import Status
from envloom.shared.memory.control import (
    BEAT,
    BUSY_NS,
    DONE,
    IDLE_MARK,
    MARKER,
    PID,
    TIMED_STEPS,
    Control,
    Stage,
)
from envloom.shared.memory.mailbox import dumps
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.system.mappings import SharedMapping
from envloom.shared.system.memory_cap import MemoryCap, is_refusal

_ROOM_FOR_A_DESCRIPTOR, _NOT_INHERITED = socket.CMSG_SPACE(4), int(socket.MSG_CMSG_CLOEXEC)
_STAGES = {"step": Stage.STEP, "reset": Stage.RESET, "build": Stage.BUILD}
_MARKS = {name: stage.mark() for name, stage in _STAGES.items()}
_CALL_MARK = Stage.CALL.mark()


class Inheritance(NamedTuple):
    """This is what every worker has from the template."""

    launch: ResolvedLaunch
    builder: Builder | None  # None if each worker imports the env's modules itself
    control: Control
    folders: Folders
    can_mount: bool
    descriptors: set[int]
    mappings: set[SharedMapping]


class _BadOutput(Exception): ...


class _Refusal(Exception): ...


class AsyncWorker:
    _dialect: Dialect

    def __init__(self, inheritance: Inheritance, worker: int, process: int, link: int) -> None:
        self._from, self._process = inheritance, process
        self._link = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, link)
        self._link.settimeout(None)  # an import may have called socket.setdefaulttimeout
        self._stack_file = os.dup(link)  # its number, which `_take_row` fills
        self._take_row(worker)
        faulthandler.enable(self._stack_file, all_threads=True)
        faulthandler.register(DUMP_SIGNAL, self._stack_file, all_threads=True, chain=True)
        cap = inheritance.launch.options.memory_cap
        self._cap = MemoryCap(int(cap), counts_children=True) if cap else None
        self._loop = OwnLoop()
        self._workdir: Workdir | None = None
        self._readers: dict[int, HeldFile] = {}
        self._command, self._received = 0, -1  # the latter is a descriptor that came with it

    def _take_row(self, worker: int) -> None:
        words, self._pid = self._from.control, os.getpid()
        words.notices[worker, PID] = self._pid
        self._progress, self._times = words.progress[worker].data, words.step_ns[worker].data
        system.own_descendants()
        system.adopt_orphans()  # so that its daemons count as its own, in a fork and in its memory
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        stack_file = os.open(self._from.folders.stack(worker), flags, 0o600)
        os.dup2(stack_file, self._stack_file, inheritable=False)
        os.close(stack_file)
        setproctitle(f"envloom worker {worker} [{self._from.launch.name}]")

    def serve(self) -> None:
        """Returns when the learner has hung up, and the env is closed."""
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                request, began = self._receive(), perf_counter_ns()
                reply = self._answer(request)
                if os.getpid() != self._pid:  # the env has forked, and both have returned
                    os._exit(0)
                progress, took = self._progress, perf_counter_ns() - began
                if progress[MARKER] == 0:  # a step
                    self._times[progress[BEAT] % TIMED_STEPS] = took
                    progress[BEAT] += 1
                progress[BUSY_NS] += took
                progress[MARKER], progress[DONE] = IDLE_MARK, self._command
                self._link.sendall(HEADER.pack(self._command, len(reply)) + reply)
        self._close()

    def _receive(self) -> bytes | bytearray:
        data, rights, _, _ = self._link.recvmsg(READ_BYTES, _ROOM_FOR_A_DESCRIPTOR, _NOT_INHERITED)
        if rights:
            self._received = int.from_bytes(rights[0][2], sys.byteorder)
        while len(data) < HEADER.size:
            data += self._read(HEADER.size)
        self._command, size = HEADER.unpack_from(data)
        if len(data) == HEADER.size + size:
            return data[HEADER.size :]
        request = bytearray(data[HEADER.size :])
        while len(request) < size:
            request += self._read(1 << 20)
        return request

    def _read(self, most: int) -> bytes:
        if not (data := self._link.recv(most)):
            raise EOFError
        return data

    def _answer(self, request: bytes | bytearray) -> bytes:
        name = ""
        try:
            try:
                name, *arguments = pickle.loads(request)
            except Exception as error:
                if is_refusal(error):
                    raise
                raise _Refusal(f"the env's process cannot unpickle it: {error!r}") from None
            self._progress[MARKER] = _MARKS.get(name, _CALL_MARK)
            reply = _pickled(_HANDLERS[name](self, *arguments))
        except _Refusal as refusal:
            return dumps((Reply.REFUSED, str(refusal)))
        except BaseException as error:
            return self._fault(name, error)
        return self._out_of_memory(None) if self._cap and self._cap.was_passed() else reply

    def _fault(self, name: str, error: BaseException) -> bytes:
        if self._cap:
            self._cap.lift()
            if is_refusal(error) or self._cap.was_passed():
                return self._out_of_memory(error)
            self._cap.apply()
        if isinstance(error, _BadOutput):
            code, error = Status.BAD_OUTPUT, ValueError(*error.args)
        elif name == "reset":
            code = Status.RESET_ERROR
        else:
            code = Status.INVARIANT_VIOLATION if isinstance(error, AssertionError) else Status.PANIC
        cause = cause_of_exception(error)
        if name == "call" and isinstance(error, Exception):
            return dumps((Reply.RAISED, cause))
        return dumps((Reply.FAULT, (code, cause)))

    def _out_of_memory(self, error: BaseException | None) -> bytes:
        assert self._cap is not None
        self._cap.lift()
        stack = cause_of_exception(error).traceback if error else ""
        cause = cause_of_passing_the_cap(self._from.launch.options.memory_cap, stack)
        return dumps((Reply.FAULT, (Status.OUT_OF_MEMORY, cause)))

    def build(self, kwargs: dict[str, Any], seed: int) -> str | None:
        given = self._from
        if given.launch.recipe.workdir:
            self._workdir = Workdir(given.folders, self._process, can_mount=given.can_mount)
        builder = given.builder or Builder(given.launch.recipe)
        generators.seed_all(seed)
        self._dialect = dialect_of(builder.build(0, kwargs), self._loop.finish)
        return self._workdir.path if self._workdir else None

    def reset(self, seed: int | None, options: Any, spare_seed: int | None) -> Any:
        result = self._dialect.reset(seed, options, spare_seed)
        if not _is_result(result, 2):
            raise _BadOutput(f"reset: expected (obs, info dict) but received {result!r:.200}")
        return tuple(result)

    def step(self, action: Any) -> Any:
        result = self._dialect.step(action)
        if not _is_result(result, 5):
            expected = "(obs, reward, terminated, truncated, info dict)"
            raise _BadOutput(f"step: expected {expected} but received {result!r:.200}")
        obs, reward, terminated, truncated, info = result
        try:
            if math.isfinite(reward):
                return obs, reward, bool(terminated), bool(truncated), info
        except (TypeError, ValueError, OverflowError):
            pass
        raise _BadOutput(
            f"step: expected a finite reward and two flags but received {result[1:4]!r:.200}"
        )

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found = get_attribute(self._dialect.env, name)
        return self._loop.finish(found(*args, **kwargs)) if callable(found) else found

    def check_fork(self) -> None:
        ours = {self._link.fileno(), self._stack_file, *self._loop.descriptors}
        self._readers = {}  # whose paths would pass for the env's own
        try:
            if self._workdir:
                self._workdir.check_copy()
            self._readers = files_to_reopen(ours, self._from.descriptors, self._from.mappings)
        except (Obstacle, OSError, RecursionError) as obstacle:
            raise _Refusal(str(obstacle)) from None
        exiting.flush([])  # or each branch would print it too

    def fork(self, worker: int, process: int, command: int) -> str | None:
        """It follows ``check_fork``, and returns twice. The branch answers on its own link."""
        link, template = self._received, os.getppid()
        try:
            if system.fork_sibling():
                return None
            os.dup2(link, self._link.fileno(), inheritable=False)
        except OSError as error:
            raise _Refusal(f"the system has no room for a process: {error.strerror}") from None
        finally:
            os.close(link)
        os.setpgid(0, 0)
        system.die_with_parent()
        if os.getppid() != template:
            os.kill(os.getpid(), signal.SIGKILL)
        self._take_row(worker)
        self._command, self._progress[MARKER] = command, _CALL_MARK
        exiting.disown_inherited()
        self._loop.part_from_source()
        try:
            self._take_own_files(process)
        except OSError as error:
            raise _Refusal(f"its folder cannot be copied: {error}") from None
        return self._workdir.path if self._workdir else None

    def _take_own_files(self, process: int) -> None:
        """A fork would share its place in each file that is being read."""
        if self._workdir:
            self._workdir.move_to_a_copy(process)
            for descriptor, file in self._readers.items():
                path = self._workdir.in_the_copy(file.path)
                self._readers[descriptor] = file._replace(path=path, inode=os.stat(path).st_ino)
        reopen(self._readers)
        self._readers = {}

    def _close(self) -> None:
        self._progress[MARKER] = Stage.CLOSE.mark()
        with contextlib.suppress(BaseException):  # it may never have been built, or reset
            self._dialect.close()
        exiting.run_handlers()
        files = exiting.written_files()
        exiting.flush(files)
        exiting.close(files)


_HANDLERS: dict[str, Callable[..., Any]] = {
    name: getattr(AsyncWorker, name)
    for name in ("build", "reset", "step", "call", "check_fork", "fork")
}


def _is_result(result: Any, length: int) -> bool:
    return (
        isinstance(result, (tuple, list)) and len(result) == length and isinstance(result[-1], dict)
    )


def _pickled(value: Any) -> bytes:
    try:
        reply = dumps((Reply.VALUE, value))
    except Exception as error:
        if is_refusal(error):
            raise
        raise _BadOutput(f"the env's result cannot be pickled: {error!r:.200}") from None
    if len(reply) > MAX_PICKLE:
        raise _BadOutput(too_large("the env's result", len(reply)))
    return reply
