"""How ``envloom top`` draws a view. Every cell is ``Text``, so users' words are never markup."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import click
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from envloom.client.core.watcher import SlowEnv, View
from envloom.shared.protocol.stats import (
    LeaseStats,
    SignatureSummary,
    Stats,
    TaskStats,
    WorkerStats,
    env_span,
)
from envloom.shared.text import one_line

HISTORY = 30  # rates in the sparkline
_LEVELS = "▁▂▃▄▅▆▇█"
_BAR = 16
_FIXED_LINES = 12  # the summary, and each table's heading with the gap above it
_SHOWN_SIGNATURES = 20

Row = TypeVar("Row")


def dashboard(view: View, rates: Sequence[float] = (), height: int | None = None) -> RenderableType:
    """``view`` is from ``Watcher.watch``. To fit ``height``, the least busy rows are left out."""
    workers = view["workers"]
    groups = sorted(view["signatures"], key=lambda group: -group["count"])
    parts = [_summary(view, rates)]
    tasks = list(view["tasks"].items()) if len(view["tasks"]) > 1 else []
    worker_rows, group_rows, task_rows = len(workers), len(groups), len(tasks)
    leases, lease_rows = view["leases"], len(view["leases"])
    if height is not None:
        room = height - _FIXED_LINES - len(view["slowest_envs"]) - 2 * bool(tasks)
        room -= bool(view["seats"])
        lease_rows = min(lease_rows, max(room // 3, 2))
        room -= lease_rows + 2 * bool(leases)
        task_rows = min(task_rows, max(room // 3, 2))
        room = max(room - task_rows, 4)
        group_rows = min(group_rows, max(room - worker_rows, room // 3, 2))
        worker_rows = min(worker_rows, room - group_rows)
    if worker_rows < len(workers):
        workers = sorted(workers, key=lambda worker: -worker["load"])
    parts += _section(_leases, leases, lease_rows, "learners")
    parts += _section(_tasks, tasks, task_rows, "tasks")
    parts += _section(_workers, workers, worker_rows, "workers")
    parts += _section(_slowest, view["slowest_envs"], len(view["slowest_envs"]), "envs")
    parts += _section(_panics, groups, group_rows, "signatures")
    return Group(*parts)


def plain_table(*headings: str) -> Table:
    """A plain table. A heading that starts with ">" has its column set to the right."""
    table = Table(box=None, pad_edge=False, header_style="bold cyan")
    for heading in headings:
        right = heading.startswith(">")
        table.add_column(heading.lstrip(">"), justify="right" if right else "left", no_wrap=True)
    return table


def print_signatures(groups: list[SignatureSummary]) -> None:
    """The most frequent, each with its replay command."""
    for group in sorted(groups, key=lambda group: -group["count"])[:_SHOWN_SIGNATURES]:
        message = one_line(group["message"])
        click.echo(f"\n{group['count']:,} x {group['status']} {group['signature']}: {message}")
        if group["replay"]:
            click.echo(f"  {group['replay']}")
    if len(groups) > _SHOWN_SIGNATURES:
        click.echo(f"\n--json lists all {len(groups):,} signatures.")


def duration(seconds: float | None) -> str:
    """A time from microseconds to days, in the unit that suits it."""
    if seconds is None:
        return "-"
    units = ((86_400, "d"), (3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms"), (1e-6, "us"))
    size, unit = next((each for each in units if seconds >= each[0]), units[-1])
    return f"{seconds / size:.{1 if seconds / size < 100 else 0}f} {unit}"


def _section(
    draw: Callable[[list[Row]], Table], rows: list[Row], room: int, noun: str
) -> list[RenderableType]:
    if not rows:
        return []
    if len(rows) <= room:
        return [Text(), draw(rows)]
    more = Text(f"and {len(rows) - room + 1:,} more {noun}", "dim")
    return [Text(), draw(rows[: room - 1]), more]


def _summary(view: View, rates: Sequence[float]) -> RenderableType:
    learners = len(view["learners"])
    speed = Text.assemble((f"{view['steps_per_second']:,.0f}", "bold green"), " steps/s  ")
    speed.append(_sparkline(rates), "green")
    speed.append(f"{view['env_steps']:,} in all")
    faults = Text.assemble(
        (f"{view['panics']:,} contained", "bold red" if view["panics"] else ""),
        f", {_count(view['restarts'], 'worker restart')}, {_count(view['recycles'], 'recycle')}, "
        f"{_count(view['collateral'], 'other episode')} lost",
    )
    lines = {
        view["name"]: Text(
            f"{one_line(view['env'], 60)}, {_count(view['num_envs'], 'env')} on "
            f"{_count(view['num_workers'], 'worker')}, {_count(learners, 'learner')}, "
            f"up {duration(view['uptime_seconds'])}"
        ),
        "speed": speed,
        "bottleneck": _bottleneck(view),
        "episodes": Text(_episodes(view)),
        **({"seats": Text(seat_returns(view))} if view["seats"] else {}),
        "faults": faults,
    }
    width = max(map(len, lines)) + 2
    labelled = (((label.ljust(width), "bold cyan"), text) for label, text in lines.items())
    return Group(*(Text.assemble(*parts, no_wrap=True, overflow="ellipsis") for parts in labelled))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _sparkline(rates: Sequence[float]) -> str:
    peak, top = max(rates, default=0), len(_LEVELS) - 1
    if peak <= 0:
        return ""
    return "".join(_LEVELS[round(max(rate, 0) / peak * top)] for rate in rates) + "  "


def _bottleneck(view: View) -> Text:
    if view["bottleneck"] is None:
        return Text("none: no learner is attached")
    side = {"envs": "the envs", "learner": "the learner", "both": "both"}[view["bottleneck"]]
    share = view["env_share"]
    detail = f": {share:.0%} of the time in the envs, {1 - share:.0%} waiting for actions"
    return Text.assemble((side, "bold yellow"), detail)


def _episodes(view: View) -> str:
    text = f"{view['episodes']:,}"
    if view["episodes"]:
        text += f", mean return {view['mean_return']:,.2f}"
    if view["recent_return"] is not None:
        text += f"; lately {view['recent_return']:,.2f} in {view['recent_length']:,.0f} steps"
    return text


def seat_returns(stats: Stats) -> str:
    """Each seat's mean return in a turn-based game, in order."""
    every, lately = zip(*map(_means, stats["seats"]), strict=True)
    return f"mean return {' / '.join(map(str, every))}; lately {' / '.join(map(str, lately))}"


