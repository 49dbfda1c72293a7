"""Pooled weiss-sim against the engine's own threaded pool, at 512 envs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
from figures import duel, race_parser, show

import envloom
from envloom.bench.results import format_ratio
from envloom.bench.timing import Play, timed
from envloom.shared.system import usable_cores

ENVS = 512


def first_legal(masks: np.ndarray) -> np.ndarray:
    """Legal moves cannot be drawn beforehand, so both sides use the cheapest policy there is."""
    return masks.view(bool).argmax(axis=1)


@contextmanager
def threaded() -> Iterator[Play]:
    import weiss_sim

    deck = weiss_sim.cards.resolve_deck(
        "preset:starter_deck_ws02_v1", rules_profile="approx", card_pool="all"
    )
    pool = weiss_sim.EnvPool.new_rl_train(ENVS, deck_lists=[deck, deck], num_threads=usable_cores())
    out = weiss_sim.BatchOutMinimal(ENVS)
    pool.reset_into(out)

    def step() -> int:
        pool.step_into(first_legal(out.masks).astype(np.uint32), out)
        done = out.terminated | out.truncated
        if done.any():
            pool.reset_done_into(done, out)
        return ENVS

    yield partial(timed, step)


@contextmanager
def pooled() -> Iterator[Play]:
    with envloom.make("weiss", ENVS, seed=0) as pool:
        batch = pool.reset()

        def step() -> int:
            nonlocal batch
            batch = pool.step(first_legal(batch.masks))
            return ENVS

        yield partial(timed, step)


def main() -> None:
    score, rate = duel(threaded, pooled, race_parser(__doc__).parse_args().rounds)
    measured = f"{format_ratio(score)}, {score.steps_per_second:,.0f} against {rate:,.0f} steps/s"
    show(f"weiss-sim, {ENVS} envs", measured, "0.85 of its own pool", score.ratio >= 0.85)


if __name__ == "__main__":
    main()
