"""``envloom serve``: become the coordinator of a named pool."""

import dataclasses
import os
from typing import Any

import click

from envloom.cli.common.checkpoint_flags import checkpoint_of, checkpoint_options
from envloom.cli.common.pool_flags import launch_of, pool_arguments, pool_options
from envloom.cli.common.servers import check_name
from envloom.shared.protocol.launch import server_command, server_environment


@click.command("serve")
@click.option("--name", default="default", show_default=True, help="What learners connect to.")
@click.option("--metrics-port", type=click.IntRange(0, 65535), help="Serve Prometheus metrics.")
@click.option("--metrics-host", default="127.0.0.1", show_default=True, help="Where to bind them.")
@click.option("--log-format", type=click.Choice(["text", "json"]), default="text")
@checkpoint_options
@pool_options()
def command(**flags: Any) -> None:
    """Serve ENV under a name, until stopped. Learners attach with envloom.connect(NAME)."""
    arguments = pool_arguments(flags)
    name = check_name(click.get_current_context(), None, arguments["name"])
    port = arguments["metrics_port"]
    checkpoint, every = checkpoint_of(arguments)
    launch = dataclasses.replace(
        launch_of(arguments),
        name=name,
        checkpoint=checkpoint,
        checkpoint_every=every,
        log_format=arguments["log_format"],
        metrics_address=None if port is None else (arguments["metrics_host"], port),
    )
    try:
        launch.options.refuse_inheriting("A served pool")
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    # The same fresh interpreter as behind `make`, but with this process's id and terminal.
    launch_file = launch.write()
    os.set_inheritable(launch_file, True)
    program = server_command(launch_file)
    os.execve(program[0], program, server_environment())
