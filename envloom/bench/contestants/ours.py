"""envloom's own contestants: the native API and the two adapters."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

import envloom
from envloom.bench.actions import draw_actions, first_rows
from envloom.bench.contestants.peers import vector_env_step
from envloom.bench.timing import Play, Step, timed
from envloom.bench.workloads import Workload


def make_pool(workload: Workload, **options: Any) -> "envloom.Pool":
    """A pool with the defaults, but for what the workload itself and ``options`` say."""
    if workload.waits:
        options.setdefault("num_workers", workload.num_envs)
    return envloom.make(
        workload.env,
        workload.num_envs,
        env_kwargs=dict(workload.env_kwargs) or None,
        wrappers=workload.wrappers,
        batched=workload.batched,
        seed=0,
        **options,
    )


@contextmanager
def native(workload: Workload, **options: Any) -> Iterator[Play]:
    """``step``, or ``send`` and ``recv`` if a ``batch_size`` is among the options."""
    with make_pool(workload, **options) as pool:
        yield partial(timed, (ready_first_step if "batch_size" in options else pool_step)(pool))


@contextmanager
def gymnasium_adapter(workload: Workload) -> Iterator[Play]:
    """In the autoreset mode that Gymnasium's own vector envs default to."""
    with make_pool(workload, autoreset="next_step") as pool:
        envs = pool.as_gymnasium()
        yield partial(timed, vector_env_step(envs, pool.single_action_space, pool.num_envs))


@contextmanager
def sb3_adapter(workload: Workload) -> Iterator[Play]:
    with make_pool(workload) as pool:
        envs = pool.as_sb3()
        yield partial(timed, vector_env_step(envs, pool.single_action_space, pool.num_envs))


def pool_step(pool: "envloom.Pool") -> Step:
    """Reset ``pool``, and return a function that steps all of it."""
    batch = pool.reset()
    rows = len(batch.rewards)
    actions = cycle(draw_actions(pool.single_action_space, rows))
    legal = _legal_policy(pool, batch)

    def step() -> int:
        nonlocal batch
        batch = pool.step(legal(batch) if legal else next(actions))
        # Peers hand over these four with every step, so fetching them is on the clock.
        _ = batch.obs, batch.rewards, batch.terminated, batch.truncated
        return rows

    return step


def ready_first_step(pool: "envloom.Pool") -> Step:
    """Reset ``pool``, and return a function that answers the rows that came back last."""
    batch = pool.reset()
    actions = cycle(draw_actions(pool.single_action_space, len(batch.rewards)))
    legal = _legal_policy(pool, batch)

    def step() -> int:
        nonlocal batch
        env_ids = batch.env_id
        pool.send(legal(batch) if legal else first_rows(next(actions), len(env_ids)), env_ids)
        batch = pool.recv()
        _ = batch.obs, batch.terminated, batch.truncated
        return len(batch.rewards)

    return step


def _legal_policy(
    pool: "envloom.Pool", first: "envloom.Batch"
) -> "Callable[[envloom.Batch], np.ndarray] | None":
    """Random legal moves for an env with a mask, where blind ones would time the fault path."""
    if first.masks is None:
        return None
    rng = np.random.default_rng(0)
    weights = cycle(1 + rng.random((16, *first.masks.shape), np.float32))
    space: Any = pool.single_action_space
    start = getattr(space, "start", 0)
    # A MultiDiscrete mask lists each part's choices in turn.
    splits = np.cumsum(space.nvec)[:-1] if hasattr(space, "nvec") else None

    def choose(batch: Any) -> np.ndarray:
        scores = batch.masks * next(weights)[: len(batch.masks)]
        if splits is None:
            return scores.argmax(axis=1) + start
        parts = np.split(scores, splits, axis=1)
        return np.stack([part.argmax(axis=1) for part in parts], axis=1) + start

    return choose
