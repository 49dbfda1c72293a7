"""The limit: the same envs in bare loops, with no copying and no barrier."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from multiprocessing.connection import Connection

import gymnasium
from gymnasium.vector.utils import batch_space, iterate

from envloom.bench.actions import draw_actions
from envloom.bench.contestants.peers import vector_env_step
from envloom.bench.timing import Play, Step, timed
from envloom.bench.workloads import Workload
from envloom.shared.system import allowed_cores, run_on


@contextmanager
def limit(workload: Workload, processes: int) -> Iterator[Play]:
    """Split the workload over ``processes`` bare loops, whose rates add up."""
    cores = allowed_cores()
    context = multiprocessing.get_context("fork")
    pipes: list[Connection] = []
    children = []

    def play(seconds: float) -> float:
        for pipe in pipes:
            pipe.send(seconds)
        return sum(pipe.recv() for pipe in pipes)

    try:
        for index in range(processes):
            ours, theirs = context.Pipe()
            seeds = range(index, workload.num_envs, processes)
            # Two loops that wake on one core would lower the limit, and flatter everyone.
            core = cores[index] if processes == len(cores) else None
            child = context.Process(target=_serve, args=(workload, seeds, core, theirs))
            child.start()
            theirs.close()
            children.append(child)
            pipes.append(ours)
        for pipe in pipes:
            pipe.recv()
        yield play
    finally:
        for child in children:
            child.kill()
            child.join()


def bare_loop(workload: Workload, seeds: range) -> Step:
    """Build one env per seed, and return a function that steps each of them once."""
    if workload.batched:
        vector = gymnasium.make_vec(
            workload.env, len(seeds), "vector_entry_point", **workload.env_kwargs
        )
        return vector_env_step(vector, vector.single_action_space, seed=seeds[0])
    envs = [workload.make_env() for _ in seeds]
    for env, seed in zip(envs, seeds, strict=True):
        env.reset(seed=seed)
    count, space = len(envs), envs[0].action_space
    # An env's speed depends on its action's type, so unpack them as SyncVectorEnv does.
    batched = batch_space(space, count)
    actions = cycle([list(iterate(batched, batch)) for batch in draw_actions(space, count)])

    def step() -> int:
        for env, action in zip(envs, next(actions), strict=False):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return count

    return step


def _serve(workload: Workload, seeds: range, core: int | None, pipe: Connection) -> None:
    if core is not None:
        run_on([core])
    step = bare_loop(workload, seeds)
    pipe.send(None)
    while True:
        pipe.send(timed(step, pipe.recv()))
