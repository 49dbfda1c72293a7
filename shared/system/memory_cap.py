"""Holds a process to ``memory_cap``, with no root and no cgroup.

The kernel refuses private memory a little past the cap, however quickly it is asked for. An env may
catch that refusal or die of it, so what tells is the process's peak. The kernel's limit leaves out
shared memory and the sum over children, so the coordinator looks at those from outside.
"""

import contextlib
import errno
import mmap
import os
import re
import resource
from collections.abc import Iterable

from envloom.shared.system.files import own_write
from envloom.shared.system.kernel import read
from envloom.shared.system.process_table import children_of

_REFUSED_AT = 1.2  # times the cap. The room between lets the peak show that the cap was passed.
_FASTEST_GROWTH = 10e9  # bytes a second, as of several cores that write new pages
_STACK = 32 << 20  # of a thread, at most
_KILOBYTES = re.compile(r"^(\w+):\s+(\d+) kB", re.MULTILINE)


class MemoryCap:
    """This is the cap as the process itself applies it. Its forks and children inherit it."""

    def __init__(self, cap: int, *, counts_children: bool) -> None:
        self._counts_children = counts_children
        self._cap, now = cap, _sizes("/proc/self/status")
        self._before = soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        # The limit is on addresses, and libraries have reserved many that they do not use.
        limit = now["VmData"] + max(int(cap * _REFUSED_AT) - now["VmRSS"], cap // 10)
        self._limit = (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard)
        self.apply()

    def apply(self) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, self._limit)

    def lift(self) -> None:
        """Makes room to report that the cap was passed."""
        resource.setrlimit(resource.RLIMIT_DATA, self._before)

    def was_passed(self, error: BaseException | None = None) -> bool:
        """Tells whether this process, or a child that it has waited for, ever had more.

        An ``error`` may tell that it was refused more, if only for a thread's stack.
        """
        if error and (is_refusal(error) or self._lacks_a_stack(error)):
            return True
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if self._counts_children:
            peak = max(peak, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
        return peak > self._cap and peak - _mapped_bytes() > self._cap

    def _lacks_a_stack(self, error: BaseException) -> bool:
        is_of_thread = type(error) is RuntimeError and "start new thread" in str(error)
        return is_of_thread and self._limit[0] - _sizes("/proc/self/status")["VmData"] < _STACK

    def forget_peak(self) -> None:
        with contextlib.suppress(OSError), open("/proc/self/clear_refs", "wb", 0) as file:
            own_write(file.write(b"5"))


def is_refusal(error: BaseException | None) -> bool:
    """Tells whether an exception says that memory was refused, or was raised over one that does."""
    for _ in range(10):
        if isinstance(error, MemoryError) or (
            isinstance(error, OSError) and error.errno == errno.ENOMEM
        ):
            return True
        error = error and (error.__cause__ or error.__context__)
    return False


def reap_with_peak(pid: int) -> tuple[int, int]:
    """Returns a child's exit code, and about the most private memory that it ever had."""
    _, status, usage = os.wait4(pid, 0)
    return os.waitstatus_to_exitcode(status), max(usage.ru_maxrss * 1024 - _mapped_bytes(), 0)


def family_of(pid: int, orphans: Iterable[int] = ()) -> list[int]:
    """Lists a process, and then the descendants of it and of its ``orphans``."""
    return [each for head in (pid, *orphans) for each in (head, *_descendants(head))]


def memory_of(family: list[int], cap: int, spared: int = 0) -> int:
    """Returns the bytes that these have together. It is exact only where they may pass ``cap``.

    Files do not count, and neither do ``spared`` bytes of shared memory.
    """

    def size(sizes: dict[str, int], private: str, shared: str) -> int:
        return sizes.get(private, 0) + max(sizes.get(shared, 0) - spared, 0)

    resident = [size(_sizes(f"/proc/{x}/status"), "RssAnon", "RssShmem") for x in family]
    if sum(resident) <= cap or max(resident) > cap:
        return sum(resident)
    # Forks share pages, which only this slower file counts once. But it leaves out the shares of
    # the first one's standby and template, so the first is also taken whole.
    rollups = [_sizes(f"/proc/{x}/smaps_rollup") for x in family]
    unshared = (min(x.get("Private_Dirty", 0), x.get("Pss_Anon", 0)) for x in rollups[1:])
    return max(sum(size(x, "Pss_Anon", "Pss_Shmem") for x in rollups), resident[0] + sum(unshared))


def seconds_to_pass(size: int, cap: int) -> float:
    """Returns how soon a family of this size could have more than a process may ask for."""
    return (cap * _REFUSED_AT - size) / _FASTEST_GROWTH


def _descendants(pid: int) -> list[int]:
    found = []
    for child in children_of(pid):
        # Between its vfork and its exec, a child shows its parent's memory as its own.
        if read(f"/proc/{child}/statm") != read(f"/proc/{pid}/statm"):
            found.append(child)
        found += _descendants(child)
    return found


def _mapped_bytes() -> int:
    """Returns what this process has resident of files and of shared memory."""
    pages = read("/proc/self/statm").split()
    return int(pages[2]) * mmap.PAGESIZE if pages else 0


def _sizes(file: str) -> dict[str, int]:
    return {name: int(size) * 1024 for name, size in _KILOBYTES.findall(read(file))}
