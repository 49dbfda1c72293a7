"""The template: it imports the env's modules once, and forks every worker from that state.

So a restart takes milliseconds and pages are shared. As the workers' parent it also reports how
each one ended, and ends whatever they leave behind, even if the coordinator is killed.
Under ``start_method="spawn"`` it imports nothing, and each worker is a new interpreter.
"""

import io
import os
import signal
import socket
import warnings

from setproctitle import setproctitle

from envloom.server import exiting, terminating
from envloom.server.instances.builder import Builder
from envloom.server.logs import forward_records
from envloom.server.processes import close_all_but, end_children, fork, reap, spawn
from envloom.server.recovery.threads import ALLOCATOR_THREADS, needed_threads
from envloom.server.worker.start import load_builder, run_worker
from envloom.shared import errors, system
from envloom.shared.memory.control import MARKER, PID, Control, Stage
from envloom.shared.protocol.channel import Channel, prepare_to_receive, readable
from envloom.shared.protocol.launch import ResolvedLaunch, worker_command
from envloom.shared.protocol.messages import (
    REHEARSER,
    Assign,
    Attach,
    Error,
    Spawn,
    Spawned,
    Unforkable,
)


def run_template(
    launch: ResolvedLaunch,
    words: Control,
    connection: socket.socket,
    *,
    inherited: set[int],
    logs: int,
) -> None:
    """``inherited`` are the learner's descriptors, and ``logs`` is where records go."""
    setproctitle(f"envloom template [{launch.name}]")
    channel, builder, files = Channel(connection), None, list[io.IOBase]()
    close_all_but(kept := {*inherited, logs, channel.fileno()})
    exiting.disown_inherited()
    forward_records(launch, logs)
    if launch.options.start_method != "spawn":
        if not (loaded := preload(launch, channel, kept)):
            return
        builder, files = loaded
    prepare_to_receive(Assign, Attach)
    system.adopt_orphans()
    system.die_with_parent(False)  # from here on it watches the channel, and cleans up first
    template = _Template(launch, words, channel, builder, files, logs)
    try:
        template.serve()
        system.die_with_parent()
        exiting.run_finalizers()  # of what the workers shared, so only after the last of them
    finally:
        end_children()


def preload(
    launch: ResolvedLaunch, channel: Channel, kept: set[int]
) -> tuple[Builder, list[io.IOBase]] | None:
    """Imports the env's modules, or tells the coordinator why this template will fork no worker.

    Also returns the files that they write to. ``kept`` are the descriptors that were open before.
    """
    if not (builder := load_builder(launch, channel)):
        return None
    files = exiting.written_files() if system.open_descriptors() - kept - {0, 1, 2} else []
    exiting.flush(files)  # or each worker would write what they hold
    if launch.options.start_method == "template" and _has_lasting_threads():
        channel.send(Unforkable())
        exiting.run_handlers()
        end_children()
        return None
    return builder, files


def _has_lasting_threads() -> bool:
    """OpenBLAS, for one, stops its threads when the process forks, and starts them again later."""
    if needed_threads():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of forking with threads
            if not (pid := os.fork()):
                os._exit(0)
        os.kill(pid, signal.SIGKILL)  # a fork handler may wait for one of those threads
        os.waitpid(pid, 0)
    return bool(set(needed_threads()) - ALLOCATOR_THREADS)


class _Template:
    def __init__(
        self,
        launch: ResolvedLaunch,
        words: Control,
        channel: Channel,
        builder: Builder | None,
        files: list[io.IOBase],
        logs: int,
    ) -> None:
        """Without a ``builder``, it spawns."""
        self._launch, self._builder, self._channel = launch, builder, channel
        self._control, self._files, self._logs = words, files, logs
        self._launch_file = -1 if builder else launch.write()
        self._of_imports = set(system.own_children())
        self._wakeup, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        terminating.witness(words)  # the coordinator ends us in good order

    def serve(self) -> None:
        """Until it is told to leave."""
        while True:
            ready = readable([self._channel.fileno(), self._wakeup], None)
            if self._wakeup in ready:
                os.read(self._wakeup, 4096)
                for death in reap(self._control, self._of_imports):
                    self._channel.send(death)
            if self._channel.fileno() in ready:
                self._channel.fill()
                while message := self._channel.take():
                    if not isinstance(message, Spawn):
                        return
                    self._start_worker(message.worker, message.fds[0])

    def _start_worker(self, index: int, link: int) -> None:
        try:
            pid = (
                self._fork(self._builder, index, link)
                if self._builder
                else self._spawn(index, link)
            )
        except OSError as error:
            if index != REHEARSER:  # whose worker reads the end of its line
                self._channel.send(
                    Error.of(errors.StartError(f"cannot fork: {error}. {errors.ROOM_TO_FORK}"))
                )
        else:
            if index != REHEARSER:
                self._control.notices[index, PID] = pid
                self._channel.send(Spawned(index, pid))
        os.close(link)

    def _fork(self, builder: Builder, index: int, link: int) -> int:
        def work() -> None:
            self._channel.close()
            os.close(self._wakeup)
            os.close(self._waker)
            exiting.disown_inherited()
            connection = socket.socket(fileno=link)
            connection.settimeout(None)  # an import may have called socket.setdefaulttimeout
            run_worker(self._launch, builder, index, Channel(connection), self._files)

        return fork(work)

    def _spawn(self, index: int, link: int) -> int:
        if index != REHEARSER:
            self._control.progress[index, MARKER] = Stage.IMPORT.mark()
        numbers = map(str, (os.getpid(), index, link, self._logs))
        command = [*worker_command(self._launch_file), *numbers]
        return spawn(command, [self._launch_file, link, self._logs])
