"""``envloom stop``: end a server in good order, and wait until it has gone."""

import contextlib
import os
import signal
import time

import click

from envloom.cli.common import servers
from envloom.client.core.connection import Connection
from envloom.shared import system
from envloom.shared.errors import EnvloomError, ServerGone
from envloom.shared.protocol import endpoints
from envloom.shared.protocol.channel import readable

_REQUEST_SECONDS = 2.0


@click.command("stop")
@click.argument("name", callback=servers.check_name)
@servers.seconds_option("--timeout", 90.0, "Seconds to wait for it to go.")
def command(name: str, timeout: float) -> None:
    """Stop the server called NAME. It finishes the step in flight and closes each env.

    Exits 0 once it has gone, and 1 if it is still there after the timeout.
    """
    deadline = time.monotonic() + timeout
    try:
        line = endpoints.dial(name)
    except ServerGone:
        if not servers.remove_if_stale(name):
            raise
        click.echo(f"Server {name!r} had died already. Its stale socket is now removed.")
        return
    with line:
        pid, _ = system.peer_of(line)
        death = system.watch_process(pid) if pid else None
        # Without a pidfd, the sign is this connection: the server writes to it only as it exits.
        ending = [line.fileno() if death is None else death]
        if not _ask_to_stop(name, min(timeout, _REQUEST_SECONDS)) and pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        gone = readable(ending, deadline - time.monotonic())
    if not gone:
        force = f" `kill -9 {pid}` ends it at once, without closing its envs." if pid else ""
        click.echo(f"Server {name!r} is still there after {timeout:g} s.{force}", err=True)
        raise SystemExit(1)
    click.echo(f"Stopped {name!r}.")


def _ask_to_stop(name: str, timeout: float) -> bool:
    """False if the server cannot be asked: it is starting, frozen, or of another release.

    Asking comes before a signal because it can be repeated, where a second signal cuts the step.
    """
    try:
        connection = Connection.to_named(name, "watcher", timeout)
    except (TimeoutError, EnvloomError):
        return False
    with connection, contextlib.suppress(TimeoutError, ServerGone):  # sent is as good as answered
        connection.stop(timeout)
    return True
