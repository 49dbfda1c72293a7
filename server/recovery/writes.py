"""Sees, in a microsecond or two, whether a live worker's envs have written to more than their logs.

The kernel counts the bytes that a process writes, from Python or from C. Whatever cannot be put
down to envloom itself, to a print or to an open log is taken for an effect.
"""

import contextlib
import io
import os
import stat
import sys

from envloom.server.instances.muting import open_logs
from envloom.shared import system


class Writes:
    """This is one worker's count."""

    def __init__(self) -> None:
        """Make this before the standby, which is to take its descriptor for the worker's own."""
        self._counters = os.open(os.devnull, os.O_RDONLY)
        self._logs: list[int] = []
        self._written = self._logged = 0
        self.is_blind = True  # where the kernel does not count

    def start(self) -> None:
        """Counts from now on, in this process, with the logs that are open now."""
        with contextlib.suppress(OSError):
            system.move_descriptor(system.open_io_counters(), self._counters)
            self.is_blind = not system.LINUX
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            _count_as_ours(getattr(stream.buffer, "raw", stream.buffer))
        statuses = {x: os.fstat(x) for x in open_logs() if x > 2}
        files = {status[1:3]: x for x, status in statuses.items() if stat.S_ISREG(status.st_mode)}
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


def _count_as_ours(file: object) -> None:
    """A terminal has no length to compare, and other processes write there too."""

    def write(data: bytes) -> int | None:
        count = io.FileIO.write(file, data)  # type: ignore[arg-type]
        return count and system.own_write(count)

    if type(file) is io.FileIO:
        vars(file)["write"] = write
