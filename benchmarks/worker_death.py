"""How long a step takes on CartPole when a worker has just been killed."""

import argparse
import logging
import os
import signal
import statistics
import time

from figures import positive, show

from envloom.bench.contestants.ours import make_pool, pool_step
from envloom.bench.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=positive, default=25)
    args = parser.parse_args()
    logging.getLogger("envloom").setLevel(logging.ERROR)  # These deaths are expected.
    times = []
    with make_pool(WORKLOADS["cartpole-64"]) as pool:
        step = pool_step(pool)
        for kill in range(args.kills):
            for _ in range(100):
                step()
            pids = pool.worker_pids
            victim = pids[kill % len(pids)]
            start = time.perf_counter()
            os.kill(victim, signal.SIGKILL)
            step()
            times.append(1000 * (time.perf_counter() - start))
            if victim in pool.worker_pids:
                raise SystemExit("the step returned before the worker was replaced")
    median = statistics.median(times)
    measured = f"median {median:.1f} ms, longest {max(times):.1f} ms, of {args.kills}"
    show("a step of 64 CartPoles with a death in it", measured, "under 100 ms", median < 100)


if __name__ == "__main__":
    main()
