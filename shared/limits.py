"""The shell's limits on open files and on a file's size, and messages that name them."""

import contextlib
import errno
import fcntl
import os
import resource
import sys

from envloom.shared import system
from envloom.shared.errors import ROOM_TO_FORK, StartError

# What the coordinator holds at its fullest, when it hands a learner the doorbells.
_DESCRIPTORS, _DESCRIPTORS_PER_WORKER = 22, 10
_SELECTABLE = 1024


def largest_file() -> int:
    """``ulimit -f``, in bytes. It binds files in memory too, and counts their holes."""
    return _number(resource.getrlimit(resource.RLIMIT_FSIZE)[0])


def raise_descriptor_limit(wanted: int) -> None:
    """Raise this process's limit on open files to so many, or as far as it may."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if _number(soft) < (wanted := min(wanted, _number(hard))):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def allow_descriptors(workers: int) -> None:
    """Raise this process's limit for so many workers and some clients, or refuse them."""
    raise_descriptor_limit(512 + 16 * workers)
    needed = len(system.open_descriptors()) + _DESCRIPTORS + _DESCRIPTORS_PER_WORKER * workers
    if (allowed := _most_descriptors()) < needed:
        raise StartError(
            f"a server with num_workers={workers} needs {needed} open files, and `ulimit -n` "
            f"allows {allowed}. Raise it (`ulimit -n {2 * needed}`, or in Docker `--ulimit "
            f"nofile={2 * needed}`), or use fewer workers. With isolate=True, each env is one."
        )


def moved_up(descriptor: int) -> int:
    """Renumber one of very many descriptors, raising the limit for that if it can be raised.

    The numbers below 1,024 stay free for the learner, since ``select`` takes no others.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in (soft, min(_number(soft) + 2 * _SELECTABLE, _number(hard))):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _SELECTABLE)
            os.close(descriptor)
            return moved
    return descriptor


def describe(error: OSError, cure: str = "") -> str:
    """Returns the error's text, and the cure for the limit behind it, or else the one given."""
    if error.errno in (errno.EMFILE, errno.ETOOMANYREFS):
        cure = f"`ulimit -n` allows {_most_descriptors()} open files: raise it, or use fewer envs."
    elif error.errno == errno.EFBIG and largest_file() < sys.maxsize:
        cure = f"`ulimit -f` allows {largest_file():,} bytes: raise it."
    elif error.errno in (errno.EAGAIN, errno.ENOMEM, errno.ENFILE):
        cure = ROOM_TO_FORK
    elif error.errno in (errno.ENOSPC, errno.EDQUOT):
        cure = cure or "Make room in memory, /dev/shm and the temporary folder."
    return f"{error}. {cure}" if cure else str(error)


def _most_descriptors() -> int:
    return _number(resource.getrlimit(resource.RLIMIT_NOFILE)[0])


def _number(limit: int) -> int:
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit
