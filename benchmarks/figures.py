"""What the scripts share: their options, one way to race, and their output."""

import argparse
import dataclasses
import statistics
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

import psutil
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from usage import cpu_seconds, descendants

from envloom.bench.busy import busy_process
from envloom.bench.driver import Build, Driver
from envloom.bench.results import format_rate, format_ratio
from envloom.bench.timing import PLAY_SECONDS, ROUNDS, ContestantFailed, Score, race
from envloom.bench.workloads import WORKLOADS, Workload

#: The options that turn the standbys off.
NO_STANDBY = {"standby": False}

_REST_SECONDS = 0.2
_MOST_AT_REST = 0.1


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def race_parser(
    description: str | None, workloads: Iterable[str] = (), rounds: int = ROUNDS
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--rounds", "--turns", type=positive, default=rounds, help="default: %(default)s"
    )
    if choices := list(workloads):
        parser.add_argument(
            "-w",
            "--workload",
            action="extend",
            nargs="+",
            choices=choices,
            metavar="NAME",
            help=f"any of: {', '.join(choices)}",
        )
    return parser


def installed(names: Iterable[str]) -> list[Workload]:
    """The workloads that can run here; the others are reported as missing."""
    found = []
    for name in names:
        if WORKLOADS[name].installed:
            found.append(WORKLOADS[name])
        else:
            print(f"{name}: missing")
    return found


def chosen(args: argparse.Namespace, usual: Iterable[str]) -> list[Workload]:
    return installed(args.workload or usual)


def resized(workload: Workload, num_envs: int | None) -> Workload:
    if num_envs is None:
        return workload
    name = workload.name.replace(str(workload.num_envs), str(num_envs))
    return dataclasses.replace(workload, name=name, num_envs=num_envs)


@dataclass(frozen=True)
class Checkout:
    """A contestant that runs on the envloom in ``folder``."""

    build: Build
    folder: Path


@dataclass(frozen=True)
class Lead:
    """What the subject of a race and one rival measured, round by round."""

    ours: Sequence[float]
    theirs: Sequence[float]

    @property
    def score(self) -> Score:
        return Score.of(self.ours, self.theirs)

    @property
    def cells(self) -> list[str]:
        """The median ratio with its quartiles, then both median rates."""
        rates = (format_rate(statistics.median(side)) for side in (self.ours, self.theirs))
        return [format_ratio(self.score), *rates]


def compare(
    subject: Build | Checkout,
    rivals: Sequence[Build | Checkout],
    rounds: int,
    seconds: float = PLAY_SECONDS,
    busy: bool = False,
) -> list[Lead]:
    """Give each rival ``rounds`` turns, each beside one of the subject's. All stay alive."""
    try:
        with ExitStack() as stack:
            drivers = [
                stack.enter_context(
                    Driver(x.build, x.folder) if isinstance(x, Checkout) else Driver(x)
                )
                for x in (subject, *rivals)
            ]
            for driver in drivers:
                driver.wait_built()
            plays = {str(place): driver.play for place, driver in enumerate(drivers[1:])}
            with busy_process() if busy else nullcontext():
                result = race(drivers[0].play, plays, rounds, seconds)
            if result.failures:
                raise ContestantFailed("\n".join(result.failures.values()))
            _check_at_rest(drivers)
    except ContestantFailed as error:
        raise SystemExit(str(error)) from None
    return [Lead(*reversed(list(zip(*pairs, strict=True)))) for pairs in result.samples.values()]


def _check_at_rest(drivers: Sequence[Driver]) -> None:
    """A contestant that computes between its turns slows the others, and so flatters itself."""

    def used() -> list[float]:
        return [cpu_seconds([psutil.Process(x.pid), *descendants(x.pid)]) for x in drivers]

    time.sleep(PLAY_SECONDS / 6)  # What a turn's lead-in would absorb.
    before = used()
    time.sleep(_REST_SECONDS)
    for place, (start, end) in enumerate(zip(before, used(), strict=True)):
        if (share := (end - start) / _REST_SECONDS) > _MOST_AT_REST:
            who = f"rival {place}" if place else "the subject"
            print(f"UNFAIR RACE: {who} takes {share:.0%} of a core at rest", file=sys.stderr)


def duel(reference: Build, contestant: Build, rounds: int) -> tuple[Score, float]:
    """The contestant's score against the reference, and the reference's own rate."""
    (lead,) = compare(contestant, [reference], rounds)
    return lead.score, statistics.median(lead.theirs)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*headers, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=200).print(table)


def show(what: str, measured: str, goal: str, met: bool) -> None:
    print(f"{what}: {measured}; goal: {goal}; {'met' if met else 'MISSED'}", flush=True)
