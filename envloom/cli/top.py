"""``envloom top``: a live view of one server."""

import contextlib
import json
from collections import deque

import click
from rich.console import Console
from rich.live import Live

from envloom.cli.common import servers
from envloom.cli.common.dashboard import HISTORY, dashboard
from envloom.client.core.watcher import Watcher
from envloom.shared.errors import Refused, ServerGone
from envloom.shared.text import printable


@click.command("top")
@click.argument("name", required=False, callback=servers.check_name)
@servers.seconds_option("--interval", 1.0, "Seconds of sampling before each view.")
@click.option("--once", is_flag=True, help="Print one view and exit, as when not on a terminal.")
@click.option("--json", "as_json", is_flag=True, help="Print one view as JSON and exit.")
def command(name: str | None, interval: float, once: bool, as_json: bool) -> None:
    """Watch a server: its speed, bottleneck, workers, slowest envs, returns and panics.

    NAME may be left out if you have one server. Ctrl-C quits.
    """
    name = name or _only_server()
    console = Console()
    try:
        with Watcher(name, servers.ANSWER_SECONDS) as watcher:
            if as_json:
                click.echo(json.dumps(watcher.watch(interval), indent=1))
            elif once or not console.is_terminal or console.is_dumb_terminal:
                console.print(dashboard(watcher.watch(interval)))
            else:
                with contextlib.suppress(KeyboardInterrupt):
                    _follow(watcher, interval, console)
    except TimeoutError:
        raise ServerGone(servers.silence(name, servers.ANSWER_SECONDS)) from None


def _only_server() -> str:
    found = servers.survey(servers.ANSWER_SECONDS)
    names = [server["name"] for server in found if server["state"] != "stale"]
    if not names:
        raise ServerGone("no server is running. Start one with `envloom serve`.")
    if len(names) > 1:
        raise Refused(f"several servers are running. Name one of: {', '.join(names)}")
    return names[0]


def _follow(watcher: Watcher, interval: float, console: Console) -> None:
    """Draw until the server ends, and leave its last view on the terminal."""
    view = watcher.watch(min(interval, 0.25))
    rates: deque[float] = deque(maxlen=HISTORY)
    try:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            while True:
                rates.append(view["steps_per_second"])
                live.update(dashboard(view, rates, console.height), refresh=True)
                view = watcher.watch(interval)
    except ServerGone as error:
        console.print(dashboard(view, rates))
        click.echo(f"\n{printable(str(error))}")
