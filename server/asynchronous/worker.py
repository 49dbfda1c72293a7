"""The process of one async env. It answers the learner's requests, one at a time."""

import contextlib
import faulthandler
import math
import os
import pickle
import reprlib
import socket
import sys
from time import perf_counter_ns
from typing import Any, NamedTuple

import numpy as np
from setproctitle import setproctitle

from envloom.server import exiting, processes
from envloom.server.asynchronous.dialects import Dialect, dialect_of
from envloom.server.asynchronous.obstacles import files_to_reopen
from envloom.server.asynchronous.own_loop import OwnLoop
from envloom.server.asynchronous.workdir import Workdir
from envloom.server.instances.attributes import get_attribute
from envloom.server.instances.builder import Builder
from envloom.server.recovery.held_files import HeldFile, Obstacle, reopen
from envloom.server.shards.base import step_status
from envloom.server.tracebacks import (
    DUMP_SIGNAL,
    cause_of_exception,
    cause_of_passing_the_cap,
    format_exception,
)
from envloom.shared import generators, system
from envloom.shared.asynchronous.folders import Folders
from envloom.shared.asynchronous.frames import HEADER, MAX_PICKLE, PACKET_BYTES, Reply, too_large
from envloom.shared.faults.status import Status
from envloom.shared.memory.control import (
    BEAT,
    BUSY_NS,
    DONE,
    IDLE_MARK,
    MARKER,
    PID,
    TIMED_STEPS,
    Stage,
)
from envloom.shared.memory.mailbox import dumps
from envloom.shared.pickling import by_value
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.spaces.padding import BadOutput
from envloom.shared.system.mappings import SharedMapping
from envloom.shared.system.memory_cap import MemoryCap, is_refusal

_ROOM_FOR_RIGHTS, _NOT_INHERITED = socket.CMSG_SPACE(4), int(socket.MSG_CMSG_CLOEXEC)
_MARKS = {"reset": Stage.RESET.mark(), "build": Stage.BUILD.mark()}
_STEP_MARK, _CALL_MARK, _VALUE = Stage.STEP.mark(), Stage.CALL.mark(), Reply.VALUE


class Words(NamedTuple):
    """This is an array of the control segment. NumPy's indexing would cost each env some pages."""

    flat: memoryview
    width: int

    @classmethod
    def of(cls, array: np.ndarray) -> "Words":
        return cls(array.reshape(-1).data, array.shape[1])

    def row(self, worker: int) -> memoryview:
        return self.flat[worker * self.width : (worker + 1) * self.width]


class Inheritance(NamedTuple):
    """This is what every worker has from the template."""

    launch: ResolvedLaunch
    builder: Builder | None  # None if each worker imports the env's modules itself
    words: tuple[Words, Words, Words]  # the control segment's notices, progress and times
    folders: Folders
    can_mount: bool
    descriptors: set[int]
    mappings: set[SharedMapping]


class _Refusal(Exception): ...


