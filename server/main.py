"""The server process's entry points: a private or named server, and a spawned worker."""

import dataclasses
import io
import logging
import os
import socket
import sys
from typing import Any, NoReturn

from setproctitle import setproctitle

from envloom.server.coordinator.base_supervisor import BaseSupervisor
from envloom.server.coordinator.loop import Coordinator
from envloom.server.coordinator.supervisor import Supervisor
from envloom.server.forked import disown_learner
from envloom.server.instances.builder import enter_recipe
from envloom.server.logs import configure_logging, forward_records
from envloom.server.processes import run_as_child
from envloom.server.worker.start import load_builder, run_worker
from envloom.server.worker.template import Template
from envloom.shared import system
from envloom.shared.protocol.channel import Channel
from envloom.shared.protocol.launch import Launch


def main(launch_file: int) -> NoReturn:
    _serve(Launch.read(launch_file), set())


def forked_server(launch: Launch) -> NoReturn:
    """In a fork of the learner, whose descriptors the envs inherit."""
    assert launch.owner is not None
    disown_learner(launch)
    _serve(launch, system.open_descriptors() - {launch.owner[1]})


def spawned_worker(launch_file: int, template: int, index: int, link: int, logs: int) -> NoReturn:
    def work() -> None:
        launch = Launch.read(launch_file).resolved()
        _prepare_process(launch)
        forward_records(launch, logs)
        setproctitle(f"envloom worker {index} [{launch.name}]")
        os.set_inheritable(link, False)
        system.own_descendants()
        channel = Channel(socket.socket(fileno=link))
        if builder := load_builder(launch, channel):
            run_worker(launch, builder, index, channel, [])

    run_as_child(template, work)


def _serve(given: Launch, inherited: set[int]) -> NoReturn:
    launch = dataclasses.replace(given.resolved(), name=given.name or f"private-{os.getpid()}")
    setproctitle(f"envloom coordinator [{launch.name}]")
    _prepare_process(launch)
    system.adopt_orphans()
    records, logs = socket.socketpair(type=socket.SOCK_DGRAM)
    supervisor: type[BaseSupervisor] = Supervisor
    template: type[Template] = Template
    if launch.recipe.is_async:  # only these need asyncio
        from envloom.server.asynchronous.supervisor import AsyncSupervisor
        from envloom.server.asynchronous.template import AsyncTemplate

        supervisor, template = AsyncSupervisor, AsyncTemplate

    def run_template(*args: Any, **keywords: Any) -> None:
        template(*args, **keywords).run(logs.fileno(), inherited)

    status = Coordinator(launch, supervisor, run_template, records).run()
    logging.shutdown()
    os._exit(status)  # the interpreter's own teardown would only keep the learner waiting


def _prepare_process(launch: Launch) -> None:
    configure_logging(launch.log_format, private=launch.owner is not None)
    enter_recipe(launch.recipe)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # so that an env's last words are shown
