"""How time per env-step and memory per env grow from 1,000 to 10,000 CartPoles."""

from contextlib import ExitStack
from functools import partial

import gymnasium
import numpy as np
from figures import race_parser, show
from usage import family, memory

from envloom.bench.contestants.bare_loop import limit
from envloom.bench.contestants.ours import make_pool, native
from envloom.bench.driver import Driver, in_fresh_process, wait_built
from envloom.bench.results import format_ratio
from envloom.bench.timing import PLAY_SECONDS, Score
from envloom.bench.workloads import Workload
from envloom.shared.system import usable_cores

FEW, MANY = 1000, 10_000
STEPS = 20


def cartpoles(num_envs: int) -> Workload:
    return Workload(f"cartpole-{num_envs}", "CartPole-v1", num_envs)


def time_growth(rounds: int) -> tuple[Score, Score]:
    """Time per env-step with many envs over that with few: the pool's, then the limit's."""
    builds = [
        partial(build, cartpoles(count))
        for build in (native, partial(limit, processes=usable_cores()))
        for count in (FEW, MANY)
    ]
    with ExitStack() as stack:
        drivers = [stack.enter_context(Driver(build)) for build in builds]
        wait_built(drivers)
        rates = [[driver.play(PLAY_SECONDS) for driver in drivers] for _ in range(rounds + 1)]
    pool_few, pool_many, bare_few, bare_many = zip(*rates[1:], strict=True)
    return Score.of(pool_few, pool_many), Score.of(bare_few, bare_many)


def pool_memory(num_envs: int) -> float:
    with make_pool(cartpoles(num_envs)) as pool:
        pool.reset()
        for _ in range(STEPS):
            pool.step(np.zeros(num_envs, np.int64))
        return memory(family(pool.server_pid))


def bare_memory(num_envs: int) -> float:
    envs = [gymnasium.make("CartPole-v1") for _ in range(num_envs)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
        for _ in range(STEPS):
            if any(env.step(0)[2:4]):
                env.reset()
    return memory(family())


def main() -> None:
    args = race_parser(__doc__).parse_args()
    pool, bare = time_growth(args.rounds)
    goal = f"no more than the bare loop's {format_ratio(bare)}"
    show("growth of time per env-step", format_ratio(pool), goal, pool.ratio <= bare.ratio)

    # Interpreters would dwarf 1,000 CartPoles, so take away what an env per core needs.
    base, growth, texts = usable_cores(), [], []
    for measure in (pool_memory, bare_memory):
        total = {count: in_fresh_process(partial(measure, count)) for count in (base, FEW, MANY)}
        few, many = ((total[count] - total[base]) / (count - base) for count in (FEW, MANY))
        growth.append(many / few)
        texts.append(f"{many / few:.2f} ({few / 1000:.1f} kB to {many / 1000:.1f} kB)")
    goal = f"no more than the bare loop's {texts[1]}"
    show("growth of memory per env", texts[0], goal, growth[0] <= growth[1])


if __name__ == "__main__":
    main()
