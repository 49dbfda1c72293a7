"""The calls that only Linux has, each with a POSIX fallback. The fallbacks are untested."""

import _thread
import contextlib
import ctypes
import errno
import math
import os
import resource
import signal
import socket
import struct
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

PORTABLE = os.environ.get("ENVLOOM_PORTABLE") == "1"  # to test what other machines run
LINUX = sys.platform == "linux"
libc = ctypes.CDLL(None, use_errno=True)

_libc_with_gil = ctypes.PyDLL(None, use_errno=True)
_CLONE = {"x86_64": 56, "aarch64": 220, "riscv64": 220, "ppc64le": 120}
_CLONE_PARENT, _CLONE_CHILD_CLEARTID, _CLONE_CHILD_SETTID = 0x8000, 0x20_0000, 0x100_0000
_RLIMIT_LOCKS = 10
_PR_GET_TID_ADDRESS = 40
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_PAGE = os.sysconf("SC_PAGE_SIZE")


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
current_core: Callable[[], int] = _libc_with_gil.sched_getcpu if LINUX else int


def yields_to(pid: int) -> bool:
    """Whether ``sched_yield`` here lets that process run. It gives way only within a group."""
    try:
        same_session = os.getsid(pid) == os.getsid(0)
    except OSError:
        return False
    grouped = _read("/proc/sys/kernel/sched_autogroup_enabled").startswith("1")
    return (same_session or not grouped) and _read(f"/proc/{pid}/cgroup") == _read(
        "/proc/self/cgroup"
    )


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if LINUX else list(range(os.cpu_count() or 1))


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, or fewer if a cgroup quota says so."""
    limits = [len(allowed_cores())]
    own = next((x[3:] for x in _read("/proc/self/cgroup").splitlines() if x.startswith("0::")), "/")
    quotas = [_read(cgroups / f"./{f}" / "cpu.max") for f in (Path(own), *Path(own).parents)]
    quotas.append(" ".join(_read(cgroups / f"cpu/cpu.cfs_{n}_us") for n in ("quota", "period")))
    for text in quotas:
        words = text.split()
        if len(words) == 2 and words[0].isdigit():
            limits.append(math.ceil(int(words[0]) / int(words[1])))
    return max(1, min(limits))


def run_on(cores: list[int]) -> None:
    if LINUX:
        with contextlib.suppress(OSError):  # the cpuset may have shrunk
            os.sched_setaffinity(0, cores)


def keep_freed_memory() -> None:
    """By default glibc hands large blocks back, and an env then faults them in at every step."""
    if hasattr(libc, "gnu_get_libc_version") and not any(
        name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ
    ):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # as far as glibc would raise it by itself
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def counter_pair() -> tuple[int, int]:
    """The read and write ends of the cheapest thing that one process can wake another with."""
    if not LINUX:
        return os.pipe()
    counter = os.eventfd(0)
    return counter, os.dup(counter)


def scratch_file(name: str) -> int:
    """A sparse file with no name, which ends with its last descriptor."""
    if LINUX:
        descriptor = os.memfd_create(name)
        os.fchmod(descriptor, 0o600)
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def reserve(descriptor: int, size: int) -> None:
    """Take the pages now: a sparse segment in a full /dev/shm would end in SIGBUS later."""
    if LINUX:
        os.posix_fallocate(descriptor, 0, size)


def watch_process(pid: int) -> int | None:
    """A descriptor that turns readable when ``pid`` ends, if this kernel has such a thing."""
    try:
        return os.pidfd_open(pid)
    except (AttributeError, OSError):
        return None


def die_with_parent(enabled: bool = True) -> None:
    if LINUX:
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if enabled else 0, 0, 0, 0)


def adopt_orphans(enabled: bool = True) -> None:
    if LINUX:
        libc.prctl(_PR_SET_CHILD_SUBREAPER, int(enabled), 0, 0, 0)


def own_children() -> list[int]:
    tasks = Path("/proc/self/task").glob("*/children")
    return [int(pid) for task in tasks for pid in _read(task).split()]


def children_of(pid: int) -> list[int]:
    return [int(child) for child in _read(f"/proc/{pid}/task/{pid}/children").split()]


def parent_of(pid: int) -> int | None:
    fields = _read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return int(fields[1]) if fields else None


def thread_names() -> dict[int, str]:
    """This process's threads, by their native ids."""
    tasks = os.listdir("/proc/self/task")
    return {int(task): _read(f"/proc/self/task/{task}/comm").strip() for task in tasks}


def open_descriptors() -> set[int]:
    return {x for x in map(int, os.listdir("/dev/fd")) if os.path.lexists(f"/dev/fd/{x}")}


def descriptor_name(descriptor: int) -> str:
    return os.readlink(f"/proc/self/fd/{descriptor}")


def own_descendants() -> None:
    """Mark this process and all that it starts, in a way that outlives fork, exec and setsid.

    The mark is a limit on file locks, which the kernel inherits and has long ceased to enforce.
    """
    if LINUX:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(_RLIMIT_LOCKS, (os.getpid(), resource.getrlimit(_RLIMIT_LOCKS)[1]))


def owner_of(pid: int) -> int | None:
    """The process whose mark ``pid`` bears."""
    try:
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    except (AttributeError, OSError):
        return None


def fork_sibling() -> int:
    """``os.fork`` for a process of one thread, but the copy is a child of this one's parent.

    No fork handler runs, so ``random`` is not reseeded and the copy is exact.
    """
    if not LINUX or (number := _CLONE.get(os.uname().machine)) is None:
        raise OSError(errno.ENOSYS, "this platform cannot fork a sibling")
    flags, address = _CLONE_PARENT | signal.SIGCHLD, ctypes.c_void_p()
    libc.prctl(_PR_GET_TID_ADDRESS, ctypes.byref(address), 0, 0, 0)
    if address.value and ctypes.c_int.from_address(address.value).value == os.getpid():
        flags |= _CLONE_CHILD_SETTID | _CLONE_CHILD_CLEARTID  # where libc keeps its thread's id
    # Machines differ in which of the last two arguments is that address.
    pid = _libc_with_gil.syscall(*map(ctypes.c_long, (number, flags, 0, 0)), address, address)
    if pid < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return pid


def peer_of(connection: socket.socket) -> tuple[int | None, int]:
    """The pid and uid at the other end. Without them, the socket's 0700 folder is the guard."""
    if not LINUX:
        return None, os.geteuid()
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid or None, uid


def short_path(folder_descriptor: int, folder: Path, name: str) -> str:
    """A path to ``folder/name`` that fits the 108 bytes of a socket address."""
    return f"/proc/self/fd/{folder_descriptor}/{name}" if LINUX else str(folder / name)


def is_stopped(pid: int) -> bool:
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split()[:1] == ["T"]


def has_ended(pid: int) -> bool:
    return _read(f"/proc/{pid}/stat").rpartition(")")[2].split()[:1] in ([], ["Z"])


def private_memory(pid: int) -> int:
    """Resident bytes that are neither mapped files nor shared segments; 0 if unknown."""
    pages = _read(f"/proc/{pid}/statm").split()
    return (int(pages[1]) - int(pages[2])) * _PAGE if pages else 0


def _read(path: str | Path) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""
