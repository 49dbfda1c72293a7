"""make_cluster on two raylets of this machine, against a Ray actor per env and the local pool.

It ends by printing the tables of docs/cluster.md.
"""

import dataclasses
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any

import gymnasium
import ray
from figures import installed, positive, race_parser, show
from loopback_ray import loopback_cluster
from rollouts import STEPS, rollout_step

import envloom
from envloom.bench.actions import draw_actions
from envloom.bench.contestants.ours import make_pool, pool_step
from envloom.bench.machine import this_machine
from envloom.bench.timing import PLAY_SECONDS, Play, Score, Step, race, timed
from envloom.bench.workloads import Workload
from envloom.server.envs.idle import IdleEnv
from envloom.shared.system import usable_cores

NODES = 2
# What the estimate assumes.
NODE_CORES = 8
LINK_BYTES_PER_SECOND = 10e9 / 8
WAYS: dict[str, Callable[[envloom.Pool], Step]] = {
    "step": pool_step,
    "rollout": partial(rollout_step, steps=STEPS),
}


class BusyEnv(IdleEnv):
    """A step takes 1 ms of CPU time, so it does not hide what else wants the core."""

    def step(self, action: int) -> Any:
        end = time.thread_time() + 0.001
        while time.thread_time() < end:
            pass
        return super().step(action)


@ray.remote(num_cpus=0, enable_task_events=False)
class EnvActor:
    def __init__(self, workload: Workload, seed: int) -> None:
        self.env = workload.make_env()
        self.env.reset(seed=seed)

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            obs, _ = self.env.reset()
        return obs, reward, terminated, truncated, info


@contextmanager
def actor_per_env(workload: Workload, space: Any) -> Iterator[Play]:
    """It is not charged for stacking the observations."""
    actors = [EnvActor.remote(workload, seed) for seed in range(workload.num_envs)]
    actions = cycle(draw_actions(space, len(actors)))

    def step() -> int:
        pairs = zip(actors, next(actions), strict=True)
        return len(ray.get([actor.step.remote(action) for actor, action in pairs]))

    try:
        step()  # waits until all have started
        yield partial(timed, step)
    finally:
        for actor in actors:
            ray.kill(actor)


@dataclasses.dataclass(frozen=True)
class Measured:
    title: str
    against_local: Score
    local_rate: float
    bytes_per_step: float  # of one env, both ways, without Ray's own framing
    cpu_per_step: float  # of the learner, Ray's threads included
    cpu_share: float  # the learner's, of all the cores


def open_cluster(workload: Workload) -> envloom.Pool:
    return envloom.make_cluster(workload.env, workload.num_envs, seed=0, num_nodes=NODES)


def traffic(pool: envloom.Pool) -> tuple[int, int]:
    stats = pool.stats()
    return stats["env_steps"], sum(x["bytes_sent"] + x["bytes_received"] for x in stats["nodes"])


def measure(workload: Workload, way: str, rounds: int) -> Measured:
    with make_pool(workload) as local, open_cluster(workload) as pool:
        reference, play = (partial(timed, WAYS[way](each)) for each in (local, pool))
        result = race(reference, {"cluster": play}, rounds)
        before, began, cpu = traffic(pool), time.perf_counter(), time.process_time()
        play(2 * rounds * PLAY_SECONDS)
        cpu, seconds = time.process_time() - cpu, time.perf_counter() - began
        steps, size = (now - then for now, then in zip(traffic(pool), before, strict=True))
    costs = size / steps, cpu / steps, cpu / seconds / usable_cores()
    title = f"`{workload.name}` | {way}"
    return Measured(title, result.scores["cluster"], result.reference_rate, *costs)


def against_actors(workload: Workload, rounds: int) -> tuple[Score, float]:
    with open_cluster(workload) as pool, actor_per_env(workload, pool.single_action_space) as peer:
        result = race(peer, {"cluster": partial(timed, pool_step(pool))}, rounds)
    return result.scores["cluster"], result.reference_rate


def ratio(score: Score) -> str:
    return f"{score.ratio:.2f} ({score.quartiles[0]:.2f} to {score.quartiles[1]:.2f})"


def measured_row(x: Measured) -> str:
    return (
        f"| {x.title} | {x.against_local.steps_per_second:,.0f} | {ratio(x.against_local)} "
        f"| {x.bytes_per_step:,.0f} | {1e6 * x.cpu_per_step:,.1f} | {x.cpu_share:.1%} |"
    )


def calculated_row(x: Measured) -> str:
    node_rate = NODE_CORES * x.local_rate / usable_cores()
    limits = 1 / x.cpu_per_step, LINK_BYTES_PER_SECOND / x.bytes_per_step
    rates = (node_rate, *limits, min(limits) / node_rate)
    return f"| {x.title} | {' | '.join(f'{two_digits(rate):,.10g}' for rate in rates)} |"


def two_digits(value: float) -> float:
    return float(f"{value:.2g}")


def markdown(rows: list[Measured], comparison: str) -> str:
    machine = this_machine()
    return "\n".join(
        [
            f"{machine.cpu}, {machine.cores} cores, Python {machine.python}, Ray {ray.__version__}",
            "",
            "| workload | by | env steps/s | over a local pool | bytes, `b` | learner's µs, `c` "
            "| learner's share of the CPU |",
            "|---|---|---|---|---|---|---|",
            *map(measured_row, rows),
            "",
            comparison,
            "",
            f"Calculated for {NODE_CORES} cores a node and {LINK_BYTES_PER_SECOND:g} bytes/s:",
            "",
            "| workload | by | one node, `k / t` | learner, `1 / c` | link, `B / b` | nodes |",
            "|---|---|---|---|---|---|",
            *map(calculated_row, rows),
        ]
    )


def main() -> None:
    parser = race_parser(__doc__)
    parser.add_argument("--envs", type=positive, help="for every workload, for a quick look")
    args = parser.parse_args()
    if args.envs is not None and args.envs < NODES:
        parser.error(f"--envs: expected at least {NODES} but received {args.envs}")
    busy = Workload("busy-1ms-64", "envloom/Busy-v0", 64)
    gymnasium.register(busy.env, BusyEnv)
    workloads = {x.name: x for x in [busy, *installed(["cheetah-64", "pong-16"])]}
    if args.envs:
        for name, x in workloads.items():
            resized = f"{name.rpartition('-')[0]}-{args.envs}"
            workloads[name] = dataclasses.replace(x, name=resized, num_envs=args.envs)

    with loopback_cluster([max(usable_cores() // NODES, 1)] * NODES) as cluster:
        ray.init(cluster.address, log_to_driver=False)
        rows = [measure(workloads.pop(busy.name), "step", args.rounds)]
        score = rows[0].against_local
        show(f"{busy.name}, of the local pool", ratio(score), "0.8", score.ratio >= 0.8)
        rows += [measure(x, way, args.rounds) for x in workloads.values() for way in WAYS]
        comparison = "One Ray actor per env was not measured: MuJoCo is missing."
        if cheetah := workloads.get("cheetah-64"):  # last, since idle actors use some CPU too
            score, rate = against_actors(cheetah, args.rounds)
            show(f"{cheetah.name}, times an actor per env", ratio(score), "3", score.ratio >= 3)
            comparison = (
                f"On `{cheetah.name}` the cluster is {ratio(score)} times as fast as one Ray actor "
                f"per env: {score.steps_per_second:,.0f} against {rate:,.0f}."
            )
    print(f"\n{markdown(rows, comparison)}")


if __name__ == "__main__":
    main()
