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
from collections.abc import Callable

from setproctitle import setproctitle

from envloom.server import exiting, processes
from envloom.server.instances.builder import Builder
from envloom.server.logs import forward_records
from envloom.server.recovery.threads import ALLOCATOR_THREADS, needed_threads
from envloom.server.worker.start import load_builder, run_worker
from envloom.shared import errors, system
from envloom.shared.memory.control import MARKER, PID, TEMPLATE, Control, Stage
from envloom.shared.protocol import messages
from envloom.shared.protocol.channel import Channel, prepare_to_receive, readable
from envloom.shared.protocol.launch import ResolvedLaunch, worker_command
from envloom.shared.protocol.messages import REHEARSER, Spawn


class Template:
    def __init__(self, launch: ResolvedLaunch, words: Control, line: socket.socket) -> None:
        self._launch, self._control, self._channel = launch, words, Channel(line)
        self._builder: Builder | None = None  # None if each worker imports for itself
        self._files: list[io.IOBase] = []  # that the imports write to

    def run(self, logs: int, inherited: set[int]) -> None:
        """``logs`` is where records go, and ``inherited`` are the learner's descriptors."""
        self._logs = logs
        setproctitle(f"envloom template [{self._launch.name}]")
        processes.close_all_but(kept := {*inherited, logs, self._channel.fileno()})
        exiting.disown_inherited()
        forward_records(self._launch, logs)
        if self._launch.options.start_method != "spawn" and not self._preload(kept):
            return
        system.adopt_orphans()
        system.die_with_parent(False)  # from here on it watches the channel, and cleans up first
        self._spared = set(system.own_children())  # those of the imports
        self._prepare()
        self._signals = processes.signal_pipe()
        # It is always free to note a job's SIGTERM. The coordinator ends it in good order.
        signal.signal(signal.SIGTERM, lambda *_: self._control.terminated.put(TEMPLATE, 1))
        try:
            self._serve()
            system.die_with_parent()
            processes.end_children(self._spared.__contains__)
            exiting.run_finalizers()  # of what the workers shared, so only after the last of them
        finally:
            processes.end_children()

    def _preload(self, kept: set[int]) -> bool:
        """Imports the env's modules, or tells the coordinator why it will fork no worker."""
        if not (builder := load_builder(self._launch, self._channel)):
            return False
        if system.open_descriptors() - kept - {0, 1, 2}:
            self._files = exiting.written_files()
        exiting.flush(self._files)  # or each worker would write what they hold
        if self._launch.options.start_method == "template" and _has_lasting_threads():
            self._channel.send(messages.Unforkable())
            exiting.run_handlers()
            processes.end_children()
            return False
        self._builder = builder
        return True

    def _prepare(self) -> None:
        """Does once what each worker would have to."""
        prepare_to_receive(messages.Assign, messages.Attach)
        self._launch_file = -1 if self._builder else self._launch.write()

    def _serve(self) -> None:
        """Returns when it is told to leave."""
        channel, wakeup = self._channel, self._signals[0]
        channel.send(messages.Done())
        while True:
            ready = readable([channel.fileno(), wakeup], None)
            if wakeup in ready:
                os.read(wakeup, 4096)
                for death in processes.reap(self._control, self._spared):
                    channel.send(death)
            if channel.fileno() in ready:
                channel.fill()
                while message := channel.take():
                    if not isinstance(message, Spawn):
                        return
                    self._answer(message)

    def _answer(self, request: Spawn) -> None:
        answer: messages.Message
        try:
            answer = messages.Spawned(pid := self._start_worker(request))
            if request.worker != REHEARSER:
                self._control.notices[request.worker, PID] = pid
            else:  # or the death of any worker would end it as an orphan
                self._spared = self._spared.intersection(system.own_children()) | {pid}
        except OSError as error:
            refusal = errors.StartError(f"cannot fork: {error}. {errors.ROOM_TO_FORK}")
            answer = messages.Error.of(refusal)
        os.close(request.fds[0])
        if request.worker != REHEARSER:  # whose worker reads the end of its line
            self._channel.send(answer)

    def _start_worker(self, request: Spawn) -> int:
        index, link, builder = request.worker, request.fds[0], self._builder
        if builder:
            return self._fork(
                link, lambda x: run_worker(self._launch, builder, index, Channel(x), self._files)
            )
        if index != REHEARSER:
            self._control.progress[index, MARKER] = Stage.IMPORT.mark()
        numbers = map(str, (os.getpid(), index, link, self._logs))
        command = [*worker_command(self._launch_file), *numbers]
        return processes.spawn(command, [self._launch_file, link, self._logs])

    def _fork(self, link: int, work: Callable[[socket.socket], None]) -> int:
        def child() -> None:
            self._channel.close()
            for descriptor in self._signals:
                os.close(descriptor)
            exiting.disown_inherited()
            connection = socket.socket(fileno=link)
            connection.settimeout(None)  # an import may have called socket.setdefaulttimeout
            work(connection)

        return processes.fork(child)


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
