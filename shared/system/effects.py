"""Says which system calls of a rehearsal would change something outside its process.

Whatever is not listed here as harmless is an effect. This guards against accidents, not attacks.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import re
import shutil
import socket
import stat
import sys
import termios
from collections.abc import Iterator

from envloom.shared.system.files import open_descriptors
from envloom.shared.system.seccomp import ABOVE, EQUAL, MASKED, Call, Condition, Listener

HARMLESS_DEVICES = (os.devnull, "/dev/urandom", "/dev/random", "/dev/zero")
_HARMLESS = """
    pread64 preadv lseek close close_range fstat stat lstat newfstatat statx statfs fstatfs access
    faccessat faccessat2 readlink readlinkat getdents64 getcwd chdir fchdir umask fsync fdatasync
    fadvise64 getxattr lgetxattr fgetxattr brk munmap mremap mprotect madvise mincore msync mlock
    munlock mbind get_mempolicy set_mempolicy membarrier memfd_create futex rseq set_robust_list
    set_tid_address arch_prctl prctl rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack alarm
    setitimer getitimer restart_syscall getpid getppid getpgrp gettid getuid geteuid getgid getegid
    getgroups getpriority getrlimit getrandom uname sysinfo getrusage times time gettimeofday
    clock_gettime clock_getres clock_nanosleep nanosleep sched_getaffinity sched_getparam
    sched_getscheduler sched_get_priority_max sched_get_priority_min sched_yield getcpu poll ppoll
    select pselect6 epoll_create1 pipe pipe2 eventfd2 socket socketpair getsockname getpeername
    getsockopt getresuid getresgid getsid getpgid capget sched_getattr listxattr flistxattr pause
    rt_sigtimedwait rt_sigpending inotify_init1 inotify_add_watch wait4 waitid exit exit_group
""".split()  # noqa: SIM905
_CLONE_THREAD, _AT_FDCWD, _LARGEST_COPY = 0x1_0000, -100, 64 << 20
_QUERIES = (termios.TCGETS, termios.TIOCGWINSZ, termios.FIOCLEX, termios.FIONCLEX)
_FLAG_COMMANDS = (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_GETLK)
_DUPLICATING = (fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC)
_LOCKING = (fcntl.F_SETLK, fcntl.F_SETLKW)
_NEWER_FORMS = ("clone3", "openat2", "")  # the C library falls back to the older
_READING = ("read", "readv", "dup", "dup2", "dup3")
_ON_A_DESCRIPTOR = re.compile(
    "p?write.*|send(to|msg|file)|recv.*|setsockopt|f(truncate|allocate|chmod|lock|cntl)|ioctl|epoll_.*"
)
_ON_PATHS = {  # what each does, and how many paths it has; "at" puts a folder before each
    **dict.fromkeys(("mkdir", "mkdirat"), ("made the folder", 1)),
    **dict.fromkeys(("unlink", "unlinkat", "rmdir"), ("removed", 1)),
    **dict.fromkeys(("rename", "renameat", "renameat2"), ("renamed", 2)),
    **dict.fromkeys(("chmod", "fchmodat", "truncate"), ("changed", 1)),
}
_PLAIN_WORDS = {
    **dict.fromkeys(("clone", "fork", "vfork", "execve"), "started a process"),
    **dict.fromkeys(("kill", "tgkill"), "sent a signal"),
}


class Effect(Exception):
    """The message says what the call would have done, as in "wrote to /tmp/orders.db"."""


def unwatched_calls(line: int) -> Iterator[tuple[str, Condition | None]]:
    """Yields those that need no judging. ``line`` is the rehearsal's own socket."""
    yield from ((name, None) for name in _HARMLESS)
    yield from ((name, Condition(0, EQUAL, line)) for name in ("write", "sendmsg"))
    yield from ((name, Condition(0, EQUAL, os.getpid())) for name in ("kill", "tgkill"))
    yield from ((name, Condition(0, EQUAL, 0)) for name in ("prlimit64", "sched_setaffinity"))
    yield from (("fcntl", Condition(1, EQUAL, command)) for command in _FLAG_COMMANDS)
    yield from (("ioctl", Condition(1, EQUAL, request)) for request in _QUERIES)
    yield "clone", Condition(0, MASKED, _CLONE_THREAD, _CLONE_THREAD)
    yield "mmap", Condition(3, MASKED, mmap.MAP_SHARED, 0)
    yield "mmap", Condition(3, MASKED, mmap.MAP_ANONYMOUS, mmap.MAP_ANONYMOUS)
    others = {x for x in open_descriptors() if not stat.S_ISREG(os.fstat(x).st_mode)}
    yield from (("read", Condition(0, EQUAL, x)) for x in set(range(max(others))) - others)
    yield "read", Condition(0, ABOVE, max(others))  # reading a pipe or a socket takes from it


