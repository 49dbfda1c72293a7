"""This process's memory: its order, its allocator, and what is mapped."""

import _thread
import importlib
import os
import sys
from collections.abc import Callable

from envloom.shared.system.cgroups import memory_left, numbers_of
from envloom.shared.system.kernel import LINUX, PORTABLE, libc, read

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def _locked_instruction() -> None:
    _thread.allocate_lock().acquire()


# Whether no write passes a write, and no read a read.
ORDERS_MEMORY = os.uname().machine in ("x86_64", "i686") and not PORTABLE
memory_fence: Callable[[], object] = (
    _locked_instruction  # which is a full fence on x86
    if ORDERS_MEMORY
    else libc.OSMemoryBarrier
    if sys.platform == "darwin"
    else os.sched_yield  # Linux's scheduler has a full fence, on which membarrier(2) rests too
)


def keep_freed_memory() -> None:
    """By default glibc hands large blocks back, and an env then faults them in at every step."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if LINUX and hasattr(libc, "gnu_get_libc_version") and not is_tuned:
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # as far as glibc would raise it by itself
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def available_memory() -> int:
    """The bytes that can still be had without swapping, within this container's limit."""
    if not LINUX:
        return importlib.import_module("psutil").virtual_memory().available
    return min([numbers_of(read("/proc/meminfo"))["MemAvailable:"] * 1024, *memory_left()])


def mapped_segments() -> set[str]:
    """The paths of the shared memory that is mapped here. For stress runs, which need Linux."""
    return {x.split()[5] for x in read("/proc/self/maps").splitlines() if " /dev/shm/" in x}
