"""Playing a pool, killing parts of it, and seeing all that it shows."""

import os
import signal

import numpy as np
import pytest
from gymnasium import spaces

import envloom
from tests.server.capture.stacks import plain
from tests.support import alive, wait_until

BOTH_PATHS = pytest.mark.parametrize("standby", [True, False], ids=["standby", "captured"])
FIELDS = [
    name
    for name, value in vars(envloom.Batch).items()
    if not name.startswith("_") and not callable(value)
]


def make(env, num_envs=2, **options):
    """By default, two envs that share a worker."""
    return envloom.make(env, num_envs, **{"num_workers": 1, "seed": 0, **options})


def shown(batch):
    fields = {name: getattr(batch, name) for name in FIELDS}
    return plain(
        fields | {"infos": list(batch.infos), "final_infos": list(batch.final_infos or ())}
    )


def random_actions(pool, batch, rng):
    space = pool.single_action_space
    if isinstance(space, spaces.Box):
        return rng.uniform(-1, 1, (len(batch), *space.shape)).astype(space.dtype)
    if batch.masks is None:
        return rng.integers(space.n, size=len(batch))
    return envloom.sample_legal(batch.masks | ~batch.masks.any(axis=1, keepdims=True), rng=rng)


def play(pool, steps, before_step=lambda step: None):
    """Yields what each batch shows."""
    rng, batch = np.random.default_rng(0), pool.reset()
    for step in range(steps):
        before_step(step)
        batch = pool.step(random_actions(pool, batch, rng))
        yield shown(batch)


def assert_same_rows(actual, expected):
    for step, (one, other) in enumerate(zip(actual, expected, strict=True)):
        assert one == other, f"step {step}: {[x for x in one if one[x] != other[x]]} differ"


def worker_stats(pool):
    return pool.stats()["workers"][0]


def standby_of(pool):
    """Once the worker is between two commands, and so in no renewal."""
    pool.get_attr("__doc__")
    return worker_stats(pool)["standby_pid"]


def kill(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(alive, pids)))


def kill_worker(pool):
    """Returns when the coordinator knows."""
    restarts = pool.stats()["restarts"]
    kill(pool.worker_pids[0])
    wait_until(lambda: pool.stats()["restarts"] > restarts)


def losses(pool):
    stats = pool.stats()
    return stats["state_lost"], stats["collateral"]
