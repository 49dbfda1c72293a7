"""How long the step takes in which a worker is killed, early and late in long episodes."""

import dataclasses
import logging
import random
import tempfile
import threading
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import numpy as np
import psutil
from figures import chosen, positive, print_table, race_parser

import envloom
from envloom.bench.contestants.ours import make_pool

Policy = Callable[[np.ndarray], np.ndarray]


def balance(obs: np.ndarray) -> np.ndarray:
    return (obs @ (0.1, 0.5, 10, 2) > 0).astype(np.int64)


def never_serve(obs: np.ndarray) -> np.ndarray:
    """Breakout then runs to its limit of 27,000 steps."""
    return np.zeros(len(obs), np.int64)


#: Random actions would end an episode soon. These policies and arguments keep it going.
LONG_EPISODES = {
    "cartpole-64": (balance, {"max_episode_steps": 100_000}),
    "atari-16": (never_serve, {}),
}


class Death(NamedTuple):
    milliseconds: float
    oldest_episode: int  # in steps, among the killed worker's envs
    episodes_ended: int


class Learner:
    """Steps a pool, and keeps the age of each episode."""

    def __init__(self, pool: envloom.Pool, policy: Policy) -> None:
        self.pool, self.policy = pool, policy
        self.reset()

    def reset(self) -> None:
        self.batch = self.pool.reset()
        self.ages = np.zeros(len(self.batch.rewards), int)

    def step(self) -> float:
        actions = self.policy(self.batch.obs)
        start = perf_counter()
        self.batch = self.pool.step(actions)
        seconds = perf_counter() - start
        self.ages = np.where(self.batch.terminated | self.batch.truncated, 0, self.ages + 1)
        return seconds

    def step_for(self, seconds: float) -> None:
        end = perf_counter() + seconds
        while perf_counter() < end:
            self.step()

    def step_through_death(self, delay: float, worker: int) -> Death:
        """A timer does the killing, so that it may land anywhere in a step."""
        pids = self.pool.worker_pids
        victim, killing = psutil.Process(pids[worker]), threading.Event()
        timer = threading.Timer(delay, lambda: (killing.set(), victim.kill()))
        timer.start()
        while True:
            ages, times = self.ages, [self.step()]
            if killing.is_set():
                break
        timer.join()
        # The worker may have finished the step that was under way.
        times += [self.step(), self.step()]
        if victim.pid in self.pool.worker_pids:
            raise SystemExit("two steps returned before the worker was replaced")
        oldest = np.array_split(ages, len(pids))[worker].max()
        return Death(1000 * max(times), oldest, np.sum(self.ages < ages + len(times)))


def summary(deaths: list[Death]) -> list[str]:
    times, ages, ended = zip(*deaths, strict=True)
    median, tail = np.percentile(times, [50, 90])
    return [f"{np.median(ages):,.0f}", f"{median:.0f}", f"{tail:.0f}", f"{np.mean(ended):.1f}"]


def main() -> None:
    parser = race_parser(__doc__, LONG_EPISODES)
    parser.add_argument("--late", type=positive, default=10, help="seconds into the episodes")
    parser.add_argument("--gap-ms", type=positive, default=2000, help="longest wait for a kill")
    args = parser.parse_args()
    logging.getLogger("envloom").setLevel(logging.ERROR)  # These deaths are expected.
    rng, rows = random.Random(0), []
    for workload in chosen(args, LONG_EPISODES):
        policy, kwargs = LONG_EPISODES[workload.name]
        long = dataclasses.replace(workload, env_kwargs={**workload.env_kwargs, **kwargs})
        with (
            tempfile.TemporaryDirectory() as reports,
            make_pool(long, report_dir=reports, fault_budget=None) as pool,
        ):
            learner, workers = Learner(pool, policy), len(pool.worker_pids)
            for when in ("early", "late"):
                deaths = []
                for kill in range(args.rounds):
                    if when == "early":
                        learner.reset()
                    elif kill == 0:
                        learner.step_for(args.late)
                    delay = rng.uniform(0, args.gap_ms / 1000)
                    deaths.append(learner.step_through_death(delay, kill % workers))
                rows.append([workload.name, when, *summary(deaths)])
    headers = ["workload", "when", "episode's step", "median, ms", "90th percentile"]
    print_table([*headers, "episodes ended per kill"], rows)


if __name__ == "__main__":
    main()
