"""Sees, in microseconds, whether a live worker's envs have written to more than their logs.

The kernel counts the bytes that a process writes, from Python or from C.
"""

import contextlib
import os
import stat

from envloom.server.instances.muting import move_descriptor, open_logs
from envloom.shared import system


class Writes:
    def __init__(self) -> None:
        """Make this before the standby, which is to take its descriptor for the worker's own."""
        self._counters = os.open(os.devnull, os.O_RDONLY)
        self._logs: list[int] = []
        self._written = self._logged = 0
        self.is_blind = True  # where the kernel does not count

    def start(self) -> None:
        """Counts from now on, in this process, with the logs that are open now."""
        with contextlib.suppress(OSError):
            move_descriptor(system.open_io_counters(), self._counters)
            self.is_blind = not system.LINUX
        logs = (x for x in open_logs() if x > 2 or not system.is_scratch_file(x))  # as if unmuted
        files = {os.fstat(x)[1:3]: x for x in logs if stat.S_ISREG(os.fstat(x).st_mode)}
        self._logs = list(files.values())
        self.seen()
        self._logged = self._length_of_logs()

    def seen(self) -> bool:
        """Says whether they have since the last call."""
        if self.is_blind:
            return False
        total = int(os.pread(self._counters, 64, 0).split(None, 4)[3]) - system.own_writes[0]
        written, self._written = total - self._written, total
        if not written:
            return False
        before, self._logged = self._logged, self._length_of_logs()
        return written != self._logged - before

    def _length_of_logs(self) -> int:
        try:
            return sum(os.lseek(descriptor, 0, os.SEEK_CUR) for descriptor in self._logs)
        except OSError:  # one has been closed
            return -1
