"""Descriptors: nameless files, bells and sockets."""

import contextlib
import ctypes
import fcntl
import glob
import os
import socket
import struct
import tempfile
from pathlib import Path
from typing import BinaryIO

from envloom.shared.system.kernel import LINUX, libc, read, syscall

NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # without it, Python still ignores the signal
_MFD_CLOEXEC = 1
_PUNCH_HOLE = 3  # with FALLOC_FL_KEEP_SIZE


own_writes = [0]  # the bytes that envloom has written in this process, as opposed to its envs


def own_write(count: int) -> int:
    """Takes note of what a write of envloom's own has returned, and passes it on."""
    own_writes[0] += count
    return count


def counter_pair() -> tuple[int, int]:
    """The read and write ends of the cheapest thing that one process can wake another with."""
    if not LINUX:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        return reader, writer
    counter = os.eventfd(0)
    return counter, os.dup(counter)


def scratch_file(name: str) -> int:
    """A sparse file in no folder, which ends with its last descriptor. In memory, if it can be."""
    try:
        descriptor = syscall("memfd_create", name.encode(), _MFD_CLOEXEC)
    except OSError:
        descriptor, path = tempfile.mkstemp(prefix=name)
        os.unlink(path)
    os.fchmod(descriptor, 0o600)
    return descriptor


def is_scratch_file(descriptor: int) -> bool:
    """Whether this file is one of envloom's own. Where names are unknown, any in no folder is."""
    name = os.path.basename(descriptor_name(descriptor))
    is_ours = name.startswith(("memfd:envloom-", "envloom-")) or not LINUX
    return is_ours and not os.fstat(descriptor).st_nlink


def read_from_start(descriptor: int) -> BinaryIO:
    """Open a scratch file anew. Only Linux leaves the offset of its other holders alone."""
    if LINUX:
        return open(f"/proc/self/fd/{descriptor}", "rb")
    os.lseek(descriptor, 0, os.SEEK_SET)
    return open(descriptor, "rb", closefd=False)


def open_again(descriptor: int, flags: int) -> int:
    """Open a descriptor's file anew, with an offset of its own. Only Linux can."""
    return os.open(f"/proc/self/fd/{descriptor}", flags)


def open_io_counters() -> int:
    """Open the kernel's counts of what this process has read and written. Only Linux has them."""
    return os.open("/proc/self/io", os.O_RDONLY)


def lock_of(descriptor: int) -> int:
    """Return the kind of ``flock`` that a descriptor holds; 0 for none, or if that is unknown."""
    details = read(f"/proc/self/fdinfo/{descriptor}")
    return ("FLOCK" in details) * (fcntl.LOCK_EX if "WRITE" in details else fcntl.LOCK_SH)


def reserve(descriptor: int, size: int) -> None:
    """Take the pages now: a sparse segment in a full /dev/shm would end in SIGBUS later."""
    if LINUX:
        os.posix_fallocate(descriptor, 0, size)


def give_back(descriptor: int, start: int, size: int) -> None:
    """Free the pages of a stretch of a sparse file. Elsewhere than on Linux, they stay."""
    if LINUX:
        libc.fallocate(descriptor, _PUNCH_HOLE, ctypes.c_int64(start), ctypes.c_int64(size))


def grow(descriptor: int, size: int) -> None:
    """Make a file at least so long. Linux's way cannot undo what another process does at once."""
    if LINUX:
        os.posix_fallocate(descriptor, size - 1, 1)
    elif os.fstat(descriptor).st_size < size:
        os.ftruncate(descriptor, size)


def move_descriptor(source: int, target: int) -> None:
    """Puts a descriptor in the place of an open one, and frees its own number."""
    os.dup2(source, target, os.get_inheritable(target))
    os.close(source)


def open_descriptors() -> set[int]:
    listed = map(int, os.listdir("/dev/fd"))  # with the listing's own, which is closed by now
    return {x for x in listed if libc.fcntl(x, fcntl.F_GETFD) >= 0}


def descriptor_name(descriptor: int) -> str:
    return os.readlink(f"/proc/self/fd/{descriptor}") if LINUX else f"descriptor {descriptor}"


def descriptor_names(pid: int) -> list[str]:
    """What a process has open. For stress runs, which need Linux."""
    names = []
    for path in glob.glob(f"/proc/{pid}/fd/*"):
        with contextlib.suppress(OSError):  # the listing's own
            names.append(os.readlink(path))
    return names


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
