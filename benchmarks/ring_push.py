"""How long ``RingBatch.push`` takes, against a bare NumPy slice copy of the same rows.

    python benchmarks/ring_push.py [--rounds N]

The two take turns on the same memory, so that noise and page placement touch both alike.
"""

import argparse
import statistics
from time import perf_counter

import numpy as np

from envloom.client.learning.ring_batch import RingBatch

RING_BYTES = 64 * 2**20
ROUND_BYTES = 256 * 2**20
MAX_PUSHES = 5_000


def workloads():
    def rows(*shape, dtype=np.float32):
        return np.ones(shape, dtype)

    yield "CartPole, 64 envs", rows(64, 4)
    yield "HalfCheetah, 64 envs", rows(64, 17, dtype=np.float64)
    yield "Ant, 64 envs", rows(64, 105, dtype=np.float64)
    yield "Humanoid, 64 envs", rows(64, 348, dtype=np.float64)
    yield "Atari stacks, 32 envs", rows(32, 4, 84, 84, dtype=np.uint8)
    yield (
        "dict of 3 arrays, 512 envs",
        {"obs": rows(512, 378), "masks": rows(512, 527, dtype=bool), "rewards": rows(512)},
    )


def time_pushes(ring, data, starts):
    began = perf_counter()
    for start in starts:
        ring.push(start, data)
    return (perf_counter() - began) / len(starts)


def time_copies(storage, data, starts, rows):
    began = perf_counter()
    if isinstance(data, dict):
        for start in starts:
            for key, array in data.items():
                storage[key][start : start + rows] = array
    else:
        for start in starts:
            storage[start : start + rows] = data
    return (perf_counter() - began) / len(starts)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    rounds = max(parser.parse_args().rounds, 1)

    print(f"{'push':<28}{'bytes':>10}{'copy µs':>10}{'push µs':>10}{'ratio':>8}")
    for name, data in workloads():
        arrays = list(data.values()) if isinstance(data, dict) else [data]
        rows, size = len(arrays[0]), sum(array.nbytes for array in arrays)
        ring = RingBatch(RING_BYTES // size * rows)
        time_pushes(ring, data, range(0, ring.capacity, rows))  # touches every page
        count = min(ROUND_BYTES // size, MAX_PUSHES)
        starts = [i * rows % ring.capacity for i in range(count)]
        copies, pushes = [], []
        for _ in range(rounds):
            copies.append(time_copies(ring.storage, data, starts, rows))
            pushes.append(time_pushes(ring, data, starts))
        ratio = statistics.median(p / c for p, c in zip(pushes, copies, strict=True))
        copy, push = statistics.median(copies) * 1e6, statistics.median(pushes) * 1e6
        print(f"{name:<28}{size:>10,}{copy:>10.2f}{push:>10.2f}{ratio:>8.2f}")


if __name__ == "__main__":
    main()