def _tasks(tasks: list[tuple[str, TaskStats]]) -> Table:
    table = plain_table("task", ">envs", ">episodes", ">mean return", ">lately")
    for name, task in tasks:
        table.add_row(
            Text(one_line(name, 40)),
            *(Text(f"{count:,}") for count in (task["num_envs"], task["episodes"])),
            *_means(task),
        )
    return table


def _leases(leases: list[LeaseStats]) -> Table:
    counts = ">steps/s", ">steps", ">episodes", ">panics"
    table = plain_table(">learner", ">envs", *counts, ">mean return", ">lately")
    for x in leases:
        numbers = x["steps_per_second"], x["env_steps"], x["episodes"], x["panics"]
        who = Text(str(x["learner"] or "-")), Text(env_span(x))
        table.add_row(*who, *(Text(f"{number:,.0f}") for number in numbers), *_means(x))
    return table


def _means(row: TaskStats | LeaseStats) -> list[Text]:
    means = row["mean_return"], row["recent_return"]
    return [Text("-" if mean is None else f"{mean:,.2f}") for mean in means]


def _workers(workers: list[WorkerStats]) -> Table:
    table = plain_table(">worker", ">pid", ">envs", "load", ">memory", ">step p50", ">p90", ">p99")
    for worker in workers:
        table.add_row(
            *(Text(str(worker[key])) for key in ("worker", "pid", "num_envs")),
            _bar(worker["load"], "green"),
            Text(f"{worker['memory_bytes'] / 1e6:,.0f} MB"),
            *(Text(duration(seconds)) for seconds in worker["step_seconds"].values()),
        )
    return table


def _slowest(envs: list[SlowEnv]) -> Table:
    table = plain_table(">slowest env", ">worker", "its worker's time", ">per step")
    for env in envs:
        ids = Text(str(env["env_id"])), Text(str(env["worker"]))
        table.add_row(*ids, _bar(env["share"], "yellow"), Text(duration(env["seconds_per_step"])))
    return table


def _panics(groups: list[SignatureSummary]) -> Table:
    table = plain_table(">panics", "signature", "status", ">last seen")
    table.add_column("message", no_wrap=True, ratio=1)  # the one that gives way
    table.expand = True
    for group in groups:
        bug = Text(group["signature"]), Text(group["status"], "red")
        seen = Text(f"{duration(max(time.time() - group['last_time'], 0))} ago")
        table.add_row(Text(f"{group['count']:,}"), *bug, seen, Text(one_line(group["message"])))
    return table


def _bar(share: float, colour: str) -> Text:
    filled = round(share * _BAR)
    return Text.assemble(("█" * filled, colour), ("·" * (_BAR - filled), "dim"), f" {share:4.0%}")
