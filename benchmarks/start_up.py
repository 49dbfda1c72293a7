"""Time from ``make`` to the first batch of 64 CartPoles, and memory against AsyncVectorEnv."""

import argparse
import statistics
import time
from contextlib import closing

import gymnasium
from figures import positive, show
from usage import family, memory

import envloom
from envloom.bench.driver import in_fresh_process

ENV, NUM_ENVS, STEPS = "CartPole-v1", 64, 100
ACTIONS = [0] * NUM_ENVS


def first_batch_seconds() -> float:
    start = time.perf_counter()
    with envloom.make(ENV, NUM_ENVS) as pool:
        _ = pool.reset().obs
        return time.perf_counter() - start


def pool_memory() -> float:
    with envloom.make(ENV, NUM_ENVS) as pool:
        pool.reset()
        for _ in range(STEPS):
            pool.step(ACTIONS)
        return memory(family(pool.server_pid))


def async_memory() -> float:
    # Forked workers share the most pages, which is Gymnasium's best case.
    with closing(gymnasium.make_vec(ENV, NUM_ENVS, "async", {"context": "fork"})) as envs:
        envs.reset()
        for _ in range(STEPS):
            envs.step(ACTIONS)
        return memory(family())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=positive, default=5)
    args = parser.parse_args()
    times = [in_fresh_process(first_batch_seconds) for _ in range(args.starts)]
    median = statistics.median(times)
    measured = f"median {median:.2f} s, longest {max(times):.2f} s, of {args.starts}"
    show("make to the first batch", measured, "under 1 s", median < 1)
    ours, theirs = in_fresh_process(pool_memory), in_fresh_process(async_memory)
    measured = f"{ours / 1e6:.0f} MB, {ours / theirs:.2f} of AsyncVectorEnv's {theirs / 1e6:.0f} MB"
    show("total PSS, learner included", measured, "under 0.25", ours < theirs / 4)


if __name__ == "__main__":
    main()
