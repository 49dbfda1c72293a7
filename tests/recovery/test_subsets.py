"""`step(actions, env_ids)`: the others stand still, and recovery and replay hold."""

import numpy as np
import pytest

import envloom
from envloom.diagnosis.replay.replay import replay
from tests.diagnosis.envs import Lock
from tests.diagnosis.faulting import OPENING
from tests.recovery import stacks
from tests.recovery.disturbing import BOTH_PATHS, kill_worker, losses, make
from tests.server.capture.stacks import cartpole


class Alone:
    """One env in a plain loop."""

    def __init__(self, seed, mode):
        self.env, self.mode, self.ended = cartpole(), mode, False
        self.obs, self.reward = self.env.reset(seed=seed)[0], 0.0

    def step(self, action):
        """Whether it was a transition."""
        if self.ended:
            self.obs, self.reward, self.ended = self.env.reset()[0], 0.0, False
            return False
        self.obs, self.reward, terminated, truncated, _ = self.env.step(action)
        self.ended = terminated or truncated
        if self.ended and self.mode == "same_step":
            self.obs, self.ended = self.env.reset()[0], False
        return True


@BOTH_PATHS
@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_each_env_goes_its_own_way_through_kills(mode, standby):
    rng, twins, taken = np.random.default_rng(0), [Alone(i, mode) for i in range(5)], 0
    with make(cartpole, 5, num_workers=2, autoreset=mode, standby=standby) as pool:
        pool.reset()
        for step in range(300):
            if step % 70 == 9:
                kill_worker(pool)
            ids = rng.permutation(5)[: rng.integers(6)] if step % 10 else np.arange(5)
            actions, valid = rng.integers(2, size=len(ids)), np.zeros(5, bool)
            batch = pool.step(actions, ids if step % 10 else None)
            valid[ids] = [twins[i].step(action) for i, action in zip(ids, actions, strict=True)]
            taken += len(ids)
            assert batch.valid.tolist() == valid.tolist()
            assert np.array_equal(batch.obs, [x.obs for x in twins])
            assert np.array_equal(batch.rewards, np.float32([x.reward for x in twins]))
            assert not batch.engine_status.any()
        assert losses(pool) == (0, 0) and pool.stats()["env_steps"] == taken


def test_an_env_held_for_longer_than_the_journal_recovers_and_its_fault_replays():
    options = {"env_kwargs": {"length": 12}, "standby": False, "journal_size": 12}
    with make(Lock, **options) as pool:
        pool.reset()
        for number, action in enumerate(OPENING):
            for _ in range(9000 if number == 4 else 3):
                pool.step([0], env_ids=[0])
            if number == 6:
                kill_worker(pool)
            batch = pool.step([action], env_ids=[1])
        assert batch.engine_status.tolist() == [0, envloom.Status.PANIC]
        assert losses(pool) == (0, 0)
        assert replay(pool.panics()[-1].report_path).recurred


def test_wrong_subsets_are_refused_and_change_nothing():
    with make("CartPole-v1", 4, start_method="inline", autoreset="disabled") as pool:
        with pytest.raises(envloom.EnvloomError, match="reset"):
            pool.step([0], [0])
        batch = pool.reset()
        for actions, ids in ([0, 0], [1]), ([0, 0], [1, 1]), ([0], [4]):
            with pytest.raises(ValueError, match="expected"):
                pool.step(actions, ids)
        while not batch.terminated[2]:
            batch = pool.step([0], [2])
        with pytest.raises(envloom.EnvloomError, match=r"envs \[2\] have ended"):
            pool.step([0, 0], [1, 2])
        assert pool.step([0], [1]).episode_length.tolist() == [0, 1, batch.episode_length[2], 0]


def test_batched_shards_step_whole_or_not_at_all():
    with make(stacks.vector, 4, num_workers=2, batched=True, start_method="inline") as pool:
        first = pool.reset().copy()
        with pytest.raises(ValueError, match="all or none of envs 2 to 3"):
            pool.step([0, 0, 0], [0, 1, 2])
        batch = pool.step([0, 1], [2, 3])
        assert batch.valid.tolist() == [False, False, True, True]
        assert np.array_equal(batch.obs[:2], first.obs[:2])
