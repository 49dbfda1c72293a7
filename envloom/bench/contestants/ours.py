"""envloom's own contestants: the native API and the two adapters."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from operator import itemgetter
from typing import Any

import numpy as np

import envloom
from envloom.bench.actions import draw_actions
from envloom.bench.contestants.peers import vector_env_step
from envloom.bench.timing import Play, Step, timed
from envloom.bench.workloads import Workload
from envloom.shared.spaces.leaves import map_tree


def make_pool(workload: Workload, **options: Any) -> "envloom.Pool":
    """A pool with the defaults, but for what the workload itself and ``options`` say."""
    return envloom.make(workload.env, workload.num_envs, **workload.options | options)


@contextmanager
def native(workload: Workload, policy_seconds: float = 0, **options: Any) -> Iterator[Play]:
    """Plays by ``step``, or by ``send`` and ``recv``. The policy waits so long for each batch."""
    with make_pool(workload, **options) as pool:
        step = pool_step(pool, ready_first=takes_turns(options))

        def wait_and_step() -> int:
            time.sleep(policy_seconds)
            return step()

        yield partial(timed, wait_and_step if policy_seconds else step)


def takes_turns(options: Mapping[str, object]) -> bool:
    """Tells whether a pool with these options returns some envs while the others step."""
    return "batch_size" in options or "groups" in options


@contextmanager
def adapted(adapter: str, autoreset: str, workload: Workload) -> Iterator[Play]:
    """Through the pool's method of that name."""
    with make_pool(workload, autoreset=autoreset) as pool:
        yield partial(timed, vector_env_step(getattr(pool, adapter)(), pool.single_action_space))


def pool_step(pool: "envloom.Pool", *, ready_first: bool = False) -> Step:
    """Reset ``pool``, and return a function that answers the rows that came back last."""
    batch = pool.reset()
    actions = cycle(draw_actions(pool.single_action_space, len(batch.rewards)))
    legal = _legal_policy(pool, batch)

    def step() -> int:
        nonlocal batch
        if ready_first:
            env_ids = batch.env_id
            first_rows = itemgetter(slice(len(env_ids)))
            pool.send(legal(batch) if legal else map_tree(first_rows, next(actions)), env_ids)
            batch = pool.recv()
        else:
            batch = pool.step(legal(batch) if legal else next(actions))
        # Peers hand over these four with every step, so fetching them is on the clock.
        _ = batch.obs, batch.terminated, batch.truncated
        return len(batch.rewards)

    return step


def _legal_policy(
    pool: "envloom.Pool", first: "envloom.Batch"
) -> "Callable[[envloom.Batch], np.ndarray] | None":
    """Random legal moves for an env with a mask, where blind ones would time the fault path.

    It is on the clock, and ``sample_legal`` takes ten times as long on a small batch.
    """
    if first.masks is None:
        return None
    rng = np.random.default_rng(0)
    weights = cycle(1 + rng.random((16, *first.masks.shape), np.float32))
    space: Any = pool.single_action_space
    start = getattr(space, "start", 0)
    # A MultiDiscrete mask lists each part's choices in turn.
    splits = np.cumsum(space.nvec)[:-1] if hasattr(space, "nvec") else None

    def choose(batch: "envloom.Batch") -> np.ndarray:
        masks = np.asarray(batch.masks)
        scores = masks * next(weights)[: len(masks)]
        if splits is None:
            return scores.argmax(axis=1) + start
        parts = np.split(scores, splits, axis=1)
        return np.stack([part.argmax(axis=1) for part in parts], axis=1) + start

    return choose
