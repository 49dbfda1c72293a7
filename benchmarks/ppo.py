"""SB3's PPO, end to end, on ``envloom.VecEnv`` against ``DummyVecEnv`` and ``SubprocVecEnv``."""

import dataclasses
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from time import perf_counter

from figures import compare, installed, positive, print_table, race_parser, resized

import envloom
from envloom.bench.timing import Play
from envloom.bench.workloads import Workload
from envloom.shared.system import usable_cores

#: Each is a standard workload, at this many envs.
SIZES = {"cartpole-8": ("cartpole-16", 8), "hopper-16": ("hopper-16", 16)}
RIVALS = ("DummyVecEnv", "SubprocVecEnv")

# A shorter rollout than the default keeps turns short. The work per env step is the same.
ROLLOUT = 128


@contextmanager
def training(kind: str, workload: Workload, threads: int) -> Iterator[Play]:
    """A turn is one rollout and the update that follows it."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    # SB3 refuses the unbounded action space of ClipAction, and clips actions itself.
    wrappers = tuple(each for each in workload.wrappers if each != "gymnasium.wrappers:ClipAction")
    workload = dataclasses.replace(workload, wrappers=wrappers)
    vec_env = {
        "envloom": envloom.VecEnv,
        "DummyVecEnv": DummyVecEnv,
        "SubprocVecEnv": partial(SubprocVecEnv, start_method="fork"),
    }[kind]
    with closing(vec_env([workload.make_env] * workload.num_envs)) as envs:
        torch.set_num_threads(threads)
        model = PPO("MlpPolicy", envs, n_steps=ROLLOUT, seed=0, device="cpu")
        steps = ROLLOUT * workload.num_envs

        def play(seconds: float) -> float:
            start = perf_counter()
            model.learn(steps, reset_num_timesteps=False)
            return steps / (perf_counter() - start)

        yield play


def main() -> None:
    parser = race_parser(__doc__, SIZES)
    parser.add_argument(
        "--threads", type=positive, default=usable_cores(), help="torch's; default: the cores"
    )
    args = parser.parse_args()
    rows = []
    for name, num_envs in (SIZES[each] for each in args.workload or SIZES):
        for workload in (resized(each, num_envs) for each in installed([name])):
            ours, *rivals = (
                partial(training, x, workload, args.threads) for x in ("envloom", *RIVALS)
            )
            for rival, lead in zip(RIVALS, compare(ours, rivals, args.rounds), strict=True):
                rows.append([workload.name, rival, *lead.cells])
    print_table(["workload", "rival", "envloom over it", "envloom, steps/s", "it"], rows)


if __name__ == "__main__":
    main()
