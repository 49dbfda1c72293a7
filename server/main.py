"""The server process's entry points: a private or named server, and a spawned worker."""

import dataclasses
import functools
import io
import logging
import os
import socket
import sys
from typing import NoReturn

from setproctitle import setproctitle

from envloom.server.coordinator.loop import Coordinator, adopt_owner
from envloom.server.forked import disown_learner
from envloom.server.instances.builder import enter_recipe
from envloom.server.logs import configure_logging, forward_records
from envloom.server.processes import run_as_child
from envloom.server.worker.start import run_spawned_worker
from envloom.server.worker.template import run_template
from envloom.shared import errors, limits, system
from envloom.shared.protocol.endpoints import Listener
from envloom.shared.protocol.launch import Launch, ResolvedLaunch
from envloom.shared.protocol.messages import Error

logger = logging.getLogger("envloom.server")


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
        configure_logging(launch.log_format, private=launch.owner is not None)
        _prepare_output()
        enter_recipe(launch.recipe)
        forward_records(launch, logs)
        run_spawned_worker(launch, index, link)

    run_as_child(template, work)


def _serve(given: Launch, inherited: set[int]) -> NoReturn:
    launch = given.resolved()
    owner = adopt_owner(launch)
    launch = dataclasses.replace(launch, name=launch.name or f"private-{os.getpid()}")
    setproctitle(f"envloom coordinator [{launch.name}]")
    configure_logging(launch.log_format, private=owner is not None)
    _prepare_process(launch)
    status, coordinator = 0, None
    try:
        limits.allow_descriptors(launch.options.num_workers)
        listener = _listen(launch, required=owner is None)
        _export_metrics(launch, listener)
        records, logs = socket.socketpair(type=socket.SOCK_DGRAM)
        if launch.recipe.is_async and owner:
            from envloom.server.asynchronous.coordinator import AsyncCoordinator  # with asyncio

            AsyncCoordinator(launch, listener, owner, records, logs.fileno()).run()
        else:
            template = functools.partial(run_template, inherited=inherited, logs=logs.fileno())
            coordinator = Coordinator(launch, listener, owner, template, records)
            coordinator.run(on_start=lambda: _announce(launch))
    except (errors.EnvloomError, OSError) as error:
        if isinstance(error, OSError) and not isinstance(error, errors.EnvloomError):
            error = errors.StartError(f"the server failed: {limits.describe(error)}")
        if owner is None:
            logger.error("%s", error)
        elif coordinator is None:
            owner.channel.send(Error.of(error))
        status = 2  # as for any error of the command line
    logging.shutdown()
    os._exit(status)  # the interpreter's own teardown would only keep the learner waiting


def _prepare_process(launch: ResolvedLaunch) -> None:
    enter_recipe(launch.recipe)
    system.adopt_orphans()
    _prepare_output()


def _prepare_output() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # so that an env's last words are shown


def _listen(launch: ResolvedLaunch, *, required: bool) -> Listener | None:
    try:
        return Listener(launch.name or "")
    except (errors.Refused, OSError):
        if required:
            raise
        return None  # a private pool needs its socket only to be watched


def _export_metrics(launch: ResolvedLaunch, listener: Listener | None) -> None:
    if launch.metrics_address is None or listener is None:
        return
    from envloom.server.coordinator.metrics import start_exporter  # most servers never need it

    host, port = launch.metrics_address
    try:
        start_exporter(launch.name or "", (host, port))
    except BaseException:
        listener.close()
        raise


def _announce(launch: ResolvedLaunch) -> None:
    options = launch.options
    logger.info(
        "serving %r as %r: %d envs on %d workers, seed %d. Attach with envloom.connect(%r).",
        launch.recipe.name, launch.name, options.num_envs, options.num_workers, options.seed,
        launch.name,
    )  # fmt: skip
