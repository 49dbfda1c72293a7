"""The template: it imports the env's modules once, and forks every worker from that state.

So a restart takes milliseconds and pages are shared. As the workers' parent it also reports how
each one ended, and ends whatever they leave behind, even if the coordinator is killed.
"""

import os
import signal
import socket

from setproctitle import setproctitle

from envloom.server.instances.builder import Builder
from envloom.server.processes import close_all_but, end_children, fork, reap
from envloom.server.worker.start import run_worker, start_error
from envloom.shared import errors, system
from envloom.shared.memory.control import PID, Control
from envloom.shared.protocol.channel import Channel, readable
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.protocol.messages import Died, Error, Spawn, Spawned


def run_template(launch: ResolvedLaunch, words: Control, connection: socket.socket) -> None:
    setproctitle(f"envloom template [{launch.name}]")
    channel = Channel(connection)
    close_all_but(channel.fileno())
    try:
        builder = Builder(launch.recipe)
    except BaseException as error:
        channel.send(Error.of(start_error(error, f"loading {launch.recipe.name!r}")))
        return
    system.adopt_orphans()
    system.die_with_parent(False)  # from here on it watches the channel, and cleans up first
    template = _Template(launch, words, builder, channel)
    try:
        template.serve()
    finally:
        end_children()


class _Template:
    def __init__(
        self, launch: ResolvedLaunch, words: Control, builder: Builder, channel: Channel
    ) -> None:
        self._launch, self._builder, self._channel = launch, builder, channel
        self._control = words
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
                for pid, code in reap(self._control, self._of_imports):
                    self._channel.send(Died(pid, code))
            if self._channel.fileno() in ready:
                self._channel.fill()
                while isinstance(message := self._channel.take(), Spawn):
                    self._spawn(message.worker, message.fds[0])

    def _spawn(self, index: int, link: int) -> None:
        def work() -> None:
            self._channel.close()
            os.close(self._wakeup)
            os.close(self._waker)
            connection = socket.socket(fileno=link)
            connection.settimeout(None)  # an import may have called socket.setdefaulttimeout
            run_worker(self._launch, self._builder, index, Channel(connection))

        try:
            pid = fork(work)
        except OSError as error:
            self._channel.send(Error.of(errors.StartError(f"cannot fork: {error}")))
        else:
            self._control.notices[index, PID] = pid
            self._channel.send(Spawned(index, pid))
        os.close(link)
