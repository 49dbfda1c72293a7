"""Finds the version and the options that suit a user's own env on this machine."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from envloom.bench.contestants.ours import native, takes_turns
from envloom.bench.driver import Driver, wait_built
from envloom.bench.natives import NativeVersion
from envloom.bench.timing import ROUNDS, Score, race
from envloom.bench.workloads import Workload

#: A smaller gain than this is as likely to be noise, and not worth a longer ``make`` call.
WORTHWHILE = 1.05

_MOST_WORKERS = 64

Options = dict[str, int]


@dataclass(frozen=True)
class Run:
    """A run is some options of ``make``, and their score against the defaults or their error."""

    options: Options
    score: Score | None
    error: str | None = None
    native: NativeVersion | None = None  # in place of the user's env


def plan(num_envs: int, cores: int) -> list[list[Options]]:
    """Returns the options to try besides the defaults, in races whose pools are alive together.

    More workers than cores pay only for envs that wait, and then many more may.
    """
    counts = {max(cores // 2, 1), cores, 2 * cores, max(min(8 * cores, _MOST_WORKERS), cores)}
    races = []
    for workers in sorted({min(count, num_envs) for count in counts}):
        base = {} if workers == min(cores, num_envs) else {"num_workers": workers}
        each = [base | {"batch_size": num_envs // parts} for parts in (2, 4) if parts <= workers]
        if each := ([base] if base else _in_groups(num_envs)) + each:
            races.append(each)
    return races


def _in_groups(num_envs: int) -> list[Options]:
    return [] if num_envs % 2 else [{"groups": 2}]


def tune(
    workload: Workload,
    races: Sequence[Sequence[Options]],
    natives: Sequence[NativeVersion] = (),
    policy_seconds: float = 0,
    rounds: int = ROUNDS,
    on_round: Callable[[], object] = lambda: None,
) -> list[Run]:
    """Races each against the defaults, whose own run comes first in the result."""
    entries = [[Run(options, None) for options in each] for each in races]
    for version in natives:
        entries.append([Run(x, None, native=version) for x in ({}, *_in_groups(workload.num_envs))])

    def driver(run: Run) -> Driver:
        stepped = run.native.of(workload) if run.native else workload
        return Driver(partial(native, stepped, policy_seconds, **run.options))

    runs, default_rates = [], []
    with driver(Run({}, None)) as defaults:
        defaults.wait_built()  # A wrong env fails here, once.
        for each in entries or [[]]:
            with ExitStack() as stack:
                drivers = {str(run): stack.enter_context(driver(run)) for run in each}
                wait_built(drivers.values())
                plays = {name: driver.play for name, driver in drivers.items()}
                result = race(defaults.play, plays, rounds, on_round=on_round)
            default_rates.append(result.reference_rate)
            runs += [
                replace(run, score=result.scores.get(str(run)), error=result.failures.get(str(run)))
                for run in each
            ]
    return [Run({}, Score.of(default_rates, default_rates)), *runs]


class Advice(NamedTuple):
    """The advice is the best run of each kind. A later one clearly beats those before it."""

    stepping: Run
    in_turns: Run | None  # by `send` and `recv`
    native: Run | None

    @property
    def best(self) -> Run:
        return self.native or self.in_turns or self.stepping


def recommend(runs: Sequence[Run]) -> Advice:
    """Chooses among runs, of which the first is that of the defaults."""

    def best(candidates: Iterable[Run], rival: Run) -> Run | None:
        to_beat = rival.score.ratio if rival.score else 1.0
        winners = [
            (run.score.ratio, run)
            for run in candidates
            if run.score
            and run.score.ratio >= WORTHWHILE * to_beat
            and run.score.quartiles[0] > to_beat
        ]
        return max(winners, key=lambda winner: winner[0])[1] if winners else None

    own, natives = ([run for run in runs if bool(run.native) is x] for x in (False, True))
    stepping = best((run for run in own if not takes_turns(run.options)), runs[0]) or runs[0]
    in_turns = best((run for run in own if takes_turns(run.options)), stepping)
    rival = in_turns or stepping
    plain = best((run for run in natives if not run.options), rival)
    return Advice(stepping, in_turns, best(natives, plain or rival) or plain)


def make_call(workload: Workload, run: Run) -> str:
    """Returns the line of Python that builds this run's pool."""
    workload = run.native.of(workload) if run.native else workload
    keywords: dict[str, object] = {"num_envs": workload.num_envs}
    if workload.env_kwargs:
        keywords["env_kwargs"] = dict(workload.env_kwargs)
    if workload.wrappers:
        keywords["wrappers"] = list(workload.wrappers)
    if workload.batched:
        keywords["batched"] = True
    arguments = ", ".join(f"{key}={value!r}" for key, value in (keywords | run.options).items())
    return f"envloom.make({workload.env!r}, {arguments})"
