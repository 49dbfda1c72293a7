"""CPU used by a pool that nobody steps."""

import argparse
import time

from figures import positive, show
from usage import cpu_seconds, family

from envloom.bench.contestants.ours import make_pool, pool_step
from envloom.bench.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=positive, default=5)
    args = parser.parse_args()
    with make_pool(WORKLOADS["cartpole-64"]) as pool:
        step = pool_step(pool)
        processes = family(pool.server_pid)
        for _ in range(1000):
            step()
        before = cpu_seconds(processes)
        time.sleep(args.seconds)
        share = (cpu_seconds(processes) - before) / args.seconds
    measured = f"{share:.3%} of a core, over {len(processes)} processes"
    show("an idle pool of 64 CartPoles", measured, "under 1%", share < 0.01)


if __name__ == "__main__":
    main()
