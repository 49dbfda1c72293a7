"""What ``groups``, ``start_rollout`` and ``step_chunk`` gain over the plain call of each."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle

import numpy as np
from figures import compare, print_table, race_parser, resized

import envloom
from envloom.bench.actions import draw_actions
from envloom.bench.contestants.bare_loop import limit
from envloom.bench.contestants.ours import make_pool
from envloom.bench.driver import Driver
from envloom.bench.timing import Play, Step, timed
from envloom.bench.workloads import WORKLOADS, Workload
from envloom.shared.system import usable_cores

STEPS, HORIZON = 128, 8


def thinking(pool: envloom.Pool, seconds: float) -> Step:
    """A policy that waits for each batch, as one on a GPU does."""
    drawn, rows = cycle(draw_actions(pool.single_action_space, pool.num_envs)), pool.num_envs

    def step() -> int:
        nonlocal rows
        time.sleep(seconds)
        rows = len(pool.step(next(drawn)[:rows]))
        return rows

    return step


def learning(pool: envloom.Pool, seconds: float, *, overlaps: bool) -> Step:
    """A learner that waits for so long after each rollout."""
    given = np.stack(draw_actions(pool.single_action_space, pool.num_envs)[:STEPS])

    def step() -> int:
        handle = pool.start_rollout(given, STEPS) if overlaps else None
        time.sleep(seconds)
        return (handle.result() if handle else pool.rollout(given, STEPS)).rewards.size

    return step


def chunked(pool: envloom.Pool) -> Step:
    """Only the steps that were taken count."""
    drawn = np.stack(draw_actions(pool.single_action_space, pool.num_envs), axis=1)
    chunks = cycle([drawn[:, k : k + HORIZON].copy() for k in range(0, 512, HORIZON)])

    def step() -> int:
        batch = pool.step_chunk(next(chunks))
        _ = batch.obs, batch.rewards, batch.terminated, batch.truncated
        return sum(batch.steps_taken.tolist())

    return step


def stepping(pool: envloom.Pool, *, holds: bool) -> Step:
    """With ``holds``, it does what a chunk does: an env that ends sits out the horizon."""
    drawn, everyone = cycle(draw_actions(pool.single_action_space, pool.num_envs)), pool.env_ids

    def step() -> int:
        batch = pool.step(next(drawn))
        _ = batch.obs, batch.terminated, batch.truncated
        return len(batch.rewards)

    def horizon() -> int:
        moving, steps = np.array(everyone), 0
        for _ in range(HORIZON):
            some = None if len(moving) == len(everyone) else moving
            batch = pool.step(next(drawn)[moving], some)
            steps += len(moving)
            if not len(moving := moving[~(batch.terminated | batch.truncated)[moving]]):
                break
        return steps

    return horizon if holds else step


@contextmanager
def playing(workload: Workload, learner: Callable[..., Step], **options: object) -> Iterator[Play]:
    with make_pool(workload, **options) as pool:
        pool.reset()
        yield partial(timed, learner(pool))


def groups(name: str, num_envs: int, rounds: int) -> list[list[str]]:
    workload = resized(WORKLOADS[name], num_envs)
    with Driver(partial(limit, workload, usable_cores())) as bare:
        bare.wait_built()
        seconds = num_envs / bare.play(0.5) / 3
    build = partial(playing, workload, partial(thinking, seconds=seconds))
    (lead,) = compare(partial(build, groups=2), [build], rounds)
    return [[f"groups=2, {workload.name}", "step", *lead.cells]]


def started(rounds: int) -> list[list[str]]:
    build = partial(playing, workload := WORKLOADS["cheetah-64"])
    with Driver(partial(build, partial(learning, seconds=0, overlaps=False))) as alone:
        alone.wait_built()
        seconds = STEPS * workload.num_envs / alone.play(1)  # as long as a rollout takes
    ours, plain = (partial(build, partial(learning, seconds=seconds, overlaps=x)) for x in (1, 0))
    return [["start_rollout, cheetah-64", "rollout", *compare(ours, [plain], rounds, 0.5)[0].cells]]


def chunks(rounds: int) -> list[list[str]]:
    build = partial(playing, WORKLOADS["cartpole-4"])
    rivals = [partial(build, partial(stepping, holds=x)) for x in (False, True)]
    leads = compare(partial(build, chunked), rivals, rounds)
    names = "step", "step, holding ended envs"
    return [["step_chunk, cartpole-4", x, *y.cells] for x, y in zip(names, leads, strict=True)]


RACES = {
    "groups-cheetah": partial(groups, "cheetah-64", 64),
    "groups-atari": partial(groups, "atari-16", 32),
    "start_rollout": started,
    "step_chunk": chunks,
}


def main() -> None:
    args = race_parser(__doc__, RACES).parse_args()
    rows = [row for name in args.workload or RACES for row in RACES[name](args.rounds)]
    print_table(["call", "rival", "over it", "steps/s", "the rival's"], rows)


if __name__ == "__main__":
    main()
