"""Other libraries' vector envs. Each library is imported only in its own driver process."""

import os
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import cycle
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from envloom.bench.actions import draw_actions
from envloom.bench.timing import Play, Step, timed
from envloom.bench.workloads import Workload


def vector_env_step(envs: Any, action_space: gymnasium.Space, **reset: int) -> Step:
    """Reset a Gymnasium or SB3 vector env, and return a function that steps it."""
    envs.reset(**reset)
    num_envs = envs.num_envs
    actions = cycle(draw_actions(action_space, num_envs))

    def step() -> int:
        envs.step(next(actions))
        return num_envs

    return step


@contextmanager
def gymnasium_vector(kind: Callable[..., VectorEnv], workload: Workload) -> Iterator[Play]:
    with closing(kind([workload.make_env] * workload.num_envs, copy=False)) as envs:
        yield partial(timed, vector_env_step(envs, envs.single_action_space))


@contextmanager
def own_vector_env(workload: Workload, **overrides: int) -> Iterator[Play]:
    """A batched workload's vector env, whole and in the learner's process."""
    kwargs: dict[str, Any] = {**workload.env_kwargs, **overrides}
    envs = gymnasium.make_vec(workload.env, workload.num_envs, "vector_entry_point", **kwargs)
    with closing(envs):
        yield partial(timed, vector_env_step(envs, envs.single_action_space))


@contextmanager
def sb3_subprocess(workload: Workload) -> Iterator[Play]:
    from stable_baselines3.common.vec_env import SubprocVecEnv

    workload.make_env().close()  # Import the env's modules once, before the forks.
    with closing(SubprocVecEnv([workload.make_env] * workload.num_envs, "fork")) as envs:
        yield partial(timed, vector_env_step(envs, envs.action_space))


@contextmanager
def envpool(workload: Workload, num_threads: int, batch_size: int) -> Iterator[Play]:
    import envpool as library

    assert workload.envpool is not None
    envs = library.make_gymnasium(
        num_envs=workload.num_envs,
        num_threads=num_threads,
        batch_size=batch_size,
        **workload.envpool,
    )
    space = envs.action_space
    dtype = np.int32 if isinstance(space, gymnasium.spaces.Discrete) else space.dtype
    actions = cycle([batch.astype(dtype) for batch in draw_actions(space, batch_size)])
    envs.async_reset()

    def step() -> int:
        info = envs.recv()[-1]
        envs.send(next(actions), info["env_id"])
        return batch_size

    with closing(envs):
        yield partial(timed, step)


@contextmanager
def pufferlib(workload: Workload, num_workers: int, batch_size: int) -> Iterator[Play]:
    library = _import_pufferlib()

    def make_env(buf: Any = None, seed: int = 0) -> Any:
        return library.emulation.GymnasiumPufferEnv(workload.make_env(), buf=buf)

    count = workload.num_envs
    # Against stragglers, let it take whichever workers are ready, in any order.
    in_order = not workload.waits
    envs = library.vector.Multiprocessing(
        [make_env] * count,
        [()] * count,
        [{}] * count,
        count,
        num_workers=num_workers,
        batch_size=batch_size,
        zero_copy=in_order,
        sync_traj=in_order,
        overwork=True,
    )
    batches = draw_actions(envs.single_action_space, batch_size)
    actions = cycle([batch.astype(envs.actions.dtype) for batch in batches])

    def signal_workers(number: int) -> None:
        for process in envs.processes:
            os.kill(process.pid, number)

    def step() -> int:
        envs.send(next(actions))
        envs.recv()
        return batch_size

    def play(seconds: float) -> float:
        # Its idle workers spin, which would slow whoever plays next.
        signal_workers(signal.SIGCONT)
        rate = timed(step, seconds)
        signal_workers(signal.SIGSTOP)
        return rate

    try:
        envs.reset(seed=0)
        # With a partial batch, ``reset`` returns while some workers are still building envs.
        for _ in range(count // batch_size):
            step()
        signal_workers(signal.SIGSTOP)
        yield play
    finally:
        signal_workers(signal.SIGKILL)


def _import_pufferlib() -> ModuleType:
    """Importing it leaves a ``resources`` link in the working directory, so step aside."""
    home = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            import pufferlib.emulation
            import pufferlib.vector
        finally:
            os.chdir(home)
    return pufferlib
