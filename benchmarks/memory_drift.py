"""Memory of the learner and its server over a million calls of ``pool.step``."""

import argparse

from figures import positive, show
from usage import family, memory

from envloom.bench.contestants.ours import make_pool, pool_step
from envloom.bench.workloads import Workload
from envloom.shared.system import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=1_000_000)
    args = parser.parse_args()
    with make_pool(Workload("cartpole", "CartPole-v1", 2 * usable_cores())) as pool:
        step = pool_step(pool)

        def megabytes_after(steps: int) -> float:
            for _ in range(steps):
                step()
            return memory(family(pool.server_pid)) / 1e6

        megabytes_after(10_000)  # Warms up the pool, and the measuring itself.
        first, last = megabytes_after(0), megabytes_after(args.steps)
    measured = f"{first:.1f} MB to {last:.1f} MB"
    show(f"total PSS over {args.steps:,} steps", measured, "flat, within 1 MB", last - first < 1)


if __name__ == "__main__":
    main()
