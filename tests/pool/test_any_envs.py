"""Ready-first calls for any envs, whatever their shards, and beside workers that are busy."""

import itertools

import numpy as np
import pytest

import envloom
from tests.drop_in.envs import Plain
from tests.recovery.disturbing import kill
from tests.support import wait_until


def cartpoles(**options):
    wrappers = ["gymnasium.wrappers:RecordEpisodeStatistics"]
    return envloom.make("CartPole-v1", 7, seed=0, wrappers=wrappers, **options)


def rows_of(batch):
    lengths = [batch.final_infos[k].get("episode", {}).get("l") for k in range(len(batch))]
    return zip(batch.obs.tolist(), batch.terminated, batch.valid, lengths, strict=True)


def test_envs_that_are_sent_in_any_groups_take_the_steps_of_a_synchronous_pool():
    with cartpoles(start_method="inline") as plain:
        plain.reset()
        expected = [list(rows_of(plain.step(np.ones(7, int)))) for _ in range(30)]
    rng, taken, idle = np.random.default_rng(0), np.zeros(7, int), set(range(7))
    with cartpoles(num_workers=2, batch_size=2) as pool:
        store = envloom.TransitionStore(1000)
        store.add(pool.reset())
        for turn in itertools.takewhile(lambda _: taken.min() < 30, itertools.count()):
            idle -= set(np.flatnonzero(taken == 30).tolist())
            for _ in range(2):
                if some := rng.permutation(sorted(idle))[: rng.integers(1, 5)].tolist():
                    pool.send([1] * len(some), some)
                    idle -= set(some)
            if turn == 30:
                kill(pool.worker_pids[0])
            store.add(batch := pool.recv())
            for env, row in zip(batch.env_id.tolist(), rows_of(batch), strict=True):
                assert env not in idle and row == expected[taken[env]][env]
                taken[env] += 1
                idle.add(env)
    assert len(store) == taken.sum() == 7 * 30


class Gated(Plain):
    gate = None

    def step(self, action):
        if self.gate:
            wait_until(self.gate.exists)
        return super().step(action)


def test_no_call_waits_for_another_workers_step(tmp_path):
    with envloom.make(Gated, 4, num_workers=2, batch_size=1, state_by="capture") as pool:
        pool.reset()
        pool.set_attr("gate", tmp_path / "open", [2])
        pool.send([0], [2])
        pool.send([0], [3])  # which waits its turn behind env 2
        with pytest.raises(envloom.UsageError, match="still stepping"):
            pool.send([0, 0], [1, 3])
        pool.send([0], [0])
        [state] = pool.get_state([0])
        assert pool.set_state([state], [1]).env_id.tolist() == [1]
        with pytest.raises(envloom.UsageError, match="still stepping"):
            pool.set_state([state], [0])
        assert pool.recv().env_id.tolist() == [0]
        pool.send([0])
        source = pool.recv().obs
        pool.send([0], [1])
        np.testing.assert_array_equal(pool.recv().obs, source)
        with pytest.raises(TimeoutError):
            pool.recv(timeout=0.01)
        (tmp_path / "open").touch()
        assert pool.get_attr("steps", [3]) == [1]
        assert [pool.recv().env_id.tolist() for _ in range(2)] == [[2], [3]]
        with pytest.raises(envloom.UsageError, match="nothing is stepping"):
            pool.recv()


def test_only_the_envs_that_are_sent_must_be_playing_and_a_batched_shard_steps_whole():
    options = {"num_workers": 1, "batch_size": 1, "start_method": "inline"}
    with envloom.make(Plain, 3, autoreset="disabled", **options) as pool:
        pool.reset()
        pool.send([1], [1])
        assert pool.recv().truncated.tolist() == [True]
        with pytest.raises(envloom.UsageError, match=r"envs \[1\] have ended"):
            pool.send([0, 0], [1, 2])
        pool.send([0], [2])
        assert pool.recv().valid.tolist() == [True]
    with envloom.make("CartPole-v1", 3, batched=True, **options) as pool:
        pool.reset()
        with pytest.raises(ValueError, match="steps as a whole"):
            pool.send([0], [1])
