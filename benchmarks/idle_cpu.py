"""CPU that a pool and its learner take when idle, and when stepped every 50 ms."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import mean

from figures import chosen, compare, print_table, race_parser
from usage import cpu_used

from envloom.bench.contestants.bare_loop import bare_loop
from envloom.bench.contestants.ours import make_pool, pool_step
from envloom.bench.timing import Play, Step, timed
from envloom.bench.workloads import WORKLOADS, Workload

PERIOD = 0.05
TURN_SECONDS = 1.0


def paced(step: Step, seconds: float) -> float:
    """The share of a core that a step in every period takes."""
    elapsed = seconds

    def run() -> None:
        nonlocal elapsed
        start = time.perf_counter()
        for tick in range(1, round(seconds / PERIOD) + 1):
            step()
            time.sleep(max(start + tick * PERIOD - time.perf_counter(), 0))
        elapsed = time.perf_counter() - start

    return cpu_used(run) / elapsed


def idle(step: Step, seconds: float) -> float:
    """The share of a core taken from the moment that a run of fast steps ends."""
    timed(step, PERIOD)
    return cpu_used(partial(time.sleep, seconds)) / seconds


@contextmanager
def pooled(workload: Workload, stepped: bool) -> Iterator[Play]:
    with make_pool(workload) as pool:
        yield partial(paced if stepped else idle, pool_step(pool))


@contextmanager
def bare(workload: Workload) -> Iterator[Play]:
    """The envs' own work: one bare loop at the same pace, so with caches as cold."""
    yield partial(paced, bare_loop(workload, range(workload.num_envs)))


def main() -> None:
    quiet = [x.name for x in WORKLOADS.values() if not x.busy]
    args = race_parser(__doc__, quiet, rounds=3).parse_args()
    rows = []
    for workload in chosen(args, ("cartpole-16", "hopper-16")):
        others = [partial(bare, workload), partial(pooled, workload, False)]
        work, rest = compare(partial(pooled, workload, True), others, args.rounds, TURN_SECONDS)
        # Means, so that rare costs such as a standby's renewal count.
        at_rest, stepped, envs = mean(rest.theirs), mean(work.ours), mean(work.theirs)
        rows.append([workload.name, *(f"{x:.2%}" for x in (at_rest, stepped - envs, envs))])
    print_table(["share of a core", "idle", "every 50 ms, beyond the envs", "the envs"], rows)


if __name__ == "__main__":
    main()
