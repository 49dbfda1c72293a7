"""Which way this process takes, and the means to reach Linux itself."""

import ctypes
import errno
import os
import sys
from pathlib import Path

PORTABLE = os.environ.get("ENVLOOM_PORTABLE") == "1"  # to test what other machines run
LINUX = sys.platform == "linux" and not PORTABLE
libc = ctypes.CDLL(None, use_errno=True)
libc_with_gil = ctypes.PyDLL(None, use_errno=True)

_OF_64_BIT_MACHINES = {
    "x86_64": {"clone": 56, "memfd_create": 319},
    "aarch64": {"clone": 220, "memfd_create": 279},
    "riscv64": {"clone": 220, "memfd_create": 279},
    "ppc64le": {"clone": 120, "memfd_create": 360},
}
_OWN = _OF_64_BIT_MACHINES.get(os.uname().machine, {}) if sys.maxsize > 1 << 32 else {}
SYSCALLS = {**_OWN, "pidfd_send_signal": 424, "pidfd_open": 434} if LINUX else {}


def syscall(name: str, *arguments: int | bytes) -> int:
    """By number, since a Python that was built for an old libc, as conda's are, lacks the call."""
    if name not in SYSCALLS:
        raise OSError(errno.ENOSYS, f"this platform has no {name}")
    words = [ctypes.c_long(x) if isinstance(x, int) else x for x in (SYSCALLS[name], *arguments)]
    if (result := libc_with_gil.syscall(*words)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def read(path: str | Path) -> str:
    """A file of /proc or /sys. Empty if there is none."""
    if not LINUX:
        return ""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""
