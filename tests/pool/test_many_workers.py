"""A pool with more workers than cores, and than the commands that fit in one cache line."""

import numpy as np
import pytest

import envloom
from tests.recovery.disturbing import BOTH_PATHS, assert_same_rows, kill, losses, make, play
from tests.support import alive, descendants

WORKERS, ENVS = 12, 29  # so the shards differ in size


@pytest.fixture(scope="module")
def expected():
    with make("CartPole-v1", ENVS, start_method="inline") as pool:
        return list(play(pool, 50))


@BOTH_PATHS
def test_rows_are_exact_when_one_worker_or_some_or_all_are_killed(expected, standby):
    victims = {10: slice(-1, None), 20: slice(None, None, 2), 30: slice(None)}

    def disturb(step):
        if step in victims:
            kill(*pool.worker_pids[victims[step]])

    with make("CartPole-v1", ENVS, num_workers=WORKERS, standby=standby) as pool:
        assert len(set(pool.worker_pids)) == WORKERS
        assert_same_rows(play(pool, 50, disturb), expected)
        assert pool.stats()["restarts"] == 1 + WORKERS // 2 + WORKERS
        assert losses(pool) == (0, 0)
        processes = [pool.server_pid, *descendants(pool.server_pid)]
    assert not any(map(alive, processes))


def test_ready_first_gives_each_env_the_steps_of_a_synchronous_pool():
    with make("CartPole-v1", ENVS, start_method="inline") as plain:
        plain.reset()
        steps = [plain.step(np.full(ENVS, step % 2)).obs for step in range(40)]
    with envloom.make("CartPole-v1", ENVS, num_workers=WORKERS, seed=0, batch_size=5) as pool:
        pool.reset()
        pool.send(np.zeros(ENVS, int))
        taken = np.zeros(ENVS, int)
        while taken.min() < len(steps):
            batch = pool.recv()
            ids = batch.env_id
            for env, obs in zip(ids, batch.obs, strict=True):
                if taken[env] < len(steps):
                    np.testing.assert_array_equal(obs, steps[taken[env]][env])
            taken[ids] += 1
            pool.send(taken[ids] % 2, ids)
