"""Facts about processes: from /proc, or on the portable way from psutil."""

import mmap
import os
import re
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from envloom.shared.system.kernel import LINUX, read

if TYPE_CHECKING or not LINUX:
    import psutil

Fact = TypeVar("Fact")

_LISTS_CHILDREN = LINUX and os.path.exists("/proc/thread-self/children")  # a kernel may not


def _ask(pid: int, question: "Callable[[psutil.Process], Fact]", otherwise: Fact) -> Fact:
    try:
        return question(psutil.Process(pid))
    except psutil.Error:
        return otherwise


def _status(pid: int) -> list[str]:
    """The fields of its stat file, from the state on."""
    return read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def parent_of(pid: int) -> int | None:
    if not LINUX:
        return _ask(pid, psutil.Process.ppid, None)
    return int(fields[1]) if (fields := _status(pid)) else None


def children_of(pid: int) -> list[int]:
    """Those that have ended count until they are reaped."""
    if _LISTS_CHILDREN:
        try:
            tasks = os.listdir(f"/proc/{pid}/task")
        except OSError:  # it has ended
            return []
        return [int(x) for task in tasks for x in read(f"/proc/{pid}/task/{task}/children").split()]
    everyone = map(int, filter(str.isdigit, os.listdir("/proc"))) if LINUX else psutil.pids()
    return [other for other in everyone if parent_of(other) == pid]


def own_children() -> list[int]:
    return children_of(os.getpid())


def is_stopped(pid: int) -> bool:
    if not LINUX:
        return _ask(pid, lambda x: x.status() == psutil.STATUS_STOPPED, False)
    return _status(pid)[:1] == ["T"]


def is_asleep(pid: int) -> bool:
    """Whether its main thread waits for something other than a core."""
    if not LINUX:
        return _ask(pid, lambda x: x.status() == psutil.STATUS_SLEEPING, False)
    return _status(pid)[:1] == ["S"]


def has_ended(pid: int) -> bool:
    if not LINUX:
        return _ask(pid, lambda x: x.status() == psutil.STATUS_ZOMBIE, True)
    return _status(pid)[:1] in ([], ["Z"])


def start_time(pid: int) -> float | None:
    """In seconds since the epoch."""
    if not LINUX:
        return _ask(pid, psutil.Process.create_time, None)
    if not (fields := _status(pid)):
        return None
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return booted + int(fields[19]) / os.sysconf("SC_CLK_TCK")


def title_of(pid: int) -> str:
    if not LINUX:
        return _ask(pid, lambda x: " ".join(x.cmdline()), "")
    return read(f"/proc/{pid}/cmdline").replace("\0", " ").strip()


def private_memory(pid: int) -> int:
    """Resident bytes, or 0 if unknown. Only Linux leaves out mapped files and shared segments."""
    if not LINUX:
        return _ask(pid, lambda x: x.memory_info().rss, 0) if pid else 0
    pages = read(f"/proc/{pid}/statm").split()
    return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE if pages else 0


def unshared_memory(pid: int) -> int:
    """The bytes that a fork no longer shares with any other process, or 0 if unknown."""
    found = re.search(r"Private_Dirty: *(\d+)", read(f"/proc/{pid}/smaps_rollup"))
    return int(found[1]) << 10 if found else 0


def thread_names() -> dict[int, str]:
    """This process's threads by their native ids, and the main one by the pid.

    The portable way knows only those that ``threading`` started.
    """
    if not LINUX:
        main = threading.main_thread()
        return {os.getpid() if x is main else x.native_id or 0: "" for x in threading.enumerate()}
    tasks = os.listdir("/proc/self/task")
    return {int(task): read(f"/proc/self/task/{task}/comm").strip() for task in tasks}
