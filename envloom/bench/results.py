"""A run of the standard workloads, as data and as Markdown."""

from collections import defaultdict
from dataclasses import dataclass

from envloom.bench.contestants import ENTRANTS
from envloom.bench.machine import Machine
from envloom.bench.suite import Outcome, Result
from envloom.bench.timing import Score
from envloom.shared.text import one_line


@dataclass(frozen=True)
class Results:
    """``dataclasses.asdict`` of this is what ``envloom bench --json`` prints, names and all."""

    machine: Machine
    turns: int
    turn_seconds: float
    results: list[Result]

    @property
    def entrants(self) -> list[str]:
        return list(self.results[0].outcomes)


def format_rate(steps_per_second: float) -> str:
    for scale, suffix in ((1e6, "M"), (1e3, "k")):
        if steps_per_second >= 0.9995 * scale:
            return f"{steps_per_second / scale:.3g}{suffix}"
    return f"{steps_per_second:.3g}"


def format_ratio(score: Score) -> str:
    low, high = score.quartiles
    return f"{score.ratio:.2f} ({low:.2f} to {high:.2f})"


def caption(run: Results) -> str:
    machine = run.machine
    packages = "".join(f", {name} {version}" for name, version in machine.packages.items())
    return (
        f"Median of {run.turns} turns of {run.turn_seconds * 1000:.0f} ms, each beside a "
        "turn of the limit: the same envs in bare loops, with no copying and no barrier. "
        f"{machine.cpu}, {machine.cores} cores, {machine.system}, "
        f"Python {machine.python}{packages}."
    )


def markdown_of(run: Results) -> str:
    """One table of ratios and rates, then the settings and the reasons for its gaps."""
    titles = [ENTRANTS[name].title for name in run.entrants]
    rows = [["workload", "limit", *titles], ["---"] * (len(titles) + 2)]
    for result in run.results:
        limit = f"{format_rate(result.limit_steps_per_second)}/s"
        rows.append([f"`{result.workload}`", limit, *map(_cell, result.outcomes.values())])
    if any(result.over_baseline for result in run.results):
        ratios = [
            format_ratio(x.over_baseline) if x.over_baseline else "not run" for x in run.results
        ]
        for row, cell in zip(rows, ["envloom over the baseline", "---", *ratios], strict=True):
            row.insert(3, cell)
    lines = [f"| {' | '.join(row)} |" for row in rows]
    lines += [
        "",
        f"A contestant's cell is its share of the limit, its quartiles, and env steps per second. "
        f"{caption(run)}",
        "",
        "| contestant | settings, or why there is no figure |",
        "| --- | --- |",
    ]
    lines += [f"| {ENTRANTS[name].title} | {_settings(run, name)} |" for name in run.entrants]
    return "\n".join(lines) + "\n"


def _cell(outcome: Outcome) -> str:
    if outcome.score is None:
        return outcome.status
    return f"{format_ratio(outcome.score)}<br>{format_rate(outcome.score.steps_per_second)}/s"


def _settings(run: Results, name: str) -> str:
    workloads = defaultdict(list)
    for result in run.results:
        detail = one_line(result.outcomes[name].detail.partition("\n")[0]).replace("|", "\\|")
        workloads[detail].append(f"`{result.workload}`")
    usual = max(workloads, key=lambda detail: len(workloads[detail]))
    others = [f"{', '.join(at)}: {detail}" for detail, at in workloads.items() if detail != usual]
    return "<br>".join([*others, f"the rest: {usual}" if others else usual])
