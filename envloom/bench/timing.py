"""Timed plays, rounds that interleave them, and the ratios that come of those."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np

ROUNDS = 15
PLAY_SECONDS = 0.15

#: Steps some envs once, and returns how many.
Step = Callable[[], int]

#: Steps for about that many seconds, and returns its env steps per second.
Play = Callable[[float], float]


class ContestantFailed(Exception):
    """A contestant raised, died or hung."""


def timed(step: Step, seconds: float) -> float:
    """Call ``step`` for ``seconds``, and return the env steps per second.

    A short untimed lead-in comes first. It refills the caches, and it uses up the steps that a
    pipelined contestant finished for free during the others' plays.
    """
    _rate(step, seconds / 6)
    return _rate(step, seconds)


def _rate(step: Step, seconds: float) -> float:
    start = perf_counter()
    steps = step()
    while (elapsed := perf_counter() - start) < seconds:
        steps += step()
    return steps / elapsed


@dataclass(frozen=True)
class Score:
    """Medians over the rounds. Ratios are to the reference's rate in the adjoining play."""

    steps_per_second: float
    ratio: float
    quartiles: tuple[float, float]

    @classmethod
    def of(cls, rates: Sequence[float], reference_rates: Sequence[float]) -> "Score":
        low, median, high = np.percentile(np.divide(rates, reference_rates), [25, 50, 75]).tolist()
        return cls(float(np.median(rates)), median, (low, high))


@dataclass(frozen=True)
class Race:
    reference_rate: float
    scores: dict[str, Score]
    failures: dict[str, str]
    #: For each round, a contestant's rate and the reference's beside it.
    samples: dict[str, list[tuple[float, float]]]

    def between(self, name: str, other: str) -> Score | None:
        """One contestant over another, round by round, if both finished."""
        if not {name, other} <= self.samples.keys():
            return None
        return Score.of(*([rate for rate, _ in self.samples[each]] for each in (name, other)))


def race(
    reference: Play,
    contestants: Mapping[str, Play],
    rounds: int = ROUNDS,
    seconds: float = PLAY_SECONDS,
    on_round: Callable[[], object] = lambda: None,
) -> Race:
    """Give each contestant a warm-up and ``rounds`` plays, each beside one of the reference's.

    A contestant that fails drops out with no score. The reference's failure is raised.
    """
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in contestants}
    failures: dict[str, str] = {}
    reference_rates = []

    def attempt(names: Sequence[str]) -> dict[str, float]:
        rates = {}
        for name in names:
            try:
                rates[name] = contestants[name](seconds)
            except ContestantFailed as error:
                failures[name] = str(error)
                del samples[name]
        return rates

    reference(seconds)
    attempt(list(samples))
    for number in range(rounds):
        # Swapping sides every round cancels a steady drift.
        for first, second in _pairs(list(samples)[:: -1 if number % 2 else 1]):
            before = attempt(first)
            reference_rates.append(reference(seconds))
            for name, rate in (before | attempt(second)).items():
                samples[name].append((rate, reference_rates[-1]))
        on_round()
    scores = {name: Score.of(*zip(*pairs, strict=True)) for name, pairs in samples.items()}
    return Race(float(np.median(reference_rates)), scores, failures, samples)


def _pairs(names: list[str]) -> list[tuple[list[str], list[str]]]:
    """Who plays just before and just after each of the reference's plays in one round."""
    return [(names[at : at + 1], names[at + 1 : at + 2]) for at in range(0, len(names) or 1, 2)]
