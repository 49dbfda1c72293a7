"""Shared memory segments. One is unlinked as soon as it is made and travels as a descriptor."""

import contextlib
import ctypes
import errno
import mmap
import os
import sys
import weakref
from multiprocessing import resource_tracker, shared_memory
from typing import Any

import numpy as np

from envloom.shared import limits, system
from envloom.shared.errors import StartError

_mmap = ctypes.CFUNCTYPE(
    ctypes.c_void_p,
    *(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long),
    use_errno=True,
)(("mmap", system.libc))
_munmap = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)(("munmap", system.libc))
_MAP_FAILED = ctypes.c_void_p(-1).value


def create_segment(size: int) -> int:
    """Return the descriptor of a new, zeroed segment with all its pages reserved."""
    _require_size(size, "shared memory")
    try:
        descriptor = _unlinked_segment(1 if system.LINUX else size)
    except OSError as error:
        text = limits.describe(error)
        raise StartError(f"cannot create shared memory in /dev/shm: {text}") from None
    free = size
    with contextlib.suppress(OSError):  # on macOS it is in no file system
        if (disk := os.fstatvfs(descriptor)).f_blocks:
            free = disk.f_bavail * disk.f_frsize
    try:
        if size > free:
            raise OSError(errno.ENOSPC, "it has too little room")
        system.reserve(descriptor, size)
    except OSError as error:
        os.close(descriptor)
        raise StartError(
            f"this pool needs {size:,} bytes of /dev/shm and {free:,} are free "
            f"({error.strerror}). In Docker, pass --shm-size={(size >> 20) + 64}m. "
            f"Or use fewer envs."
        ) from None
    return descriptor


def create_sparse_segment(size: int) -> int:
    """One that takes no room in /dev/shm, and memory only where it is written."""
    _require_size(size, "journal")
    descriptor = system.scratch_file("envloom-journal")
    os.ftruncate(descriptor, size)
    return descriptor


def _require_size(size: int, what: str) -> None:
    if size > limits.largest_file():
        raise StartError(
            f"this pool's {what} is a file of {size:,} bytes, and `ulimit -f` allows "
            f"{limits.largest_file():,}. Raise it, or use fewer envs."
        )


def _unlinked_segment(size: int) -> int:
    # The resource tracker is one more process, and has nothing to clean up after an unlink.
    if sys.version_info >= (3, 13):
        memory = shared_memory.SharedMemory(create=True, size=size, track=False)
        memory.unlink()
    else:
        tracker: Any = resource_tracker
        saved = tracker.register, tracker.unregister
        tracker.register = tracker.unregister = lambda *_: None
        try:
            memory = shared_memory.SharedMemory(create=True, size=size)
            memory.unlink()
        finally:
            tracker.register, tracker.unregister = saved
    with contextlib.closing(memory):
        return os.dup(vars(memory)["_fd"])


def map_segment(descriptor: int, start: int = 0, size: int = 0) -> np.ndarray:
    """Map a segment, or a part of it, until its last view is gone.

    The ``mmap`` module would hold a descriptor for that long too (before Python 3.13), so that
    arrays kept from many closed pools would run the learner out of them.
    """
    size, access = size or os.fstat(descriptor).st_size, mmap.PROT_READ | mmap.PROT_WRITE
    address = _mmap(None, size, access, mmap.MAP_SHARED, descriptor, start)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), f"cannot map {size:,} bytes of shared memory")
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _munmap, address, size).atexit = False
    return np.ctypeslib.as_array(memory)