class AsyncWorker:
    """Each request is answered by the method of its name."""

    _dialect: Dialect

    def __init__(
        self, inheritance: Inheritance, link: socket.socket, worker: int, process: int
    ) -> None:
        self._from, self._link, self._process = inheritance, link, process
        self._stack_file = os.dup(link.fileno())  # its number, which `_take_row` fills
        self._take_row(worker)
        faulthandler.enable(self._stack_file, all_threads=True)
        faulthandler.register(DUMP_SIGNAL, self._stack_file, all_threads=True, chain=True)
        cap = inheritance.launch.options.memory_cap
        self._cap = MemoryCap(int(cap), counts_children=True) if cap else None
        self._loop = OwnLoop()
        self._workdir: Workdir | None = None
        self._readers: dict[int, HeldFile] = {}
        self._command = 0
        self._rights: list[tuple[int, int, bytes]] = []  # the descriptor that came with it, if any

    def _take_row(self, worker: int) -> None:
        notices, self._progress, self._times = (x.row(worker) for x in self._from.words)
        notices[PID] = self._pid = os.getpid()
        system.own_descendants()
        system.adopt_orphans()  # so that its daemons count as its own, in a fork and in its memory
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        stack_file = os.open(self._from.folders.stack(worker), flags, 0o600)
        system.move_descriptor(stack_file, self._stack_file)
        setproctitle(f"envloom worker {worker} [{self._from.launch.name}]")

    def serve(self) -> None:
        """Returns when the learner has hung up, and the env is closed.

        Among many envs each step begins with cold caches, so this loop calls little.
        """
        link, head = self._link, HEADER.size
        with contextlib.suppress(ConnectionError):
            while (received := link.recvmsg(PACKET_BYTES, _ROOM_FOR_RIGHTS, _NOT_INHERITED))[0]:
                data, self._rights, began = received[0], received[1], perf_counter_ns()
                self._command, size = HEADER.unpack_from(data)
                if len(data) < head + size:
                    rest = range(PACKET_BYTES, head + size, PACKET_BYTES)
                    data = b"".join([data, *(link.recv(PACKET_BYTES) for _ in rest)])
                reply = self._answer(data[head:])
                if os.getpid() != self._pid:  # the env has forked, and both have returned
                    os._exit(0)
                progress, took = self._progress, perf_counter_ns() - began
                if progress[MARKER] == _STEP_MARK:
                    self._times[progress[BEAT] % TIMED_STEPS] = took
                    progress[BEAT] += 1
                progress[BUSY_NS] += took
                progress[MARKER], progress[DONE] = IDLE_MARK, self._command
                data = HEADER.pack(self._command, len(reply)) + reply
                sent = link.send(data[:PACKET_BYTES])
                while sent < len(data):
                    sent += link.send(data[sent : sent + PACKET_BYTES])
        self._close()

    def _answer(self, data: bytes) -> bytes:
        name = None
        try:
            request = pickle.loads(data)
            if (name := request[0]) == "step":
                self._progress[MARKER] = _STEP_MARK
                value = self.step(request[1])
            else:
                self._progress[MARKER] = _MARKS.get(name, _CALL_MARK)
                value = getattr(self, name)(*request[1:])
            try:
                reply = pickle.dumps((_VALUE, value), 5)
            except Exception:
                reply = _pickled_by_value(value)
            if len(reply) > MAX_PICKLE:
                raise BadOutput(too_large("the env's result", len(reply)))
        except _Refusal as refusal:
            return dumps((Reply.REFUSED, str(refusal)))
        except BaseException as error:
            if name is None and not is_refusal(error):
                return dumps((Reply.REFUSED, f"the env's process cannot unpickle it: {error!r}"))
            return self._over_the_cap(error) or self._fault(name, error)
        return (self._cap and self._over_the_cap(None)) or reply

    def _fault(self, name: str | None, error: BaseException) -> bytes:
        cause = cause_of_exception(error)
        if name == "call" and isinstance(error, Exception):
            return dumps((Reply.RAISED, cause))
        in_reset = name == "reset" and not isinstance(error, BadOutput)
        return dumps((Reply.FAULT, (Status.RESET_ERROR if in_reset else step_status(error), cause)))

    def _over_the_cap(self, error: BaseException | None) -> bytes | None:
        """Returns the reply, if it has passed ``memory_cap`` or was refused more."""
        if not (self._cap and self._cap.was_passed(error)):
            return None
        self._cap.lift()
        stack = format_exception(error) if error else ""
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
        match result := self._dialect.reset(seed, options, spare_seed):
            case (obs, dict() as info):
                return obs, info
        raise BadOutput(f"reset: expected (obs, info dict) but received {result!r:.200}")

    def step(self, action: Any) -> Any:
        result = self._dialect.step(action)
        try:
            obs, reward, terminated, truncated, info = result
            if isinstance(info, dict) and math.isfinite(reward):
                return obs, reward, bool(terminated), bool(truncated), info
        except (TypeError, ValueError, OverflowError):
            pass
        expected = "(obs, finite reward, terminated, truncated, info dict)"
        raise BadOutput(f"step: expected {expected} but received {reprlib.repr(result)}")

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
        link, template = int.from_bytes(self._rights[0][2], sys.byteorder), os.getppid()
        try:
            if system.fork_sibling():
                return None
            os.dup2(link, self._link.fileno(), inheritable=False)
        except OSError as error:
            raise _Refusal(f"the system has no room for a process: {error.strerror}") from None
        finally:
            os.close(link)
        processes.join_parent(template)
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


def _pickled_by_value(value: Any) -> bytes:
    try:
        return by_value((_VALUE, value))
    except Exception as error:
        if is_refusal(error):
            raise
        raise BadOutput(f"the env's result cannot be pickled: {error!r:.200}") from None
