"""Copies to a GPU against torch's own, and a policy on the GPU with and without ``groups``."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from figures import compare, print_table, race_parser, resized

import envloom
from envloom.bench.contestants.ours import make_pool
from envloom.bench.timing import Play, timed
from envloom.bench.workloads import WORKLOADS, Workload

STEPS = 32


def copy_row(name: str, take: Callable[[], envloom.Batch | envloom.Rollout]) -> list[str]:
    ways = (lambda x: x.torch("cuda").obs, lambda x: torch.from_numpy(x.obs).cuda())
    seconds: tuple[list[float], ...] = [], []
    for turn in range(42):
        taken, way = take(), turn // 3 % 2
        began = time.perf_counter()
        size = ways[way](taken).nbytes
        torch.cuda.synchronize()
        seconds[way].append(time.perf_counter() - began)
    return [name, f"{size / 1e6:.1f}", *(f"{statistics.median(x) * 1e3:.3f}" for x in seconds)]


def copies(workload: Workload) -> list[list[str]]:
    with make_pool(workload) as pool:
        actions = np.zeros((STEPS, pool.num_envs), np.int64)
        pool.reset()
        return [
            copy_row("a batch", partial(pool.step, actions[0])),
            copy_row("a rollout", partial(pool.rollout, actions, STEPS)),
        ]


@contextmanager
def acting(workload: Workload, groups: int) -> Iterator[Play]:
    """The policy is the usual three convolutions for Atari, and samples its actions."""
    shapes, layers = [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)], torch.nn
    network = layers.Sequential(
        *(part for shape in shapes for part in (layers.Conv2d(*shape), layers.ReLU())),
        *(layers.Flatten(), layers.Linear(3136, 512), layers.ReLU(), layers.Linear(512, 4)),
    ).cuda()

    def policy(batch: envloom.Batch, _: np.random.Generator) -> torch.Tensor:
        return torch.distributions.Categorical(
            logits=network(batch.torch("cuda").obs / 255)
        ).sample()

    with make_pool(workload, groups=groups) as pool:
        pool.reset()
        yield partial(timed, lambda: pool.rollout(policy, STEPS, where="learner").rewards.size)


def main() -> None:
    rounds, workload = race_parser(__doc__).parse_args().rounds, resized(WORKLOADS["atari-16"], 64)
    (lead,) = compare(partial(acting, workload, 2), [partial(acting, workload, 1)], rounds, 0.5)
    print_table(["", "over one group", "steps/s", "one group's"], [["groups=2", *lead.cells]])
    print_table(["obs of", "MB", ".torch('cuda'), ms", "from_numpy().cuda(), ms"], copies(workload))


if __name__ == "__main__":
    main()
