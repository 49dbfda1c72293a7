"""envloom's own contestants: the native API and the two adapters."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from typing import Any

import envloom
from envloom.bench.actions import draw_actions
from envloom.bench.contestants.peers import vector_env_play
from envloom.bench.timing import Play, Step, timed
from envloom.bench.workloads import Workload
from envloom.client.learning.sampling import RandomPolicy
from envloom.shared.spaces.leaves import entry_of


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
        yield partial(timed, pool_step(pool, ready_first="batch_size" in options))


@contextmanager
def adapted(adapter: str, autoreset: str, workload: Workload) -> Iterator[Play]:
    """Through the pool's method of that name."""
    with make_pool(workload, autoreset=autoreset) as pool:
        yield vector_env_play(getattr(pool, adapter)(), pool.single_action_space)


def pool_step(pool: "envloom.Pool", *, ready_first: bool = False) -> Step:
    """Reset ``pool``, and return a function that answers the rows that came back last."""
    batch = pool.reset()
    actions = cycle(draw_actions(pool.single_action_space, len(batch.rewards)))
    # With a mask, blind actions would time the fault path.
    legal = None if batch.masks is None else RandomPolicy(pool.single_action_space, 0)

    def step() -> int:
        nonlocal batch
        if ready_first:
            env_ids = batch.env_id
            rows = slice(len(env_ids))
            pool.send(legal(batch) if legal else entry_of(next(actions), rows), env_ids)  # type: ignore[arg-type]
            batch = pool.recv()
        else:
            batch = pool.step(legal(batch) if legal else next(actions))
        # Peers hand over these four with every step, so fetching them is on the clock.
        _ = batch.obs, batch.terminated, batch.truncated
        return len(batch.rewards)

    return step