class Judge:
    """Answers the calls of one rehearsal, whose private folder is ``folder``."""

    def __init__(self, pid: int, listener: Listener, folder: str) -> None:
        self._process, self.listener, self._folder = f"/proc/{pid}", listener, folder
        self._inherited = {x: os.fstat(x)[1:3] for x in open_descriptors()}

    def result_of(self, call: Call, *, building: bool) -> int | None:
        """Returns what the call is to return, or None to let it go on. Raises ``Effect``."""
        name, (first, second, third, _, fifth, _) = call.name, call.arguments
        if name in _NEWER_FORMS:
            return -errno.ENOSYS
        if name == "ioctl" and second == termios.FIONBIO:  # the parent's mode must stay as it is
            return 0
        if name in ("open", "openat"):
            flags = third if name == "openat" else second
            return self._open(call, self._paths(call, 1)[0], flags, building)
        if name in _ON_PATHS:
            return self._change(name, self._paths(call, _ON_PATHS[name][1]), building)
        if name in ("bind", "connect"):
            return self._connect(name, self._read(second, min(third, 128)))
        if name == "mmap":
            if third & mmap.PROT_WRITE:
                self._require_private(fifth, "mapped, for writing,")
        elif name in _READING or (name == "fcntl" and second in _DUPLICATING):
            self._require_private(first, "read from", or_a_file=True)
        elif self._only_shares_a_lock(call):
            self._require_private(first, "locked", or_a_file=True)
        elif _ON_A_DESCRIPTOR.fullmatch(name):
            locks = name == "flock" or (name == "fcntl" and second in _LOCKING)
            self._require_private(
                first, "locked" if locks else "wrote to" if "write" in name else f"called {name} on"
            )
        else:
            raise Effect(_PLAIN_WORDS.get(name, f"made the system call {name}"))
        return None

    def _connect(self, name: str, address: bytes) -> int | None:
        """Libraries such as SDL listen to the kernel, and look for servers that are not there."""
        family, path = int.from_bytes(address[:2], sys.byteorder), address[2:].partition(b"\0")[0]
        if family == socket.AF_NETLINK:
            return None
        if (name, family) == ("connect", socket.AF_UNIX) and path and not os.path.exists(path):
            return -errno.ENOENT
        raise Effect("opened a connection")

    def _only_shares_a_lock(self, call: Call) -> bool:
        _, command, details, *_ = call.arguments
        if call.name == "fcntl" and command in _LOCKING:
            return self._read(details, 1)[0] != fcntl.F_WRLCK
        return call.name == "flock" and not command & fcntl.LOCK_EX

    def _require_private(self, descriptor: int, doing: str, *, or_a_file: bool = False) -> None:
        link = f"{self._process}/fd/{ctypes.c_int(descriptor).value}"
        name, status = os.readlink(link), os.stat(link)
        if name.startswith("anon_inode:"):  # all of which have one inode
            is_private = descriptor not in self._inherited
        elif name.startswith(("pipe:", "socket:", "/memfd:")):
            is_private = status[1:3] not in self._inherited.values()
        else:
            is_private = name in HARMLESS_DEVICES or self._is_private(name)
        if not (is_private or (or_a_file and _is_file_or_folder(status.st_mode))):
            raise Effect(f"{doing} {name if name[0] == '/' else 'a connection'}")

    def _open(self, call: Call, path: str, flags: int, building: bool) -> int | None:
        if path in HARMLESS_DEVICES or self._is_private(path):
            return None
        if path == "/dev/tty":  # a rehearsal has no terminal
            return -errno.ENXIO
        exists, copy = os.path.exists(path), f"{self._folder}/outside{path}"
        if exists and not _is_file_or_folder(os.stat(path).st_mode):
            raise Effect(f"opened {path}")
        writes = flags & (os.O_ACCMODE | os.O_CREAT)
        if (building and writes) or (os.path.exists(copy) and not os.path.isdir(path)):
            return self._open_copy(call, path, copy, flags)
        creates = flags & os.O_CREAT and not exists
        if flags & (os.O_WRONLY | os.O_TRUNC) or creates:  # for O_RDWR, the write will show
            raise Effect(f"wrote to {path}")
        return None

    def _open_copy(self, call: Call, path: str, copy: str, flags: int) -> int:
        os.makedirs(copy if os.path.isdir(path) else os.path.dirname(copy), exist_ok=True)
        if os.path.isfile(path) and not (flags & os.O_TRUNC or os.path.exists(copy)):
            if os.path.getsize(path) > _LARGEST_COPY and not flags & os.O_WRONLY:
                raise Effect(f"opened {path} for writing")
            if not flags & os.O_WRONLY:
                shutil.copyfile(path, copy)
            flags |= os.O_CREAT
        descriptor = os.open(copy, flags, 0o600)
        try:
            return self.listener.give(call, descriptor)
        finally:
            os.close(descriptor)

    def _change(self, name: str, paths: list[str], building: bool) -> int | None:
        if all(map(self._is_private, paths)):
            return None
        if name.startswith("mkdir") and os.path.lexists(paths[0]):
            return -errno.EEXIST
        if building and len(paths) == 1:  # it is told that this worked
            return 0
        raise Effect(f"{_ON_PATHS[name][0]} {paths[0]}")

    def _paths(self, call: Call, count: int) -> list[str]:
        has_folders, arguments, paths = call.name.endswith(("at", "at2")), iter(call.arguments), []
        for _ in range(count):
            folder = ctypes.c_int(next(arguments)).value if has_folders else _AT_FDCWD
            path = os.fsdecode(self._read(next(arguments), 4096).partition(b"\0")[0])
            base = f"{self._process}/{'cwd' if folder == _AT_FDCWD else f'fd/{folder}'}"
            path = re.sub("^/proc/self(?=/)|^/dev(?=/fd)", self._process, path)
            paths.append(os.path.realpath(os.path.join(base, path)))
        return paths

    def _read(self, address: int, size: int) -> bytes:
        with open(f"{self._process}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)

    def _is_private(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self._folder}/")


def _is_file_or_folder(mode: int) -> bool:
    return stat.S_ISREG(mode) or stat.S_ISDIR(mode)
