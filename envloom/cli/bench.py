"""``envloom bench``: the standard workloads beside the peers, or the settings for one env."""

import dataclasses
import importlib.util
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from envloom.bench.contestants import ENTRANTS, PEERS
from envloom.bench.driver import in_fresh_process
from envloom.bench.machine import this_machine
from envloom.bench.natives import native_versions
from envloom.bench.results import Results, caption, format_rate, format_ratio, markdown_of
from envloom.bench.suite import Result, run_workload
from envloom.bench.timing import PLAY_SECONDS, ROUNDS, ContestantFailed
from envloom.bench.tuning import Run, make_call, plan, recommend, tune
from envloom.bench.workloads import WORKLOADS, Workload
from envloom.cli.common.outputs import writing
from envloom.cli.common.progress import live_progress
from envloom.shared.file_writer import check_writable, write_file
from envloom.shared.system import usable_cores
from envloom.shared.text import one_line, printable

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_OUTPUT = click.Path(dir_okay=False, writable=True, readable=False, path_type=Path)


@click.command("bench")
@click.argument("env", required=False)
@click.option(
    "--workload",
    "workloads",
    multiple=True,
    type=click.Choice(list(WORKLOADS)),
    help="Repeatable. [default: all whose envs are installed]",
)
@click.option(
    "--peer",
    "peers",
    multiple=True,
    type=click.Choice([*PEERS, "none"]),
    help="Who runs beside envloom. Repeatable. [default: all]",
)
@click.option(
    "--turns",
    "rounds",
    type=click.IntRange(min=1),
    default=ROUNDS,
    show_default=True,
    help="Turns of 150 ms for each contestant.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of tables.")
@click.option("--markdown", type=_OUTPUT, help="Also write the table here, as Markdown.")
@click.option("--plot", type=_OUTPUT, help="Also draw it here: .png, .svg or .pdf.")
@click.option("--num-envs", type=click.IntRange(min=1), help="With ENV. [default: 8 per core]")
@click.option("--env-kwargs", metavar="JSON", help="With ENV: its constructor's arguments.")
@click.option(
    "--wrapper", "wrappers", multiple=True, metavar="MODULE:NAME", help="With ENV. Repeatable."
)
@click.option(
    "--policy-ms",
    type=click.FloatRange(0, 10_000),
    help="With ENV: how long your policy takes to answer a batch, as on a GPU. [default: 0]",
)
def command(
    env: str | None,
    workloads: tuple[str, ...],
    peers: tuple[str, ...],
    rounds: int,
    as_json: bool,
    markdown: Path | None,
    plot: Path | None,
    num_envs: int | None,
    env_kwargs: str | None,
    wrappers: tuple[str, ...],
    policy_ms: float | None,
) -> None:
    """Measure envloom against the machine's limit and other vector envs.

    The limit is the same envs in bare loops, one process per core. The polling baseline puts those
    loops behind a barrier, and does nothing else. All contestants stay alive and take short turns,
    so that a drift in the machine's speed cancels out.

    With ENV, a Gymnasium id or "module:callable", try worker counts, batch sizes, groups and native
    versions of that env instead, and print the make call to use. Up to four pools of it are alive
    at once.
    """
    if env is None:
        given = {
            "--num-envs": num_envs,
            "--env-kwargs": env_kwargs,
            "--wrapper": wrappers,
            "--policy-ms": policy_ms,
        }
        _refuse(given, "needs ENV, as in: envloom bench CartPole-v1 --num-envs 64")
        _check_outputs(markdown, plot)
        run = _compare(_choose_workloads(workloads), _choose_peers(peers), rounds, as_json)
        _save(run, markdown, plot)
        if any(x.status == "failed" for each in run.results for x in each.outcomes.values()):
            raise SystemExit(1)
        return
    if env in WORKLOADS:
        raise click.UsageError(f"{env} is a workload; use: envloom bench --workload {env}")
    _refuse(
        {"--workload": workloads, "--peer": peers, "--markdown": markdown, "--plot": plot},
        "is for the standard workloads; leave out ENV",
    )
    if policy_ms != policy_ms:
        raise click.UsageError("--policy-ms expects a number of milliseconds; got nan")
    num_envs = num_envs or 8 * usable_cores()
    workload = Workload(env, env, num_envs, wrappers, _parse_env_kwargs(env_kwargs))
    _tune(workload, (policy_ms or 0) / 1000, rounds, as_json)


def _refuse(options: Mapping[str, object], reason: str) -> None:
    for flag, value in options.items():
        if value not in (None, ()):
            raise click.UsageError(f"{flag} {reason}")


def _check_outputs(markdown: Path | None, plot: Path | None) -> None:
    """Fail now, and not after minutes of measuring."""
    for path in filter(None, (markdown, plot)):
        try:
            check_writable(path)
        except OSError as error:
            raise click.UsageError(printable(f"cannot write {path}: {error.strerror}")) from None
    if plot is None:
        return
    if plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise click.UsageError(
            f"--plot must end in {', '.join(_PLOT_SUFFIXES)}; got {printable(plot.name)}"
        )
    if importlib.util.find_spec("matplotlib") is None:
        raise click.UsageError("--plot needs matplotlib: pip install 'envloom[plot]'")


