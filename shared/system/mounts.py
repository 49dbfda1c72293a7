"""Shows one folder in the place of another, to this process and its children alone."""

import ctypes
import os
from pathlib import Path

from envloom.shared.system.kernel import libc

_NEW_MOUNTS, _NEW_USERS = 0x2_0000, 0x1000_0000
_BIND, _RECURSIVE, _SLAVE, _DETACH = 0x1000, 0x4000, 0x8_0000, 2


def mount_privately(folder: str, place: str) -> None:
    """For a process of one thread. It needs root or user namespaces, and raises OSError without."""
    user, group = os.geteuid(), os.getegid()
    if libc.unshare(_NEW_MOUNTS):
        _check(libc.unshare(_NEW_MOUNTS | _NEW_USERS))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    # From here on, no mount of this process reaches another.
    _check(libc.mount(None, b"/", None, ctypes.c_ulong(_RECURSIVE | _SLAVE), None))
    libc.umount2(os.fsencode(place), _DETACH)  # one that it has inherited, so that none pile up
    _check(libc.mount(os.fsencode(folder), os.fsencode(place), None, ctypes.c_ulong(_BIND), None))


def can_mount_privately(folder: str) -> bool:
    """Tries it in a fork, since a failure halfway cannot be undone."""
    if not (pid := os.fork()):
        try:
            mount_privately(folder, folder)
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def _check(result: int) -> None:
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
