"""An async pool's template. It forks each worker, and ends all that a dead one has started."""

import contextlib
import functools
import os
import signal
import socket

from setproctitle import setproctitle

from envloom.server import exiting
from envloom.server.asynchronous.worker import AsyncWorker, Inheritance
from envloom.server.logs import forward_records
from envloom.server.processes import close_all_but, end_children, fork, kill_group
from envloom.server.tracebacks import DUMP_SIGNAL
from envloom.server.worker.template import preload
from envloom.shared import errors, system
from envloom.shared.asynchronous.folders import Folders, remove
from envloom.shared.memory.control import PID, Control
from envloom.shared.protocol.channel import Channel, readable
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.protocol.messages import Died, Done, Error, Message, Spawn
from envloom.shared.system.mappings import shared_mappings
from envloom.shared.system.memory_cap import reap_with_peak
from envloom.shared.system.mounts import can_mount_privately


def run_template(
    launch: ResolvedLaunch, words: Control, folders: Folders, logs: int, line: socket.socket
) -> None:
    """Under ``start_method="spawn"`` it imports nothing, and each worker does that for itself."""
    setproctitle(f"envloom template [{launch.name}]")
    channel, builder = Channel(line), None
    close_all_but(kept := {logs, channel.fileno()})
    exiting.disown_inherited()
    forward_records(launch, logs)
    can_mount = launch.recipe.workdir and can_mount_privately(folders.envs)
    if launch.options.start_method != "spawn":
        if not (loaded := preload(launch, channel, kept)):
            return
        builder = loaded[0]
    system.adopt_orphans()
    system.die_with_parent(False)  # from here on it watches the channel, and cleans up first
    signal.signal(DUMP_SIGNAL, signal.SIG_DFL)
    shared = system.open_descriptors() - {channel.fileno()}, set(shared_mappings())
    template = _Template(Inheritance(launch, builder, words, folders, can_mount, *shared), channel)
    try:
        template.serve()
        exiting.run_finalizers()
    except EOFError:  # the coordinator has died
        end_children()
        remove(folders.root)
    finally:
        end_children()


class _Template:
    def __init__(self, inheritance: Inheritance, channel: Channel) -> None:
        self._inheritance, self._channel = inheritance, channel
        self._pids = inheritance.control.notices[:, PID]
        self._of_imports = set(system.own_children())
        self._wakeup, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        for number in signal.SIGCHLD, signal.SIGTERM:  # the coordinator ends us in good order
            signal.signal(number, lambda *_: None)

    def serve(self) -> None:
        """Returns when it is told to leave."""
        self._channel.send(Done())
        while True:
            ready = readable([self._channel.fileno(), self._wakeup], None)
            if self._wakeup in ready:
                os.read(self._wakeup, 4096)
                self._reap()
            if self._channel.fileno() in ready:
                self._channel.fill()
                while message := self._channel.take():
                    if not isinstance(message, Spawn):
                        return
                    self._channel.send(self._start_worker(message))

    def _start_worker(self, request: Spawn) -> Message:
        """The request's id is also the number of the new process."""
        answer: Message = Done()
        try:
            self._pids[request.worker] = fork(functools.partial(self._work, request))
        except OSError as error:
            answer = Error.of(errors.StartError(f"cannot fork: {error}"))
        os.close(request.fds[0])
        answer.id = request.id
        return answer

    def _work(self, request: Spawn) -> None:
        self._channel.close()
        os.close(self._wakeup)
        os.close(self._waker)
        exiting.disown_inherited()
        AsyncWorker(self._inheritance, request.worker, request.id or 0, request.fds[0]).serve()

    def _reap(self) -> None:
        deaths = []
        with contextlib.suppress(ChildProcessError):
            while pid := system.ended_child():
                if is_worker := pid in self._pids:
                    kill_group(pid)  # until it is reaped, its group cannot be a stranger's
                code, peak = reap_with_peak(pid)
                deaths += [Died(pid, code, peak)] * is_worker
        if deaths:
            known, dead = {*self._pids.tolist(), *self._of_imports}, {x.pid for x in deaths}

            def is_in_use(pid: int) -> bool:  # a new branch bears its source's mark, then its own
                if pid in known:
                    return True
                owner = system.owner_of(pid)
                return pid in self._pids or bool(owner and owner not in dead and owner in known)

            end_children(is_in_use)
        for death in deaths:
            self._channel.send(death)