def _choose_workloads(names: Sequence[str]) -> list[Workload]:
    chosen = []
    for name in dict.fromkeys(names or WORKLOADS):
        workload = WORKLOADS[name]
        if workload.needs is None or workload.installed:
            chosen.append(workload)
            continue
        modules, extra = workload.needs
        advice = f"{name} needs {' and '.join(modules.split())}: pip install 'envloom[{extra}]'"
        if names:
            raise click.UsageError(advice)
        click.echo(f"Skipped: {advice}", err=True)
    return chosen


def _choose_peers(names: Sequence[str]) -> list[str]:
    if "none" in names and set(names) != {"none"}:
        raise click.UsageError("--peer none cannot be combined with other peers")
    return [name for name in PEERS if name in names or not names]


def _parse_env_kwargs(text: str | None) -> dict[str, Any]:
    try:
        kwargs = {} if text is None else json.loads(text)
    except (ValueError, RecursionError):
        kwargs = None
    if not isinstance(kwargs, dict):
        raise click.UsageError(
            f'--env-kwargs expects a JSON object such as {{"g": 9.81}}; got {one_line(text or "")}'
        )
    return kwargs


def _compare(
    workloads: Sequence[Workload], peers: Sequence[str], rounds: int, as_json: bool
) -> Results:
    stragglers = any(workload.waits for workload in workloads)
    names = ["envloom", *(["envloom-ready-first"] if stragglers else []), *peers]
    results = []
    for index, workload in enumerate(workloads, 1):
        with _measuring(f"{workload.name} ({index} of {len(workloads)})", rounds) as advance:
            results.append(run_workload(workload, names, rounds, on_round=advance))
        if not as_json:
            _print_result(results[-1])
        for name, outcome in results[-1].outcomes.items():
            if outcome.status == "failed":
                click.echo(
                    printable(f"{name} failed on {workload.name}: {outcome.detail}"), err=True
                )
    run = Results(this_machine(), rounds, PLAY_SECONDS, results)
    click.echo(json.dumps(dataclasses.asdict(run), indent=2) if as_json else caption(run))
    return run


def _save(run: Results, markdown: Path | None, plot: Path | None) -> None:
    if markdown:
        with writing(markdown):
            write_file(markdown, [markdown_of(run).encode()], private=False)
    if plot:
        from envloom.bench.plot import save_plot

        with writing(plot):
            save_plot(run, plot)


def _print_result(result: Result) -> None:
    rows = [("limit", "1.00", format_rate(result.limit_steps_per_second), "bare loops")]
    for name, outcome in result.outcomes.items():
        score = outcome.score
        share = format_ratio(score) if score else outcome.status
        rate = format_rate(score.steps_per_second) if score else ""
        rows.append((ENTRANTS[name].title, share, rate, outcome.detail.partition("\n")[0]))
    _print_table((result.workload, "of the limit", "steps/s", "settings"), rows)
    if result.over_baseline:
        click.echo(f"  envloom over the polling baseline: {format_ratio(result.over_baseline)}")


def _tune(workload: Workload, policy_seconds: float, rounds: int, as_json: bool) -> None:
    races = plan(workload.num_envs, usable_cores())
    with _measuring(workload.env, 1):
        natives = in_fresh_process(partial(native_versions, workload))
    runnable = [version for version in natives if version.can_run]
    with _measuring(workload.env, rounds * max(len(races) + len(runnable), 1)) as advance:
        runs = tune(workload, races, runnable, policy_seconds, rounds, advance)
    advice = recommend(runs)
    stepping, in_turns, native, best = (
        run and make_call(workload, run) for run in (*advice, advice.best)
    )
    if as_json:
        found = {
            "trials": [dataclasses.asdict(run) for run in runs],
            "natives": [dataclasses.asdict(version) for version in natives],
            "make": stepping,
            "make_ready_first": in_turns,
            "make_native": native,
            "make_best": best,
        }
        click.echo(json.dumps(found, indent=2))
        return
    rows = [
        (
            _settings(run),
            format_ratio(run.score) if run.score else f"failed: {run.error}",
            format_rate(run.score.steps_per_second) if run.score else "",
        )
        for run in runs
    ]
    _print_table((f"{workload.num_envs} envs", "against the defaults", "steps/s"), rows)
    for version in natives:
        click.echo(printable(f"{version.title} {version.comparison}."))
    for words, call in (
        ("For pool.step, use", stepping),
        ("Faster still, with pool.send and pool.recv", in_turns),
        ("Fastest, with a native version", native),
    ):
        if call:
            click.echo(f"{words}:\n  {printable(call)}")


def _settings(run: Run) -> str:
    words = [f"{key}={value}" for key, value in run.options.items()]
    return ", ".join([run.native.title, *words] if run.native else words) or "defaults"


@contextmanager
def _measuring(title: str, rounds: int) -> Iterator[Callable[[], None]]:
    """Show progress, and turn the failure of a race's reference into a plain error."""
    done = itertools.count(1)
    # Redrawn between rounds only: a refresh thread would take time from whoever is playing.
    with live_progress(title, background=False) as show:
        try:
            yield lambda: show(next(done) / rounds, "")
        except ContestantFailed as error:
            raise click.ClickException(printable(f"could not run {title}: {error}")) from None


def _print_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*headers, box=box.SIMPLE_HEAD)
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(*(Text(one_line(cell)) for cell in row))
    Console().print(table)
