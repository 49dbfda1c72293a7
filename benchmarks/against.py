"""This checkout's speed over another checkout's, in turns that alternate."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path

import cloudpickle
import numpy as np
from figures import Checkout, chosen, compare, print_table, race_parser

import envloom
from envloom.bench import actions, timing
from envloom.bench.actions import draw_actions
from envloom.bench.timing import Play, Step, timed
from envloom.bench.workloads import WORKLOADS

HERE = Path(__file__).resolve().parents[1]
NAMES = ("cartpole-4", "cartpole-16", "cartpole-64", "hopper-16")
HORIZON = 128


def checkout(text: str) -> Path:
    if not Path(text, "envloom", "bench", "driver.py").is_file():
        raise argparse.ArgumentTypeError(f"expected a checkout of envloom, got {text!r}")
    return Path(text).resolve()


def reads(pool: envloom.Pool, folder: Path) -> Step:
    """A learner that keeps nothing."""
    batches = cycle(draw_actions(pool.single_action_space, pool.num_envs))

    def step() -> int:
        batch = pool.step(next(batches))
        _ = batch.obs, batch.terminated, batch.truncated
        return len(batch.rewards)

    return step


def keeps(pool: envloom.Pool, folder: Path) -> Step:
    """A learner that keeps a horizon of observations. In the other checkout it copies them."""
    batches, kept = cycle(draw_actions(pool.single_action_space, pool.num_envs)), []
    copies = folder != HERE

    def step() -> int:
        batch = pool.step(next(batches))
        if len(kept) == HORIZON:
            kept.clear()
        kept.append(batch.obs.copy() if copies else batch.obs)
        _ = batch.terminated, batch.truncated
        return len(batch.rewards)

    return step


def rolls(pool: envloom.Pool, folder: Path) -> Step:
    """A learner that holds each rollout until it has the next, and touches every page of it."""
    given, rollout = np.stack(draw_actions(pool.single_action_space, pool.num_envs)), None

    def step() -> int:
        nonlocal rollout
        rollout = pool.rollout(given[:HORIZON], HORIZON)
        rollout.obs.reshape(-1)[::1024].sum()
        return rollout.rewards.size

    step()  # so that no timed call is the first to touch its memory
    return step


LEARNERS = {learner.__name__: learner for learner in (reads, keeps, rolls)}


@contextmanager
def pool_of(
    learner: Callable[..., Step], env: str, num_envs: int, folder: Path, **options: object
) -> Iterator[Play]:
    if not Path(envloom.__file__).resolve().is_relative_to(folder):
        raise RuntimeError(f"expected the envloom in {folder}, but imported {envloom.__file__}")
    with envloom.make(env, num_envs, **options) as pool:
        pool.reset()
        yield partial(timed, learner(pool, folder))


def main() -> None:
    parser = race_parser(__doc__, WORKLOADS)
    parser.add_argument("other", type=checkout, help="the other checkout's folder")
    parser.add_argument("--learner", choices=LEARNERS, default="reads", help="default: %(default)s")
    args = parser.parse_args()
    # Both sides get this checkout's actions and clock, and of their own only the public API.
    for module in (actions, timing):
        cloudpickle.register_pickle_by_value(module)
    rows = []
    for workload in chosen(args, NAMES):
        build = partial(
            pool_of, LEARNERS[args.learner], workload.env, workload.num_envs, **workload.options
        )
        this, other = (Checkout(partial(build, folder), folder) for folder in (HERE, args.other))
        (lead,) = compare(this, [other], args.rounds, busy=workload.busy)
        rows.append([workload.name, *lead.cells])
    print_table(["workload", "this over the other", "this, steps/s", "the other"], rows)


if __name__ == "__main__":
    main()
