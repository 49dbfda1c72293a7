"""Starting and ending the server's own processes."""

import _signal  # type: ignore[import-not-found]
import contextlib
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable, Collection
from typing import NoReturn

from envloom.shared import system
from envloom.shared.memory.control import LEAVE, PID, STANDBY, Control
from envloom.shared.protocol.launch import JOB_SIGNALS
from envloom.shared.protocol.messages import Died
from envloom.shared.system.memory_cap import reap_with_peak

_AS_ANYWHERE = signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP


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
        # Not `signal`, whose conversions to enums would cost each worker 90 copied pages.
        _signal.set_wakeup_fd(-1)
        for number in _AS_ANYWHERE:
            _signal.signal(number, _signal.SIG_DFL)
        for number in JOB_SIGNALS:  # not ignored, which an env's own programs would inherit
            if not callable(_signal.getsignal(number)):  # an env's module may have a handler
                _signal.signal(number, lambda *_: None)
                _signal.siginterrupt(number, False)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, JOB_SIGNALS)
        _signal.signal(_signal.SIGINT, _signal.default_int_handler)
        join_parent(parent)
        child()
        status = 0
    except EOFError:  # the coordinator has gone
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        _exit(status)


def join_parent(parent: int) -> None:
    """Makes this new process lead a group of its own, and die with its parent."""
    os.setpgid(0, 0)
    system.die_with_parent()
    if os.getppid() != parent:  # it died too soon to take this process along
        os.kill(os.getpid(), signal.SIGKILL)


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


def signal_pipe() -> tuple[int, int]:
    """Returns the ends of a pipe that gets the number of SIGCHLD, and of each signal handled."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return reader, writer


def reap(words: Control, spared: Collection[int]) -> list[Died]:
    """Takes in the children that have ended, and returns the workers and standbys.

    All that such a one started ends with it, before a new env wants its ports.
    """
    pids, standbys, deaths = words.notices[:, PID], words.progress[:, STANDBY], []
    with contextlib.suppress(ChildProcessError):
        # Until it is reaped its pid is taken, so that its group cannot be a stranger's.
        while pid := system.ended_child():
            if is_known := (rows := (standbys == pid) | (pids == pid)).any():
                for standby in filter(None, standbys[rows].tolist()):
                    with contextlib.suppress(OSError):  # one just forked is still in the group
                        os.setpgid(standby, standby)
                kill_group(pid)
            death = Died(pid, *reap_with_peak(pid))
            deaths += [death] if is_known else []
    if not deaths or words.notices[0, LEAVE]:  # then no new env comes, and all ends together
        return deaths
    dead, known = {0, None, *(x.pid for x in deaths)}, {*spared, *standbys.tolist(), *pids.tolist()}

    def is_in_use(pid: int) -> bool:
        """A new standby or branch bears its source's mark until it is in ``words`` itself."""
        marks = () if pid in known else {system.owner_of(pid), pid} - dead
        return pid in known or any(x in standbys or x in pids for x in marks)

    end_children(is_in_use)
    return deaths
