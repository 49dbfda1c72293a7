"""``envloom clean``: remove old runs' reports from the default folder."""

import math

import click

from envloom.diagnosis.old_runs import Run, old_runs, remove, runs_in
from envloom.shared.errors import Refused
from envloom.shared.faults.panic_log import reports_folder
from envloom.shared.text import printable

_KEPT = 10


@click.command("clean")
@click.option(
    "--older-than",
    "days",
    type=click.FloatRange(min=0),
    metavar="DAYS",
    help="Only runs whose last report is older than this.",
)
@click.option("--keep", type=click.IntRange(min=0), metavar="N", help="Spare the newest N runs.")
@click.option("--dry-run", is_flag=True, help="Say what would go, and remove nothing.")
def command(days: float | None, keep: int | None, dry_run: bool) -> None:
    """Remove old runs' reports from the user's report folder.

    With neither --older-than nor --keep, it keeps the newest 10 runs. It spares a live server's
    folder and every file that is not a report, and follows no link.
    """
    if days is not None and math.isnan(days):
        raise click.BadParameter("expected a number of days", param_hint="--older-than")
    if keep is None:
        keep = _KEPT if days is None else 0
    root = reports_folder()
    try:
        runs, problems = runs_in(root) if root.exists() else ([], [])
    except OSError as error:
        raise Refused(f"cannot read {root}: {error.strerror}") from None
    verb, removed = "Would remove" if dry_run else "Removed", []
    for run in old_runs(runs, days=days or 0, keep=keep):
        try:
            if not dry_run:
                remove(run)
        except OSError as error:
            problems.append(f"cannot remove {run.folder}: {error.strerror}")
        else:
            removed.append(run)
            click.echo(f"{run.folder.name}: {_amount([run])}")
    kept = [run for run in runs if run not in removed]
    click.echo(printable(f"{verb} {len(removed):,} run(s) from {root}: {_amount(removed)}."))
    live = sum(run.is_live for run in kept)
    click.echo(f"That leaves {len(kept):,} run(s), {live:,} of them live: {_amount(kept)}.")
    if problems:
        raise Refused("\n".join(problems))


def _amount(runs: list[Run]) -> str:
    sizes = [size for run in runs for size in run.reports.values()]
    return f"{len(sizes):,} report(s), {sum(sizes) / 2**20:,.1f} MiB"
