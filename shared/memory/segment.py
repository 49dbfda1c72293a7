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
_MAY_MOVE, _FIXED = 1, 2
_MAP_FAILED = ctypes.c_void_p(-1).value


def create_segment(size: int) -> int:
    """Return the descriptor of a new, zeroed segment with all its pages reserved."""
    _require_size(size, "shared memory")
    try:
        descriptor = _unlinked_segment(1 if system.LINUX else size)
    except OSError as error:
        cure = "It must be a writable folder, and in Docker needs --shm-size."
        text = limits.describe(error, cure)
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
    size = size or os.fstat(descriptor).st_size
    return _bytes_at(_map(size, mmap.MAP_SHARED, descriptor, start), size)


def map_privately(descriptor: int, size: int) -> memoryview:
    """Map a file in the same way, but copy-on-write."""
    return _bytes_at(_map(size, mmap.MAP_PRIVATE, descriptor, 0), size).data


def map_again(shared: np.ndarray) -> np.ndarray | None:
    """Map the pages of a contiguous shared array a second time, for ``make_private``.

    Returns their bytes, which end where the array does, or None if the system cannot do that.
    """
    offset = shared.ctypes.data % mmap.PAGESIZE
    size = offset + shared.nbytes
    if not system.LINUX:
        return None
    address = _remap(shared.ctypes.data - offset, 0, size, _MAY_MOVE, 0)
    return None if address == _MAP_FAILED else _bytes_at(address, size)


def make_private(pages: np.ndarray) -> None:
    """Put a copy in the place of what ``map_again`` returned. A reader cannot notice the swap."""
    size, address = pages.nbytes, pages.ctypes.data
    copy = _map(size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE, -1, 0)
    ctypes.memmove(copy, address, size)
    if _remap(copy, size, size, _MAY_MOVE | _FIXED, address) == _MAP_FAILED:
        _munmap(copy, size)
        raise MemoryError(f"cannot keep {size:,} bytes that the learner still holds")


def _map(size: int, flags: int, descriptor: int, start: int) -> int:
    address: int = _mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, start)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), f"cannot map {size:,} bytes of memory")
    return address


def _remap(address: int, size: int, new_size: int, flags: int, new_address: int) -> int:
    pointer, length = ctypes.c_void_p, ctypes.c_size_t
    call = ctypes.CFUNCTYPE(pointer, pointer, length, length, ctypes.c_int, pointer)
    return int(call(("mremap", system.libc))(address, size, new_size, flags, new_address))


def _bytes_at(address: int, size: int) -> np.ndarray:
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _munmap, address, size).atexit = False
    return np.ctypeslib.as_array(memory)
