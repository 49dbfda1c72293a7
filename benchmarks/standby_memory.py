"""The standbys' memory: the PSS of a whole server, with and without them, while it is stepped."""

from contextlib import suppress
from functools import partial

import psutil
from figures import NO_STANDBY, chosen, print_table, race_parser
from usage import descendants

from envloom.bench.contestants.ours import make_pool, pool_step
from envloom.bench.driver import in_fresh_process
from envloom.bench.timing import timed
from envloom.bench.workloads import WORKLOADS, Workload

WARM_UP_SECONDS = 2.0
ROUND_SECONDS = 0.5


def server_pss() -> int:
    total = 0
    for process in descendants():
        with suppress(psutil.NoSuchProcess):  # A standby that was just replaced.
            total += process.memory_full_info().pss
    return total


def largest_pss(workload: Workload, rounds: int, **options: object) -> float:
    """A standby grows from one renewal to the next, so keep the largest of several readings."""
    with make_pool(workload, **options) as pool:
        step, readings = pool_step(pool), []
        timed(step, WARM_UP_SECONDS)
        for _ in range(rounds):
            timed(step, ROUND_SECONDS)
            readings.append(server_pss())
        return max(readings)


def main() -> None:
    args = race_parser(__doc__, WORKLOADS, rounds=6).parse_args()
    rows = []
    for workload in chosen(args, ("atari-16", "hopper-16")):
        # One pool at a time: two would split the pages of their libraries between them.
        measure = partial(largest_pss, workload, args.rounds)
        default = in_fresh_process(measure) / 1e6
        without = in_fresh_process(partial(measure, **NO_STANDBY)) / 1e6
        cells = [f"{without:.0f}", f"{default - without:.0f}"]
        rows.append([workload.name, f"{default:.0f}", *cells])
    print_table(["the server's PSS, MB", "defaults", "standby=False", "the standbys"], rows)


if __name__ == "__main__":
    main()
