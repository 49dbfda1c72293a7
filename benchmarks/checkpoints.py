"""A save's time and size, round trips of one env's state, and how both grow with the envs."""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
from figures import installed, print_table, race_parser

import envloom
from envloom.bench.actions import draw_actions
from envloom.bench.timing import race, timed

ENVS = {"cartpole-16": "CartPole-v1", "cheetah-64": "HalfCheetah-v5", "atari-16": "ALE/Breakout-v5"}
POOL_ENVS, WARM_STEPS = 16, 100
SIZES = (100, 1000, 10_000)


def played(name: str, num_envs: int) -> envloom.Pool:
    pool = envloom.make(name, num_envs, seed=0)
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


def main() -> None:
    args = race_parser(__doc__, rounds=7).parse_args()
    files, trips = [], []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "envs")
        for name in (ENVS[workload.name] for workload in installed(ENVS)):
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
