"""``envloom status``: this user's servers, and whether they answer."""

import json
from typing import Any

import click
from rich.console import Console
from rich.text import Text

from envloom.cli.common import servers
from envloom.cli.common.dashboard import duration, plain_table, print_signatures
from envloom.shared.text import one_line, printable


@click.command("status")
@click.argument("name", required=False, callback=servers.check_name)
@servers.seconds_option("--timeout", servers.ANSWER_SECONDS, "Seconds to wait for an answer.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list of the servers.")
def command(name: str | None, timeout: float, as_json: bool) -> None:
    """List your servers, or show the one called NAME with its panics.

    Exits 0 if there is a server and every one listed answers, and 1 otherwise.
    """
    found = servers.survey(timeout) if name is None else [servers.probe(name, timeout)]
    if as_json:
        click.echo(json.dumps(found, indent=1))
    elif not found:
        click.echo("No server is running. Start one with `envloom serve`.")
    else:
        _print_servers(found)
        if name is not None:
            print_signatures(found[0].get("signatures", []))
    if not found or any(server["state"] != "ok" for server in found):
        raise SystemExit(1)


def _print_servers(found: list[dict[str, Any]]) -> None:
    table = plain_table("name", "state", ">pid", "env", ">envs", ">workers", ">learners", ">steps",
                        ">panics", ">up")  # fmt: skip
    for server in found:
        healthy = server["state"] == "ok"
        cells = [Text(server["name"]), Text(server["state"], "green" if healthy else "red")]
        cells.append(Text(str(server["pid"] or "")))
        if healthy:
            counts = [server["num_envs"], server["num_workers"], len(server["learners"])]
            counts += [server["env_steps"], server["panics"]]
            cells.append(Text(one_line(server["env"], 60)))
            cells += [Text(f"{count:,}") for count in counts]
            cells.append(Text(duration(server["uptime_seconds"])))
        table.add_row(*cells)
    Console(width=1000).print(table)  # a name cut short could not be passed to `stop`
    for server in found:
        if "problem" in server:
            click.echo(printable(server["problem"]))
