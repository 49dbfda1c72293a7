"""A save's time and size, round trips of one env's state, and how both grow with the envs.

With --against, it compares each call, and plain stepping, with another checkout's.
"""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import cloudpickle
import gymnasium
from against import HERE, checkout
from figures import Checkout, Lead, compare, installed, print_table, race_parser

import envloom
from envloom.bench import actions, timing
from envloom.bench.actions import draw_actions
from envloom.bench.results import format_ratio
from envloom.bench.timing import Play, race, timed

ENVS = {"cartpole-16": "CartPole-v1", "cheetah-64": "HalfCheetah-v5", "atari-16": "ALE/Breakout-v5"}
POOL_ENVS, WARM_STEPS = 16, 100
SIZES = (100, 1000, 10_000)
CALLS = ("step", "get_state", "set_state", "save", "load")


class Counting(gymnasium.Wrapper):
    """An env author's own wrapper, which makes a known env one that has to be rehearsed."""

    steps = 0

    def step(self, action: Any) -> Any:
        self.steps += 1
        return self.env.step(action)


def played(name: str, num_envs: int, **options: Any) -> envloom.Pool:
    pool = envloom.make(name, num_envs, seed=0, **options)
    pool.reset()
    table = draw_actions(pool.single_action_space, num_envs)
    for step in range(WARM_STEPS):
        pool.step(table[step % len(table)])
    return pool


def milliseconds(work: Callable[[], object]) -> str:
    times = []
    for _ in range(3):
        began = time.perf_counter()
        work()
        times.append(1e3 * (time.perf_counter() - began))
    return f"{statistics.median(times):,.0f}"


def file_cells(pool: envloom.Pool, path: Path) -> list[str]:
    save, load = (milliseconds(partial(work, path)) for work in (pool.save, pool.load))
    return [save, load, f"{path.stat().st_size / pool.num_envs / 1e3:,.1f}"]


def own_round_trip(name: str) -> tuple[str, Callable[[], object]]:
    """The simulator's own calls, which leave out its wrappers and generators."""
    env: Any = gymnasium.make(f"ale_py:{name}" if name.startswith("ALE/") else name)
    env.reset(seed=0)
    core = env.unwrapped
    if hasattr(core, "clone_state"):
        return "clone_state", lambda: core.restore_state(core.clone_state(include_rng=True))
    if hasattr(core, "set_state"):
        return "qpos and qvel", lambda: core.set_state(core.data.qpos.copy(), core.data.qvel.copy())
    return "deepcopy", partial(copy.deepcopy, env)


def counted(work: Callable[[], object], envs: int) -> Callable[[float], float]:
    return partial(timed, lambda: (work(), envs)[1])


@contextmanager
def calls_in_turn(name: str, wrappers: list[type], turns: int, folder: Path) -> Iterator[Play]:
    """Gives each of ``CALLS`` so many turns. The states are one env's, and the file has all."""
    if not Path(envloom.__file__).resolve().is_relative_to(folder):
        raise RuntimeError(f"expected the envloom in {folder}, but imported {envloom.__file__}")
    with played(name, POOL_ENVS, wrappers=wrappers) as pool, tempfile.TemporaryDirectory() as files:
        path, state = Path(files, "envs"), pool.get_state([0])
        batches = cycle(draw_actions(pool.single_action_space, POOL_ENVS))
        calls = {
            "step": lambda: pool.step(next(batches)),
            "get_state": partial(pool.get_state, [0]),
            "set_state": partial(pool.set_state, state, [0]),
            "save": partial(pool.save, path),
            "load": partial(pool.load, path),
        }
        plays = (counted(calls[call], 1) for call in CALLS for _ in range(turns))
        yield lambda seconds: next(plays)(seconds)


def against(other: Path, names: list[str], rounds: int) -> None:
    # Both sides get this checkout's actions and clock, and of their own only the public API.
    for module in (actions, timing):
        cloudpickle.register_pickle_by_value(module)
    rows, turns = [], rounds + 1  # the first of each call is a warm-up
    for name, wrappers in ((name, x) for name in names for x in ([], [Counting])):
        build = partial(calls_in_turn, name, wrappers, turns)
        this, that = (Checkout(partial(build, folder), folder) for folder in (HERE, other))
        (whole,) = compare(this, [that], len(CALLS) * turns - 1, seconds=0.06)
        for k, call in enumerate(CALLS):
            lead = Lead(*(x[k * turns :][:rounds] for x in (whole.ours, whole.theirs)))
            times = (f"{1e3 / statistics.median(x):,.3f}" for x in (lead.ours, lead.theirs))
            rows.append([name, "own" * len(wrappers), call, format_ratio(lead.score), *times])
    print_table(["env", "wrapper", "call", "speed over the other", "this, ms", "the other"], rows)


def main() -> None:
    parser = race_parser(__doc__, ENVS, rounds=7)
    parser.add_argument("--against", type=checkout, help="another checkout's folder")
    args = parser.parse_args()
    names = [ENVS[workload.name] for workload in installed(args.workload or ENVS)]
    if args.against:
        against(args.against, names, args.rounds)
        return
    files, trips = [], []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "envs")
        for name in names:
            with played(name, POOL_ENVS) as pool:
                files.append([name, str(POOL_ENVS), *file_cells(pool, path)])
                label, own = own_round_trip(name)
                ours = {
                    "one": counted(lambda x=pool: x.set_state(x.get_state([0]), [0]), 1),
                    "all": counted(lambda x=pool: x.set_state(x.get_state()), POOL_ENVS),
                }
                result = race(counted(own, 1), ours, args.rounds)
            rates = [x.steps_per_second for x in result.scores.values()] + [result.reference_rate]
            trips.append([name, *(f"{rate:,.0f}" for rate in rates), label])
        for size in SIZES:
            with played("CartPole-v1", size) as pool:
                files.append(["CartPole-v1", f"{size:,}", *file_cells(pool, path)])
    print_table(["env", "envs", "save, ms", "load, ms", "kB per env"], files)
    print_table(["round trips a second", "one env", "all at once", "in-process", "by"], trips)


if __name__ == "__main__":
    main()
