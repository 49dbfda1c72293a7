"""Finding the worker count and batch size that suit a user's own env on this machine."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from envloom.bench.contestants.ours import native
from envloom.bench.driver import Driver, wait_built
from envloom.bench.timing import PLAY_SECONDS, ROUNDS, Score, race
from envloom.bench.workloads import Workload

#: A smaller gain than this is as likely to be noise, and not worth a longer ``make`` call.
WORTHWHILE = 1.05

_MOST_WORKERS = 64

Options = dict[str, int]


@dataclass(frozen=True)
class Run:
    """Options of ``make``, and their score against the defaults or the error that they met."""

    options: Options
    score: Score | None
    error: str | None = None


def plan(num_envs: int, cores: int) -> list[list[Options]]:
    """The options to try besides the defaults, in groups that are alive together.

    More workers than cores pay only for envs that wait, and then many more may.
    """
    counts = {max(cores // 2, 1), cores, 2 * cores, max(min(8 * cores, _MOST_WORKERS), cores)}
    groups = []
    for workers in sorted({min(count, num_envs) for count in counts}):
        base = {} if workers == min(cores, num_envs) else {"num_workers": workers}
        group = [base] if base else []
        group += [base | {"batch_size": num_envs // parts} for parts in (2, 4) if parts <= workers]
        if group:
            groups.append(group)
    return groups


def tune(
    workload: Workload,
    groups: Sequence[Sequence[Options]],
    rounds: int = ROUNDS,
    seconds: float = PLAY_SECONDS,
    on_round: Callable[[], object] = lambda: None,
) -> list[Run]:
    """Race each group against the defaults, whose own run comes first in the result."""
    runs, default_rates = [], []
    with Driver(partial(native, workload)) as defaults:
        defaults.wait_built()  # A wrong env fails here, once.
        for group in groups or [[]]:
            with ExitStack() as stack:
                drivers = {
                    str(options): stack.enter_context(Driver(partial(native, workload, **options)))
                    for options in group
                }
                wait_built(drivers.values())
                plays = {name: driver.play for name, driver in drivers.items()}
                result = race(defaults.play, plays, rounds, seconds, on_round)
            default_rates.append(result.reference_rate)
            runs += [
                Run(options, result.scores.get(str(options)), result.failures.get(str(options)))
                for options in group
            ]
    return [Run({}, Score.of(default_rates, default_rates)), *runs]


def recommend(runs: Sequence[Run]) -> tuple[Options, Options | None]:
    """The options for ``step``, and those for ``send`` and ``recv`` if that is clearly faster."""
    scored = [(run.options, run.score) for run in runs if run.score]

    def best(ready_first: bool, to_beat: float) -> tuple[Options, float] | None:
        winners = [
            (options, score.ratio)
            for options, score in scored
            if ("batch_size" in options) == ready_first
            and score.ratio >= WORTHWHILE * to_beat
            and score.quartiles[0] > to_beat
        ]
        return max(winners, key=lambda winner: winner[1], default=None)

    stepping, ratio = best(False, 1.0) or ({}, 1.0)
    ready_first = best(True, ratio)
    return stepping, ready_first[0] if ready_first else None


def make_call(workload: Workload, options: Options) -> str:
    """The line of Python that builds this pool."""
    keywords: dict[str, object] = {"num_envs": workload.num_envs}
    if workload.env_kwargs:
        keywords["env_kwargs"] = dict(workload.env_kwargs)
    if workload.wrappers:
        keywords["wrappers"] = list(workload.wrappers)
    arguments = ", ".join(f"{key}={value!r}" for key, value in {**keywords, **options}.items())
    return f"envloom.make({workload.env!r}, {arguments})"
