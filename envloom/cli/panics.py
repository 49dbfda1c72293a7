"""``envloom panics``: list faults by signature, from a live server or from reports."""

import json
import os
import time
from pathlib import Path

import click

from envloom.diagnosis.panic_groups import PanicGroup, groups_of_reports, groups_of_server
from envloom.shared.errors import Refused
from envloom.shared.faults.panic import NO_ENV, panic_to_plain
from envloom.shared.faults.panic_log import reports_folder
from envloom.shared.options import suggestion
from envloom.shared.protocol.endpoints import server_names
from envloom.shared.text import one_line, printable

_ENVS_SHOWN = 8


@click.command("panics")
@click.argument("source", required=False)
@click.option("--traceback", "stacks", is_flag=True, help="Show each bug's latest stack.")
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
def command(source: str | None, stacks: bool, as_json: bool) -> None:
    """List faults by signature, the most frequent first.

    SOURCE is a live server's name, a report, or a folder that is searched at every depth. The
    default is the user's report folder. This runs none of the reports' code.
    """
    problems: list[str] = []
    live = source is not None and source in server_names()
    if source is None:
        source = str(reports_folder())
        groups, problems = groups_of_reports(Path(source)) if os.path.exists(source) else ([], [])
    elif live:
        groups = groups_of_server(source)
    elif os.path.lexists(source):
        groups, problems = groups_of_reports(Path(source))
    else:
        hint = suggestion(source, server_names())
        raise Refused(f"no server, report or folder is named {source!r}.{hint}")

    for problem in problems:
        click.echo(printable(f"Skipped: {problem}"), err=True)
    total = sum(group.count for group in groups)
    if as_json:
        listing = {"source": source, "total": total, "signatures": list(map(_plain, groups))}
        click.echo(json.dumps({**listing, "skipped": problems}, indent=1))
        return
    place = f"panic(s) on server {source}" if live else f"report(s) in {source}"
    click.echo(printable(f"{total:,} {place}, {len(groups):,} signature(s)"))
    for group in groups:
        click.echo("\n" + _describe(group, stacks=stacks))


def _env_ids(group: PanicGroup) -> list[int]:
    return sorted({panic.env_id for panic in group.panics} - {NO_ENV})


def _plain(group: PanicGroup) -> dict[str, object]:
    latest = group.panics[-1]
    return {
        "signature": latest.signature,
        "count": group.count,
        "status": latest.code.name,
        "message": latest.message,
        "env_ids": _env_ids(group),
        "replay": group.replay,
        "cannot_replay": group.cannot_replay,
        "reports": [str(panic.report_path) for panic in group.panics if panic.report_path],
        "latest": panic_to_plain(latest),
    }


def _describe(group: PanicGroup, *, stacks: bool) -> str:
    latest, envs = group.panics[-1], _env_ids(group)
    listed = ", ".join(map(str, envs[:_ENVS_SHOWN])) + (", ..." if envs[_ENVS_SHOWN:] else "")
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(latest.time))
    lines = [
        f"{group.count:,} x {latest.code.name}: {one_line(latest.message)}",
        f"signature {one_line(latest.signature)}, stage {one_line(latest.stage)}, "
        f"envs {listed or 'none'}, last at {when}",
    ]
    if stacks:
        lines += printable(latest.traceback).splitlines()
    if group.replay:
        lines.append(group.replay)
    elif group.cannot_replay:
        lines.append(f"cannot be replayed: {one_line(group.cannot_replay)}")
    return "\n  ".join(lines)
