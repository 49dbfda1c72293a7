"""``pool.rollout`` with a trivial policy, and ``pool.step``, as shares of the limit."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from figures import chosen, compare, positive, print_table, race_parser

import envloom
from envloom.bench.actions import draw_actions
from envloom.bench.contestants.bare_loop import limit
from envloom.bench.contestants.ours import make_pool, native
from envloom.bench.timing import Play, Step, timed
from envloom.bench.workloads import WORKLOADS, Workload
from envloom.shared.system import usable_cores

NAMES = ("uneven-16", "cheetah-64", "cartpole-64")
STEPS = 128
TURN_SECONDS = 0.5  # so that a rival's turn is about as long as a rollout


def rollout_step(pool: envloom.Pool, steps: int) -> Step:
    """The policy picks among actions that were drawn beforehand."""
    pool.reset()
    # As one array: a policy is pickled at each call, and a list of a thousand takes 10 ms.
    table = np.stack(draw_actions(pool.single_action_space, pool.num_envs))

    def policy(batch, rng):
        return table[rng.integers(len(table))][: len(batch)]

    return lambda: pool.rollout(policy, steps).rewards.size


@contextmanager
def rolling(workload: Workload, steps: int) -> Iterator[Play]:
    with make_pool(workload) as pool:
        yield partial(timed, rollout_step(pool, steps))


def main() -> None:
    parser = race_parser(__doc__, WORKLOADS)
    parser.add_argument("--steps", type=positive, default=STEPS, help="of a rollout")
    args = parser.parse_args()
    rows = []
    for workload in chosen(args, NAMES):
        bare = partial(limit, workload, workload.processes(usable_cores()))
        rivals = {"the limit": bare, "step": partial(native, workload)}
        subject = partial(rolling, workload, args.steps)
        leads = compare(subject, list(rivals.values()), args.rounds, TURN_SECONDS)
        rows += [[workload.name, name, *x.cells] for name, x in zip(rivals, leads, strict=True)]
    print_table(["workload", "rival", "a rollout over it", "rollout, steps/s", "it"], rows)


if __name__ == "__main__":
    main()
