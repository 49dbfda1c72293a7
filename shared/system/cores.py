"""The cores, and how processes share them."""

import contextlib
import math
import os
from collections.abc import Callable

from envloom.shared.system.cgroups import core_quotas
from envloom.shared.system.kernel import LINUX, libc_with_gil, read

current_core: Callable[[], int] = libc_with_gil.sched_getcpu if LINUX else int


def yields_to(pid: int) -> bool:
    """Whether ``sched_yield`` here lets that process run. It gives way only within a group."""
    try:
        same_session = os.getsid(pid) == os.getsid(0)
    except OSError:
        return False
    grouped = read("/proc/sys/kernel/sched_autogroup_enabled").startswith("1")
    same_cgroup = read(f"/proc/{pid}/cgroup") == read("/proc/self/cgroup")
    return (same_session or not grouped) and same_cgroup


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if LINUX else list(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if a cgroup quota says so."""
    return max(1, math.ceil(min([len(allowed_cores()), *core_quotas()])))


def run_on(cores: list[int]) -> None:
    if LINUX:
        with contextlib.suppress(OSError):  # the cpuset may have shrunk
            os.sched_setaffinity(0, cores)


def cpu_name() -> str:
    for line in read("/proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return os.uname().machine
