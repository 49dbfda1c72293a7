"""`stats()` of the latest episodes, and by task."""

import gymnasium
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


class Auction(gymnasium.Env):
    """Three seats, each of which is paid at every move of a game of two to five."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)
    num_seats = 3

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(2, 6))
        return 0, {"actor": 0}

    def step(self, action):
        self.left -= 1
        paid = self.np_random.integers(5, size=3) * np.array([1.0, -1.0, 3.0])
        return 0, 9.0, not self.left, False, {"actor": self.left % 3, "seat_rewards": paid}


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_each_seat_has_its_returns_through_subsets_a_death_and_a_load(autoreset):
    running, ended = np.zeros((3, 3)), []
    with make(Auction, 3, num_workers=1, autoreset=autoreset) as pool:
        pool.reset()
        for step in range(40):
            if step == 10:
                kill_worker(pool)
            if step == 21:
                state = pool.state_dict()
                pool.reset(env_ids=[0])
                pool.load_state_dict(state)
            batch = pool.step([0], [1]) if step % 3 == 2 else pool.step([0] * 3)
            running += batch.seat_rewards * batch.valid[:, None]
            ended += running[done := batch.terminated & batch.valid].tolist()
            running[done] = 0
        stats = pool.stats()
    means = np.mean(ended, axis=0)
    for key in "mean_return", "recent_return":
        assert [seat[key] for seat in stats["seats"]] == pytest.approx(means)
        assert stats[key] == stats["tasks"]["Auction"][key] == pytest.approx(means[0])
