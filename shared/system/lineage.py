"""Ties between processes: who ends with whom, who adopts whom, and who hears of a death."""

import _thread
import contextlib
import ctypes
import os
import resource
import signal
import time

from envloom.shared.system.kernel import LINUX, SYSCALLS, libc, syscall
from envloom.shared.system.process_table import has_ended, own_children

FORKS_SIBLINGS = "clone" in SYSCALLS
SPARE_SIGNAL = signal.SIGRTMAX if LINUX else signal.SIGVTALRM  # one that envs seldom use

_CLONE_PARENT, _CLONE_CHILD_CLEARTID, _CLONE_CHILD_SETTID = 0x8000, 0x20_0000, 0x100_0000
_RLIMIT_LOCKS = 10
_PR_GET_TID_ADDRESS = 40
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_LOOK_SECONDS = 0.2

_watches: dict[int, _thread.LockType] = {}  # by pid, since a fork has none of its parent's


def watch_process(pid: int) -> int | None:
    """A descriptor that turns readable when ``pid`` ends, if this kernel has such a thing."""
    try:
        return syscall("pidfd_open", pid, 0)
    except OSError:
        return None


def signal_watched(descriptor: int, number: int) -> None:
    """Unlike a pid, a descriptor from ``watch_process`` can never name another process."""
    syscall("pidfd_send_signal", descriptor, number, 0, 0)


def die_with_parent(enabled: bool = True) -> None:
    if LINUX:
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if enabled else 0, 0, 0, 0)
        return
    if earlier := _watches.pop(os.getpid(), None):
        earlier.release()
    if enabled:
        watch = _watches[os.getpid()] = _thread.allocate_lock()
        watch.acquire()
        # Signals stay the main thread's. And unknown to `threading`, this passes for no env's.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        _thread.start_new_thread(_watch_parent, (os.getppid(), watch))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _watch_parent(parent: int, watch: _thread.LockType) -> None:
    while not watch.acquire(timeout=_LOOK_SECONDS):
        if os.getppid() != parent:
            os.kill(0 if os.getpgrp() == os.getpid() else os.getpid(), signal.SIGKILL)


def end_orphan(pid: int) -> None:
    """Be sure that a grandchild, which leads a group, has ended with its parent.

    Linux has killed it already. Elsewhere it might yet write to the rows of its successor.
    """
    if LINUX:
        return
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if os.getsid(pid) == os.getsid(0):
            os.killpg(pid, signal.SIGKILL)
            while not has_ended(pid):
                time.sleep(0.001)


def adopt_orphans(enabled: bool = True) -> None:
    if LINUX:
        libc.prctl(_PR_SET_CHILD_SUBREAPER, int(enabled), 0, 0, 0)


def ended_child() -> int | None:
    """One that has yet to be reaped, and is not reaped by this."""
    if not LINUX:  # macOS has `os.waitid` only from Python 3.13
        return next(filter(has_ended, own_children()), None)
    try:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return None
    return ended.si_pid if ended else None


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
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0] if LINUX else None
    except OSError:
        return None


def fork_sibling() -> int:
    """``os.fork`` for a process of one thread, but the copy is a child of this one's parent.

    No fork handler runs, so ``random`` is not reseeded and the copy is exact.
    """
    flags, address = _CLONE_PARENT | signal.SIGCHLD, ctypes.c_void_p()
    if LINUX:
        libc.prctl(_PR_GET_TID_ADDRESS, ctypes.byref(address), 0, 0, 0)
    if address.value and ctypes.c_int.from_address(address.value).value == os.getpid():
        flags |= _CLONE_CHILD_SETTID | _CLONE_CHILD_CLEARTID  # where libc keeps its thread's id
    # Machines differ in which of the last two arguments is that address.
    return syscall("clone", flags, 0, 0, address.value or 0, address.value or 0)
