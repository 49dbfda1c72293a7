"""The standby: a dormant copy of a worker, which takes over when that dies.

It is a fork, so it has every wrapper, generator and native heap. It is renewed between two
commands, often enough that catching up is quick and seldom enough that forking costs little.
"""

import contextlib
import math
import os
import pickle
import signal
import socket
from collections import deque
from time import perf_counter_ns, thread_time_ns

import numpy as np
from setproctitle import getproctitle, setproctitle

from envloom.server.instances.side_effects import OpenFiles, open_files
from envloom.server.recovery.threads import needed_threads
from envloom.server.slots.rows import Rows
from envloom.server.worker.catch_up import Answer, Command, ForkPoint
from envloom.shared import system
from envloom.shared.memory.control import PID, STANDBY, Control
from envloom.shared.protocol.channel import Channel

# A renewal costs several times its fork call, with the pages that are then copied and the old
# standby's exit. With this much work between two, that comes to about 2%.
_FORKS_PER_RENEWAL, _WORK_PER_FORK = 4, 200
_MAX_LOG_BYTES = 64 << 20


class Promoted(Exception):
    """Raised in a standby, out of the call that forked it, when its worker has died."""


class Standby:
    def __init__(
        self, words: Control, index: int, link: Channel, wake: int, inherited: set[int]
    ) -> None:
        """``inherited`` are the descriptors of the template. Make this before any env is built."""
        self._progress, self._notices = words.progress[index].data, words.notices[index].data
        self._link, self._wake, self._inherited = link, wake, inherited
        self._ours = system.open_descriptors() - inherited  # the worker's own descriptors
        self.point: ForkPoint | None = None
        self.period_ns = 100_000_000  # of work between two renewals
        self.calm_period_ns = self.period_ns  # the same, were there no deaths
        # All workers renew at once, so each waits for the others' forks too.
        self._workers_per_core = len(words.commands) / system.usable_cores()
        self._fork_ns: deque[int] = deque(maxlen=5)
        self._deaths = deque([perf_counter_ns()], maxlen=5)  # when, after the worker's start
        self._logged = 0
        self._recent: deque[int] = deque(maxlen=16)  # standbys, which may not be reaped yet

    @property
    def pid(self) -> int:
        return self._progress[STANDBY]

    def log(self, entry: Command | Answer) -> bool:
        """False once the log is full, and calls for a renewal."""
        if self.point:
            data = pickle.dumps(entry, 5)
            self._logged += len(data)
            try:
                if os.write(self.point.log, data) < len(data):
                    raise OSError
            except OSError:
                self.drop()
        return self._logged < _MAX_LOG_BYTES

    def renew(self, rows: Rows) -> str | None:
        """Fork a new standby at ``rows``, or say why not. In that one, raise ``Promoted``."""
        files = self.open_files()
        if obstacle := self._obstacle(files):
            return obstacle
        fields = {
            name: np.array(x) if isinstance(x, np.ndarray) else list(x)
            for name, x in rows.fields.items()
            if not name.startswith("final_")
        }
        earlier, self.point = (
            self.point,
            ForkPoint(
                rows.slot,
                fields,
                list(rows.totals),
                files,
                system.scratch_file("envloom-commands"),
            ),
        )
        try:
            self._fork()
        except OSError as error:
            os.close(self.point.log)
            self.point = earlier
            return f"it cannot fork: {error.strerror}"
        except Promoted:
            self._forget(earlier)
            raise
        self._forget(earlier)
        return None

    def _forget(self, earlier: ForkPoint | None) -> None:
        self._logged = 0
        if earlier:
            os.close(earlier.log)

    def close_own(self, descriptors: list[int]) -> None:
        """They may have arrived before this was made. An env's files may get their numbers."""
        for descriptor in descriptors:
            os.close(descriptor)
            self._ours.discard(descriptor)

    def open_files(self) -> OpenFiles:
        return open_files(self._ours, self._inherited)

    def drop(self) -> None:
        self._register(0)
        point, self.point = self.point, None
        self._forget(point)

    def can_fork(self) -> bool:
        """Whether a copy of this process would have all that its envs hold."""
        return self._obstacle(self.open_files()) is None

    def _obstacle(self, files: OpenFiles) -> str | None:
        if threads := needed_threads():
            return f"its envs hold a thread ({threads[0]})"
        orphans = [x for x in system.children_of(os.getppid()) if system.owner_of(x) == os.getpid()]
        daemons = [x for x in orphans if x != os.getpid() and x not in self._recent]
        if system.own_children() or daemons:
            return "its envs have started a process"
        return files.obstacle and f"its envs hold {files.obstacle}"

    def _fork(self) -> None:
        began, used = perf_counter_ns(), thread_time_ns()
        pid = system.fork_sibling()
        if pid:
            shared = int((thread_time_ns() - used) * self._workers_per_core)
            self._fork_ns.append(max(perf_counter_ns() - began, shared))
            self.period_ns = self._period()
            self._register(pid)
            return
        title = getproctitle()
        setproctitle(title.replace("worker", "standby", 1))
        while not pid:  # each leaves another in its place, should it die on its way
            self._sleep()
            try:
                pid = system.fork_sibling()
            except OSError:
                break
        setproctitle(title)
        system.die_with_parent()
        self._notices[PID] = os.getpid()
        self._register(pid)
        self._deaths.append(perf_counter_ns())
        raise Promoted

    def _period(self) -> int:
        """Where deaths are frequent, catching up costs more than renewing, and the sum of the two
        is least at Young's interval: the root of twice a renewal times the time between deaths.
        """
        fork = sorted(self._fork_ns)[(len(self._fork_ns) - 1) // 2]
        self.calm_period_ns = _WORK_PER_FORK * fork
        if len(self._deaths) < 2:
            return self.calm_period_ns
        between = (perf_counter_ns() - self._deaths[0]) // (len(self._deaths) - 1)
        return min(self.calm_period_ns, math.isqrt(2 * _FORKS_PER_RENEWAL * fork * between))

    def _sleep(self) -> None:
        """Until the coordinator sends a new link. If it has gone, so does this process."""
        os.setpgid(0, 0)
        os.dup2(self._wake, self._link.fileno(), inheritable=False)  # lets go of the worker's
        _, descriptors, _, _ = socket.recv_fds(self._link.socket, 1, 1)
        if not descriptors:
            os._exit(0)
        os.dup2(descriptors[0], self._link.fileno(), inheritable=False)
        os.close(descriptors[0])
        system.own_descendants()

    def _register(self, pid: int) -> None:
        earlier, self._progress[STANDBY] = self.pid, pid
        self._recent.append(pid)
        if earlier not in (0, os.getpid()) and system.owner_of(earlier) == os.getpid():
            with contextlib.suppress(ProcessLookupError):
                os.kill(earlier, signal.SIGKILL)
