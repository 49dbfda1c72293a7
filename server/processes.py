"""Starting and ending the server's own processes."""

import contextlib
import functools
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from typing import NoReturn

from envloom.shared import system
from envloom.shared.memory.control import PID, STANDBY, Control
from envloom.shared.protocol.launch import JOB_SIGNALS
from envloom.shared.protocol.messages import Died
from envloom.shared.system.memory_cap import reap_with_peak


def fork(child: Callable[[], None]) -> int:
    """Run ``child`` as the leader of a new process group, which dies with this process."""
    parent = os.getpid()
    gc.freeze()  # a collection would copy shared pages, and close descriptors that we reuse
    pid = os.fork()
    if not pid:
        run_as_child(parent, child)
    return pid


def run_as_child(parent: int, child: Callable[[], None]) -> NoReturn:
    """The whole life of a process that was forked or spawned."""
    status = 1
    try:
        os.setpgid(0, 0)
        system.die_with_parent()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        for number in JOB_SIGNALS:  # not ignored, which an env's own programs would inherit
            if not callable(signal.getsignal(number)):  # an env's module may have a handler
                signal.signal(number, lambda *_: None)
                signal.siginterrupt(number, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, JOB_SIGNALS)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if os.getppid() != parent:  # it died too soon to take this process along
            os.kill(os.getpid(), signal.SIGKILL)
        child()
        status = 0
    except EOFError:  # the coordinator has gone
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        _exit(status)


def spawn(command: list[str], descriptors: list[int]) -> int:
    """Start a new interpreter, which gets these descriptors and is to call ``run_as_child``."""
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    return os.posix_spawn(command[0], command, os.environ, setpgroup=0, setsigmask=JOB_SIGNALS)


def _exit(status: int) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)


def kill_group(pid: int) -> None:
    """End a child that has not been reaped, with all that it started."""
    for kill in (os.killpg, os.kill):  # it may not have made its group yet
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def end_children(spared: Callable[[int], bool] = lambda pid: False) -> None:
    """End children and adopted orphans, those that left their group too."""
    while children := [pid for pid in system.own_children() if not spared(pid)]:
        for pid in children:
            kill_group(pid)
        for pid in children:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)


def close_all_but(kept: set[int]) -> None:
    """Holding the coordinator's descriptors would keep its learners from seeing it die."""
    # Not `os.closerange`, which in conda's builds tries each number up to `ulimit -n`.
    for descriptor in system.open_descriptors() - kept - {0, 1, 2}:
        os.close(descriptor)


def reap(words: Control, spared: Collection[int]) -> Iterator[Died]:
    """Take in the children that have ended. Yields the workers and standbys.

    All that such a one started ends with it, before a new env wants its ports.
    """
    with contextlib.suppress(ChildProcessError):
        # Until it is reaped its pid is taken, so that its group cannot be a stranger's.
        while pid := system.ended_child():
            standbys = words.progress[:, STANDBY].tolist()
            if is_known := pid in standbys or pid in words.notices[:, PID]:
                for standby in filter(None, standbys):
                    with contextlib.suppress(OSError):  # one just forked is still in the group
                        os.setpgid(standby, standby)
                kill_group(pid)
            code, peak = reap_with_peak(pid)
            if is_known:
                # Read once for the many that are sure to stay, and anew for any other.
                known = {*standbys, *words.notices[:, PID].tolist()} - {pid}
                end_children(functools.partial(_is_in_use, words, {*spared, *known}, pid))
                yield Died(pid, code, peak)


def _is_in_use(words: Control, spared: Collection[int], dead: int, pid: int) -> bool:
    """Whether a child is a live worker or standby, or a daemon of one."""
    if pid in spared:
        return True
    living = {*words.notices[:, PID].tolist(), *words.progress[:, STANDBY].tolist()} - {dead, 0}
    return pid in living or system.owner_of(pid) in living
