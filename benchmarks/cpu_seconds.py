"""CPU burnt when the learner computes between steps, against the same work in one bare loop."""

import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter

from figures import chosen, duel, positive, race_parser, show
from usage import cpu_used

from envloom.bench.contestants.bare_loop import bare_loop
from envloom.bench.contestants.ours import make_pool, pool_step
from envloom.bench.results import format_ratio
from envloom.bench.timing import Play, Step
from envloom.bench.workloads import Workload

NAMES = ("cartpole-16", "cartpole-64", "cartpole-1024", "cheetah-64", "minigrid-64", "pong-16")


def learn(work: int) -> None:
    """A fixed amount of computing, so that both sides do the same however long it takes."""
    sum(range(work))


def cpu_per_step(step: Step, work: int, seconds: float) -> float:
    steps = 0

    def run() -> None:
        nonlocal steps
        end = perf_counter() + seconds
        while not steps or perf_counter() < end:
            steps += step()
            learn(work)

    return cpu_used(run) / steps


@contextmanager
def bare(workload: Workload, work: int) -> Iterator[Play]:
    yield partial(cpu_per_step, bare_loop(workload, range(workload.num_envs)), work)


@contextmanager
def pooled(workload: Workload, work: int) -> Iterator[Play]:
    with make_pool(workload) as pool:
        yield partial(cpu_per_step, pool_step(pool), work)


def main() -> None:
    parser = race_parser(__doc__, NAMES)
    parser.add_argument("--learner-us", type=positive, default=1000, help="computing per step")
    args = parser.parse_args()
    unit_seconds = min(timeit.repeat(partial(learn, 100_000), number=1, repeat=20)) / 100_000
    work = round(args.learner_us * 1e-6 / unit_seconds)
    print(f"The learner computes for {args.learner_us} us between steps.")
    for workload in chosen(args, NAMES):
        score, _ = duel(partial(bare, workload, work), partial(pooled, workload, work), args.rounds)
        measured = f"{format_ratio(score)} of the bare work's CPU seconds"
        show(workload.name, measured, "1.1 at most", score.ratio <= 1.1)


if __name__ == "__main__":
    main()
