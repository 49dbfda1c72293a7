"""Pooled weiss-sim against a bare loop per core, and against the engine's own threaded pool."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from figures import compare, positive, print_table, race_parser

import envloom
from envloom.bench.contestants.bare_loop import side_by_side
from envloom.bench.timing import Play, Step, timed
from envloom.shared.system import usable_cores


def first_legal(masks: np.ndarray) -> np.ndarray:
    """Legal moves cannot be drawn beforehand, so both sides use the cheapest policy there is."""
    return masks.view(bool).argmax(axis=1)


def engine_loop(seeds: range, threads: int = 1) -> Step:
    import weiss_sim

    deck = weiss_sim.cards.resolve_deck(
        "preset:starter_deck_ws02_v1", rules_profile="approx", card_pool="all"
    )
    count = len(seeds)
    pool = weiss_sim.EnvPool.new_rl_train(
        count, deck_lists=[deck, deck], num_threads=threads, seed=seeds[0]
    )
    out = weiss_sim.BatchOutMinimal(count)
    pool.reset_into(out)

    def step() -> int:
        pool.step_into(first_legal(out.masks).astype(np.uint32), out)
        done = out.terminated | out.truncated
        if done.any():
            pool.reset_done_into(done, out)
        return count

    return step


@contextmanager
def threaded(num_envs: int) -> Iterator[Play]:
    yield partial(timed, engine_loop(range(num_envs), usable_cores()))


@contextmanager
def pooled(num_envs: int) -> Iterator[Play]:
    with envloom.make("weiss", num_envs, seed=0) as pool:
        batch = pool.reset()

        def step() -> int:
            nonlocal batch
            batch = pool.step(first_legal(batch.masks))
            return num_envs

        yield partial(timed, step)


def main() -> None:
    parser = race_parser(__doc__)
    parser.add_argument("--num-envs", type=positive, default=512)
    args = parser.parse_args()
    count = args.num_envs
    rivals = {
        "bare loops": partial(side_by_side, engine_loop, count, min(usable_cores(), count)),
        "its threaded pool": partial(threaded, count),
    }
    leads = compare(partial(pooled, count), list(rivals.values()), args.rounds)
    rows = [[name, *lead.cells] for name, lead in zip(rivals, leads, strict=True)]
    print_table([f"weiss-sim, {count} envs", "envloom over it", "envloom, steps/s", "it"], rows)


if __name__ == "__main__":
    main()
