"""The limit: the same envs in bare loops, with no copying and no barrier."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import cycle
from multiprocessing.connection import Connection

import gymnasium
from gymnasium.vector.utils import batch_space, iterate
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from envloom.bench.actions import draw_actions
from envloom.bench.contestants.peers import vector_env_step
from envloom.bench.timing import Play, Step, timed
from envloom.bench.workloads import Workload
from envloom.shared.system import allowed_cores, run_on


def limit(workload: Workload, processes: int) -> AbstractContextManager[Play]:
    """Split the workload over ``processes`` bare loops."""
    return side_by_side(partial(bare_loop, workload), workload.num_envs, processes)


@contextmanager
def side_by_side(build: Callable[[range], Step], num_envs: int, processes: int) -> Iterator[Play]:
    """Loops that never wait for each other, so their rates add up. Each is built from its seeds."""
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
            seeds = range(index, num_envs, processes)
            # Two loops that wake on one core would lower the limit, and flatter everyone.
            core = cores[index] if processes == len(cores) else None
            child = context.Process(target=_serve, args=(build, seeds, core, theirs))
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


def unchecked_env(workload: Workload) -> gymnasium.Env:
    """An env whose steps skip Gymnasium's passive checkers, as they do in a pool."""
    env = workload.make_env()
    _skip_checkers(env)
    return env


def _skip_checkers(layer: gymnasium.Env) -> None:
    if isinstance(layer, gymnasium.Wrapper):
        _skip_checkers(layer.env)
        if isinstance(layer, OrderEnforcing | PassiveEnvChecker):
            vars(layer)["step"] = layer.env.step


def bare_loop(workload: Workload, seeds: range) -> Step:
    """Build one env per seed, and return a function that steps each of them once."""
    if workload.batched:
        vector = gymnasium.make_vec(
            workload.env, len(seeds), "vector_entry_point", **workload.env_kwargs
        )
        return vector_env_step(vector, vector.single_action_space, seed=seeds[0])
    envs = [unchecked_env(workload) for _ in seeds]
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


def _serve(
    build: Callable[[range], Step], seeds: range, core: int | None, pipe: Connection
) -> None:
    if core is not None:
        run_on([core])
    step = build(seeds)
    pipe.send(None)
    while True:
        pipe.send(timed(step, pipe.recv()))
