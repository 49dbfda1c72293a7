"""This checkout's speed over another checkout's, in turns that alternate."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path

import cloudpickle
from figures import Checkout, chosen, compare, print_table, race_parser

import envloom
from envloom.bench import actions, timing
from envloom.bench.actions import draw_actions
from envloom.bench.timing import Play, timed
from envloom.bench.workloads import WORKLOADS

HERE = Path(__file__).resolve().parents[1]
NAMES = ("cartpole-4", "cartpole-16", "cartpole-64", "hopper-16")


def checkout(text: str) -> Path:
    if not Path(text, "envloom", "bench", "driver.py").is_file():
        raise argparse.ArgumentTypeError(f"expected a checkout of envloom, got {text!r}")
    return Path(text).resolve()


@contextmanager
def pool_of(env: str, num_envs: int, folder: Path, **options: object) -> Iterator[Play]:
    if not Path(envloom.__file__).resolve().is_relative_to(folder):
        raise RuntimeError(f"expected the envloom in {folder}, but imported {envloom.__file__}")
    with envloom.make(env, num_envs, **options) as pool:
        pool.reset()
        batches = cycle(draw_actions(pool.single_action_space, num_envs))

        def step() -> int:
            batch = pool.step(next(batches))
            _ = batch.obs, batch.terminated, batch.truncated
            return len(batch.rewards)

        yield partial(timed, step)


def main() -> None:
    parser = race_parser(__doc__, WORKLOADS)
    parser.add_argument("other", type=checkout, help="the other checkout's folder")
    args = parser.parse_args()
    # Both sides get this checkout's actions and clock, and of their own only the public API.
    for module in (actions, timing):
        cloudpickle.register_pickle_by_value(module)
    rows = []
    for workload in chosen(args, NAMES):
        build = partial(pool_of, workload.env, workload.num_envs, **workload.options)
        this, other = (Checkout(partial(build, folder), folder) for folder in (HERE, args.other))
        (lead,) = compare(this, [other], args.rounds, busy=workload.busy)
        rows.append([workload.name, *lead.cells])
    print_table(["workload", "this over the other", "this, steps/s", "the other"], rows)


if __name__ == "__main__":
    main()
