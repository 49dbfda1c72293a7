"""`stats()` of the latest episodes, and by task."""

import numpy as np
import pytest

from tests.recovery.disturbing import kill_worker, make


@pytest.mark.parametrize("batched", [False, True])
def test_the_recent_return_is_of_each_envs_last_episodes(batched):
    ended = [[] for _ in range(40)]
    with make("CartPole-v1", 40, num_workers=2, batched=batched) as pool:
        pool.reset()
        assert pool.stats()["recent_return"] is None
        for step, actions in enumerate(np.random.default_rng(0).integers(2, size=(160, 40))):
            if step == 70:
                kill_worker(pool)
            batch = pool.step(actions * (step < 100))
            for env in np.flatnonzero(batch.terminated):
                ended[env].append(batch.episode_return[env])
        stats = pool.stats()
    latest = np.mean([each[-3:] for each in ended])
    assert stats["recent_return"] == stats["recent_length"] == pytest.approx(latest)
    assert latest < 0.8 * stats["mean_return"]
    assert stats["tasks"]["CartPole-v1"]["episodes"] == stats["episodes"] == sum(map(len, ended))


def test_each_task_has_its_own_returns():
    tasks = ["CartPole-v1", "MountainCar-v0"] * 2
    with make(tasks, 4, num_workers=2, pad=True) as pool:
        pool.reset()
        rollout = pool.rollout(np.zeros((201, 4), int), 201)
        poles = rollout.episode_return[:, ::2][rollout.terminated[:, ::2]]
        by_task = pool.stats()["tasks"]
    assert by_task["MountainCar-v0"] == {
        "num_envs": 2,
        "episodes": 2,
        "mean_return": -200,
        "mean_length": 200,
        "recent_episodes": 2,
        "recent_return": -200,
        "recent_length": 200,
    }
    assert by_task["CartPole-v1"]["episodes"] == len(poles)
    assert by_task["CartPole-v1"]["mean_return"] == pytest.approx(poles.mean())
