"""make_cluster on two raylets of this machine, against a Ray actor per env and the local pool.

It ends by printing the measured section of docs/cluster.md.
"""

import dataclasses
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any

import gymnasium
import ray
from figures import installed, positive, race_parser, show
from loopback_ray import loopback_cluster

import envloom
from envloom.bench.actions import draw_actions
from envloom.bench.contestants.ours import native, pool_step
from envloom.bench.machine import this_machine
from envloom.bench.timing import PLAY_SECONDS, Play, Score, race, timed
from envloom.bench.workloads import Workload
from envloom.server.envs.idle import IdleEnv
from envloom.shared.system import usable_cores

NODES = 2
# What the estimate assumes.
NODE_CORES = 8
LINK_BYTES_PER_SECOND = 10e9 / 8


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
    workload: Workload
    against_local: Score
    local_rate: float
    bytes_per_env: float  # both ways, without Ray's own framing
    cpu_per_message: float  # of the learner, Ray's threads included


def open_cluster(workload: Workload) -> envloom.Pool:
    return envloom.make_cluster(workload.env, workload.num_envs, seed=0, num_nodes=NODES)


def traffic(pool: envloom.Pool) -> tuple[int, int]:
    nodes = pool.stats()["nodes"]
    sizes = (node["bytes_sent"] + node["bytes_received"] for node in nodes)
    return sum(node["messages"] for node in nodes), sum(sizes)


def measure(workload: Workload, rounds: int) -> Measured:
    with native(workload) as local, open_cluster(workload) as pool:
        play = partial(timed, pool_step(pool))
        result = race(local, {"cluster": play}, rounds)
        before, began = traffic(pool), time.process_time()
        play(rounds * PLAY_SECONDS)
        cpu = time.process_time() - began
        messages, size = (now - then for now, then in zip(traffic(pool), before, strict=True))
    env_steps = messages * workload.num_envs / NODES
    score = result.scores["cluster"]
    return Measured(workload, score, result.reference_rate, size / env_steps, cpu / messages)


def against_actors(workload: Workload, rounds: int) -> tuple[Score, float]:
    with open_cluster(workload) as pool, actor_per_env(workload, pool.single_action_space) as peer:
        result = race(peer, {"cluster": partial(timed, pool_step(pool))}, rounds)
    return result.scores["cluster"], result.reference_rate


def ratio(score: Score) -> str:
    return f"{score.ratio:.2f} ({score.quartiles[0]:.2f} to {score.quartiles[1]:.2f})"


def measured_row(x: Measured) -> str:
    rate = x.against_local.steps_per_second
    return (
        f"| `{x.workload.name}` | {rate:,.0f} | {x.local_rate:,.0f} | {ratio(x.against_local)} "
        f"| {1e3 * x.workload.num_envs / rate:.2f} | {x.bytes_per_env:,.0f} "
        f"| {1e3 * x.cpu_per_message:.2f} |"
    )


def estimated_row(x: Measured) -> str:
    node_rate = NODE_CORES * x.local_rate / usable_cores()
    limits = {
        "the learner's CPU": x.workload.num_envs / NODES / x.cpu_per_message,
        "the link": LINK_BYTES_PER_SECOND / x.bytes_per_env,
    }
    first = min(limits, key=limits.__getitem__)
    cells = " | ".join(f"{float(f'{rate:.2g}'):,.0f}" for rate in (node_rate, *limits.values()))
    return f"| `{x.workload.name}` | {cells} | {limits[first] / node_rate:.1f} | {first} |"


def markdown(rows: list[Measured], idle: Measured, comparison: str) -> str:
    machine = this_machine()
    return "\n".join(
        [
            f"Measured on two raylets of one machine: {machine.cpu}, {machine.cores} cores, "
            f"Python {machine.python}, Ray {ray.__version__}. Rates are env steps per second, and "
            "ratios are medians with their quartiles.",
            "",
            "| workload | cluster | local pool | ratio | ms per step | bytes per env step, `b` "
            "| learner's CPU ms per message, `c` |",
            "|---|---|---|---|---|---|---|",
            *map(measured_row, [*rows, idle]),
            "",
            comparison,
            "",
            f"**An estimate, not a measurement**, for nodes of {NODE_CORES} such cores, messages "
            f"of the sizes above, and a {LINK_BYTES_PER_SECOND * 8 / 1e9:g} Gbit/s link:",
            "",
            "| workload | one node, `k / t` | learner's limit, `n / c` | link's limit, `B / b` "
            "| nodes that fill it | first limit |",
            "|---|---|---|---|---|---|",
            *map(estimated_row, rows),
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
        rows = [measure(workload, args.rounds) for workload in workloads.values()]
        idle = measure(Workload("idle-2", "envloom.server.envs.idle:IdleEnv", NODES), args.rounds)
        score = rows[0].against_local
        show(f"{rows[0].workload.name}, of the local pool", ratio(score), "0.8", score.ratio >= 0.8)
        comparison = "One Ray actor per env was not measured: MuJoCo is missing."
        if cheetah := workloads.get("cheetah-64"):  # last, since idle actors use some CPU too
            score, rate = against_actors(cheetah, args.rounds)
            show(f"{cheetah.name}, times an actor per env", ratio(score), "3", score.ratio >= 3)
            comparison = (
                f"On `{cheetah.name}` the cluster is {ratio(score)} times as fast as one Ray actor "
                f"per env: {score.steps_per_second:,.0f} against {rate:,.0f}."
            )
    print(f"\n{markdown(rows, idle, comparison)}")


if __name__ == "__main__":
    main()
