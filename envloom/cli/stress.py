"""``envloom stress``: put a pool through faults of every kind, and check all that it returns."""

import dataclasses
import json
import logging
import secrets
import shutil
import tempfile
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from envloom.cli.common.progress import live_progress
from envloom.shared.options import Options
from envloom.shared.text import printable
from envloom.stress.run import MAX_ENVS, Outcome, Plan, run_stress
from envloom.stress.setups import KINDS, kinds_for

_STAGES = ("step", "reset", "call", "capture", "build", "restore", "policy", "idle")


@click.command("stress", context_settings={"show_default": True})
@click.option("--faults", type=click.IntRange(1, 10**7), default=300, help="Stop after this many.")
@click.option("--seed", type=int, help="Of the envs, actions and signals. Default: a new one.")
@click.option("--num-envs", type=click.IntRange(1, MAX_ENVS), default=16, help="How many envs.")
@click.option("--num-workers", type=int, default=3, help="Worker processes.")
@click.option("--kind", type=click.Choice(list(KINDS)), help="Of shard. Default: each in turn.")
@click.option("--standby/--no-standby", default=None, help="Default: each in turn.")
@click.option("--autoreset", help="same_step, next_step or disabled. Default: each in turn.")
@click.option("--seeding", help="stream or episode. Default: either.")
@click.option("--batch-size", type=int, help="Step ready-first, with batches of this many envs.")
@click.option(
    "--timeout",
    type=click.FloatRange(0.01, 3600),
    default=Plan.timeout,
    help="Seconds for a step or reset. Each hang and each stop costs this long.",
)
@click.option(
    "--signal-interval",
    type=click.FloatRange(0, 3600),
    default=Plan.signal_interval,
    help="Mean seconds between signals; 0 sends none.",
)
@click.option("--replay/--no-replay", default=True, help="Then replay a sample of reports.")
@click.option("--report-dir", type=click.Path(file_okay=False), help="Keep the reports here.")
@click.option("--json", "as_json", is_flag=True, help="Print the outcome as JSON.")
def command(
    faults: int,
    timeout: float,
    signal_interval: float,
    replay: bool,
    as_json: bool,
    kind: str | None,
    **pool: Any,
) -> None:
    """Run pools under seeded faults, and check every row against a fault-free reference.

    Envs raise, crash, hang and return bad values, while workers, standbys and the template are
    killed and stopped.
    Exits 1 if a row is wrong, a fault is lost or doubled, an env's step takes effect twice or its
    file is damaged, the pool hangs or leaks, or a report does not replay.
    """
    if pool["seed"] is None:
        pool["seed"] = secrets.randbits(32)
    pool = {name: value for name, value in pool.items() if value is not None}
    try:
        Options.of(pool)
        kinds_for(kind, pool)
    except (TypeError, ValueError) as error:
        raise click.UsageError(printable(str(error))) from None
    scratch = None if pool.get("report_dir") else tempfile.mkdtemp(prefix="envloom-stress-")
    pool["report_dir"] = scratch or pool["report_dir"]
    logger = logging.getLogger("envloom")  # the faults are meant, so its warnings are noise
    outcome, level = None, logger.level
    logger.setLevel(logging.ERROR)
    try:
        with live_progress("stress") as show:
            outcome = run_stress(
                Plan(faults, pool, timeout, signal_interval or None, replay, kind=kind),
                lambda what, done, of: show(min(done / of, 1), f"{done:,} of {of:,} {what}"),
            )
    finally:
        logger.setLevel(level)
        if scratch and not (outcome and outcome.problems):
            shutil.rmtree(scratch)
    if as_json:
        document = {"passed": not outcome.problems, **dataclasses.asdict(outcome)}
        click.echo(json.dumps(document, indent=1))
    else:
        _print_outcome(outcome)
    if outcome.problems:
        click.echo(printable(f"The run's reports are in {pool['report_dir']}"), err=True)
        raise SystemExit(1)


def _print_outcome(outcome: Outcome) -> None:
    table = Table("fault", box=None, pad_edge=False)
    for stage in _STAGES:
        table.add_column(stage, justify="right")
    for kind, counts in outcome.by_kind.items():
        table.add_row(kind, *(f"{counts[x]:,}" if x in counts else "" for x in _STAGES))
    Console().print(table)
    click.echo(
        f"\nseed {outcome.seed}: {outcome.faults:,} faults, {outcome.worker_deaths:,} of them "
        f"worker deaths, and {outcome.rows:,} rows checked in {outcome.play_seconds:.0f} s, "
        f"over {len(outcome.setups)} pools, with {outcome.subsets:,} steps of subsets, "
        f"{outcome.rollouts:,} rollouts, {outcome.saves:,} saves, {outcome.loads:,} loads and "
        f"{outcome.branches:,} branches"
    )
    if outcome.replayed:
        click.echo(
            f"{outcome.recurred:,} of {outcome.replayed:,} reports replayed with the same "
            f"fingerprint in {outcome.replay_seconds:.0f} s"
        )
    for problem in outcome.problems:
        click.echo(f"FAILED: {printable(problem)}")
    if not outcome.problems:
        click.echo(
            "passed: no hang, wrong row or harm, each fault reported once, nothing left behind"
        )
