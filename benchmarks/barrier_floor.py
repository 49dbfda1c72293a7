"""What a barrier alone costs: the bare loops in lockstep, with no copying and no checks.

No synchronous pool whose learner is a process of its own can do much better than this.
"""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from figures import installed, race_parser

from envloom.bench.contestants.bare_loop import bare_loop, limit
from envloom.bench.contestants.ours import native
from envloom.bench.driver import Driver, wait_built
from envloom.bench.results import format_ratio
from envloom.bench.timing import Play, race, timed
from envloom.bench.workloads import WORKLOADS, Workload
from envloom.shared.system import allowed_cores, run_on

NAMES = [name for name, workload in WORKLOADS.items() if not workload.waits]


def serve(workload: Workload, seeds: range, core: int, request: int, reply: int) -> None:
    run_on([core])
    step = bare_loop(workload, seeds)
    while True:
        os.eventfd_read(request)
        step()
        os.eventfd_write(reply, 1)


@contextmanager
def lockstep(workload: Workload) -> Iterator[Play]:
    """The driver ends the loops along with its group."""
    cores = allowed_cores()
    requests, replies = ([os.eventfd(0) for _ in cores] for _ in range(2))
    for index, core in enumerate(cores):
        seeds = range(index, workload.num_envs, len(cores))
        arguments = workload, seeds, core, requests[index], replies[index]
        multiprocessing.get_context("fork").Process(target=serve, args=arguments).start()

    def step() -> int:
        for request in requests:
            os.eventfd_write(request, 1)
        for reply in replies:
            os.eventfd_read(reply)
        return workload.num_envs

    step()
    yield partial(timed, step)


def main() -> None:
    args = race_parser(__doc__, NAMES).parse_args()
    for workload in installed(args.workload or NAMES):
        with (
            Driver(partial(limit, workload, len(allowed_cores()))) as bare,
            Driver(partial(lockstep, workload)) as floor,
            Driver(partial(native, workload)) as pool,
        ):
            wait_built([bare, floor, pool])
            result = race(
                bare.play, {"barrier alone": floor.play, "envloom": pool.play}, args.rounds
            )
        shares = (f"{name} {format_ratio(score)}" for name, score in result.scores.items())
        print(f"{workload.name}: {', '.join(shares)}", *result.failures.values(), flush=True)


if __name__ == "__main__":
    main()
