"""A standby is a dormant copy of a worker, which takes over when that dies.

It is a fork, so it has every wrapper, generator and native heap.
"""

import contextlib
import io
import os
import pickle
import resource
import signal
import socket
from collections import deque
from time import perf_counter_ns

import numpy as np
from setproctitle import getproctitle, setproctitle

from envloom.server import exiting
from envloom.server.recovery.catch_up import Answer, Command, ForkPoint
from envloom.server.recovery.held_files import HeldFile, Obstacle, held_files, let_go, reopen
from envloom.server.recovery.threads import needed_threads
from envloom.server.slots.rows import Rows
from envloom.shared import system
from envloom.shared.memory.control import (
    DONE,
    IDLE_MARK,
    LOST_STANDBY,
    MARKER,
    PID,
    STANDBY,
    Control,
)
from envloom.shared.protocol.channel import Channel

_MAX_LOG_BYTES = 64 << 20

# Where each log stood at the last commit, if a dead worker may have written past that since.
LogEnds = dict[int, int] | None


class Promoted(Exception):
    """This is raised in a standby, out of the call that forked it, when its worker has died."""


class HeldThread(Obstacle):
    """A thread is the only obstacle, so that all that the envs write is still counted."""


class Standby:
    """This is a worker's hold on its standby."""

    def __init__(
        self, words: Control, index: int, link: Channel, wake: int, inherited: set[int]
    ) -> None:
        """Make this before any env is built. ``inherited`` are the template's descriptors."""
        self._progress, self._notices = words.progress[index].data, words.notices[index].data
        self._link, self._wake, self._inherited = link, wake, inherited
        self._ours = system.open_descriptors()
        self.point: ForkPoint | None = None
        self._is_first = False  # the standby has the envs as their constructors left them
        self._logged = 0
        self._ended = 0  # what its ended children had used, when none had left a daemon
        self._recent: deque[int] = deque(maxlen=16)  # standbys, which may not be reaped yet

    @property
    def has_died(self) -> bool:
        return 0 != self._progress[STANDBY] == self._notices[LOST_STANDBY]

    def log(self, entry: Command | Answer | None) -> bool:
        """Keeps what the journal lacks. Returns False once a renewal is needed for room."""
        if self.point:
            data = pickle.dumps(entry, 5)
            self._logged += len(data)
            try:
                if system.own_write(os.write(self.point.log, data)) < len(data):
                    raise OSError
            except OSError:
                self.drop()
        return self._logged < _MAX_LOG_BYTES

    def renew(self, word: int, rows: Rows, log_ends: LogEnds = None) -> int:
        """Forks a new standby at ``rows``, and returns the nanoseconds that this took.

        It commits command ``word``, if that is still to do, so that no death can come between the
        two. It raises ``Obstacle`` if it cannot fork, and ``Promoted`` in the standby.
        """
        if (files := self._files()) and not word:  # this one may stay, with no count of lines
            exiting.flush(exiting.written_files())
        if log_ends is not None:
            files |= {x: y._replace(offset=log_ends.get(x)) for x, y in files.items() if y.is_log}
        fields = {
            name: np.array(x) if isinstance(x, np.ndarray) else list(x)
            for name, x in rows.fields.items()
            if not name.startswith("final_")
        }
        with contextlib.ExitStack() as stack:
            try:
                log = system.scratch_file("envloom-commands")
                self._replace_point(ForkPoint(word, fields, list(rows.totals), files, log))
                heard, told = map(stack.enter_context, map(io.FileIO, os.pipe(), "rw"))
                began, pid = perf_counter_ns(), system.fork_sibling()
            except OSError as error:
                self.drop()
                raise Obstacle(f"it cannot fork: {error.strerror}") from None
            self._is_first = not word
            if pid:
                cost = perf_counter_ns() - began
                told.close()
                if files:  # the next command may close one, and count on that
                    heard.read(1)
                self._progress[DONE], self._progress[MARKER] = word, IDLE_MARK
                self._register(pid)
                return cost
            let_go(files)
        self._wait_to_take_over()
        reopen(files)
        raise Promoted

    def _replace_point(self, point: ForkPoint | None) -> None:
        if self.point:
            os.close(self.point.log)
        self.point, self._logged = point, 0

    def close_own(self, descriptors: list[int]) -> None:
        """Closes descriptors of the worker's, whose numbers an env's files may then get."""
        for descriptor in descriptors:
            os.close(descriptor)
            self._ours.discard(descriptor)

    def drop(self) -> None:
        """Ends the standby."""
        self._is_first = False
        self._register(0)
        self._replace_point(None)

    def leave_behind(self) -> None:
        """Goes on without the standby. The first stays, to spare a rebuild its constructors."""
        if self.has_died or not self._is_first:
            self.drop()
        self.log(None)
        self._replace_point(None)

    def _files(self) -> dict[int, HeldFile]:
        if system.own_children() or self._has_daemons():
            raise Obstacle("its envs have started a process")
        threads = needed_threads()
        try:
            files = held_files(
                system.open_descriptors() - self._ours, self._inherited, "its envs hold"
            )
        except OSError as error:  # a thread has closed one meanwhile
            raise Obstacle(f"its envs' files cannot be listed: {error.strerror}") from None
        if threads:
            raise HeldThread(f"its envs hold a thread ({threads[0]})")
        return files

    def _has_daemons(self) -> bool:
        """Looks among the template's children, but only if one of its own has ended since."""
        ended = resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt  # 0 again in a fork
        if ended in (0, self._ended) and signal.getsignal(signal.SIGCHLD) != signal.SIG_IGN:
            return False
        marked = {x for x in system.children_of(os.getppid()) if system.owner_of(x) == os.getpid()}
        daemons = marked - {os.getpid(), *self._recent}
        self._ended = 0 if daemons else ended
        return bool(daemons)

    def _wait_to_take_over(self) -> None:
        title, pid = getproctitle(), 0
        setproctitle(title.replace("worker", "standby", 1))
        while not pid:  # each leaves another in its place, should it die on its way
            self._sleep()
            try:
                pid = system.fork_sibling()
            except OSError:
                break
        setproctitle(title)
        self._ended = 0
        system.die_with_parent()
        exiting.adopt_finalizers()
        self._notices[PID] = os.getpid()
        self._register(pid)

    def _sleep(self) -> None:
        """Waits until the coordinator sends a new link. If it has gone, so does this process."""
        os.setpgid(0, 0)
        os.dup2(self._wake, self._link.fileno(), inheritable=False)  # lets go of the worker's
        _, descriptors, _, _ = socket.recv_fds(self._link.socket, 1, 1)
        if not descriptors:
            os._exit(0)
        system.move_descriptor(descriptors[0], self._link.fileno())
        system.own_descendants()

    def _register(self, pid: int) -> None:
        has_died, earlier = self.has_died, self._progress[STANDBY]
        self._progress[STANDBY] = pid
        self._recent.append(pid)
        if earlier and earlier != os.getpid() and not has_died:
            with contextlib.suppress(ProcessLookupError):
                if system.parent_of(earlier) == os.getppid():  # else its pid is another's by now
                    os.kill(earlier, signal.SIGKILL)
