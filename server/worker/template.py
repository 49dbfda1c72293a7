"""The template: it imports the env's modules once, and forks every worker from that state.

So a restart takes milliseconds and pages are shared. As the workers' parent it also reports how
each one ended, and ends whatever they leave behind, even if the coordinator is killed.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from setproctitle import setproctitle

from envloom.server.instances.builder import Builder
from envloom.server.worker.loop import Worker, start_error
from envloom.shared import errors, system
from envloom.shared.protocol.channel import Channel, readable
from envloom.shared.protocol.launch import Launch

_OWNER = "ENVLOOM_WORKER_PID"  # inherited, so that it tells whose an orphan is


def fork(child: Callable[[], None]) -> int:
    """Run ``child`` as the leader of a new process group, which dies with this process."""
    parent = os.getpid()
    gc.freeze()  # a collection would copy shared pages, and close descriptors that we reuse
    pid = os.fork()
    if pid:
        return pid
    status = 1
    try:
        os.setpgid(0, 0)
        system.die_with_parent()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if os.getppid() == parent:
            child()
            status = 0
    except EOFError:  # the coordinator has gone
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        _exit(status)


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


def run_template(launch: Launch, connection: socket.socket) -> None:
    setproctitle(f"envloom template [{launch.name}]")
    channel = Channel(connection)
    # Holding the coordinator's descriptors would keep its learners from seeing it die.
    os.closerange(3, channel.fileno())
    os.closerange(channel.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
    try:
        builder = Builder(launch.recipe)
    except BaseException as error:
        channel.send(errors.to_message(start_error(error, f"loading {launch.recipe.name!r}")))
        return
    system.adopt_orphans()
    system.die_with_parent(False)  # from here on it watches the channel, and cleans up first
    template = _Template(launch, builder, channel)
    try:
        template.serve()
    finally:
        for pid in template.workers:
            kill_group(pid)
        end_children()


class _Template:
    def __init__(self, launch: Launch, builder: Builder, channel: Channel) -> None:
        self._launch, self._builder, self._channel = launch, builder, channel
        self.workers: dict[int, int] = {}  # by pid
        self._of_imports = set(system.own_children())
        self._wakeup, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        # A service manager signals every process. The coordinator then ends us in good order.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def serve(self) -> None:
        while True:
            ready = readable([self._channel.fileno(), self._wakeup], None)
            if self._wakeup in ready:
                os.read(self._wakeup, 4096)
                self._reap()
            if self._channel.fileno() in ready:
                self._channel.fill()
                while message := self._channel.take():
                    self._spawn(message["worker"], message["fds"][0])

    def _spawn(self, index: int, link: int) -> None:
        def work() -> None:
            self._channel.close()
            os.close(self._wakeup)
            os.close(self._waker)
            os.environ[_OWNER] = str(os.getpid())
            connection = socket.socket(fileno=link)
            connection.settimeout(None)  # an import may have called socket.setdefaulttimeout
            Worker(self._launch, self._builder, index, Channel(connection)).run()

        try:
            pid = fork(work)
        except OSError as error:
            self._channel.send(errors.to_message(errors.StartError(f"cannot fork: {error}")))
        else:
            self.workers[pid] = index
            self._channel.send({"type": "spawned", "worker": index, "pid": pid})
        os.close(link)

    def _is_in_use(self, pid: int) -> bool:
        """Whether a child is a live worker, a daemon of one, or was started by an import."""
        if pid in self.workers or pid in self._of_imports:
            return True
        owners = os.getpgid(pid), system.environment_value(pid, _OWNER)
        return any(str(worker) in map(str, owners) for worker in self.workers)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            # WNOWAIT keeps the pid taken, so that its group cannot be a stranger's.
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                index = self.workers.pop(ended.si_pid, None)
                if index is not None:
                    kill_group(ended.si_pid)
                code = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
                if index is not None:
                    end_children(spared=self._is_in_use)  # before a new env wants their ports
                    self._channel.send({"type": "died", "worker": index, "code": code})
