"""A process per env: ``isolate=True`` beside AsyncVectorEnv, in start, step and memory."""

import argparse
import statistics
import time
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
from figures import positive, print_table
from usage import family

import envloom


class Remote(gymnasium.Wrapper):
    """CartPole behind a connection that takes 50 ms to answer."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action):
        time.sleep(0.05)
        return self.env.step(action)


def measure(make, num_envs: int, steps: int) -> tuple[float, float, float]:
    actions, took, began = np.zeros(num_envs, int), [], time.perf_counter()
    with closing(make()) as envs:
        envs.reset(seed=0)
        start = time.perf_counter() - began
        for _ in range(steps):
            began = time.perf_counter()
            envs.step(actions)
            took.append(time.perf_counter() - began)
        memory = sum(process.memory_full_info().pss for process in family())
    return start, statistics.median(took) * 1e3, memory / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waiting", type=positive, default=256, help="envs that wait")
    parser.add_argument("--turns", type=positive, default=3, help="of each pool, for the medians")
    args = parser.parse_args()
    contestants = {
        # Forked workers start soonest and share the most pages, which is Gymnasium's best case.
        "AsyncVectorEnv": partial(gymnasium.vector.AsyncVectorEnv, context="fork"),
        "isolate=True": partial(envloom.VectorEnv, isolate=True),
    }
    workloads = {
        f"{args.waiting} that wait 50 ms": ([Remote] * args.waiting, 30),
        "16 CartPoles": ([partial(gymnasium.make, "CartPole-v1")] * 16, 2000),
    }
    rows = []
    for workload, (makers, steps) in workloads.items():
        turns = {name: [] for name in contestants}
        for _ in range(args.turns):
            for name, kind in contestants.items():
                turns[name].append(measure(partial(kind, makers), len(makers), steps))
        for name, figures in turns.items():
            start, step, memory = np.median(figures, axis=0)
            rows.append([workload, name, f"{start:.2f}", f"{step:.2f}", f"{memory:.0f}"])
    print_table(["envs", "pool", "to the first batch, s", "a step, ms", "total PSS, MB"], rows)


if __name__ == "__main__":
    main()
