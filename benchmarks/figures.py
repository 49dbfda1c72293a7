"""What the one-figure scripts share: their options, a two-way race and their line of output."""

import argparse
from collections.abc import Callable, Iterable
from contextlib import nullcontext

from envloom.bench.driver import Build, Driver, wait_built
from envloom.bench.timing import ROUNDS, Score, race
from envloom.bench.workloads import WORKLOADS, Workload


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def race_parser(description: str | None, workloads: Iterable[str] = ()) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--turns", dest="rounds", type=positive, default=ROUNDS)
    if choices := list(workloads):
        parser.add_argument("--workload", action="append", choices=choices, help="repeatable")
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


def duel(reference: Build, contestant: Build, rounds: int) -> tuple[Score, float]:
    """The contestant's score against the reference, and the reference's own rate."""
    with Driver(reference) as first, Driver(contestant) as second:
        wait_built([first, second])
        result = race(first.play, {"contestant": second.play}, rounds)
    if result.failures:
        raise SystemExit(result.failures["contestant"])
    return result.scores["contestant"], result.reference_rate


def in_fresh_process(measure: Callable[[], float]) -> float:
    """Take a measurement that nothing imported or allocated earlier can touch."""
    with Driver(lambda: nullcontext(lambda seconds: measure())) as driver:
        return driver.play(0)


def show(what: str, measured: str, goal: str, met: bool) -> None:
    print(f"{what}: {measured}; goal: {goal}; {'met' if met else 'MISSED'}", flush=True)
