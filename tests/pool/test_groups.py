"""Groups come back in the order in which they were sent, and play as under `step`."""

import numpy as np
import pytest

import envloom
from tests.support import serving
from tests.support.comparing import kill_worker
from tests.support.rollouts import assert_rollout_is, stepped


def leaning(batch, rng):
    return (batch.obs[:, 2] > 0).astype(int)


@pytest.fixture(scope="module")
def pool():
    with envloom.make("CartPole-v1", 10, groups=2, num_workers=3) as pool:
        yield pool


@pytest.fixture(scope="module")
def entries():
    with envloom.make("CartPole-v1", 10, start_method="inline", journal_size=0) as plain:
        return stepped(plain, plain.reset(seed=0), leaning, 60)[0]


def test_groups_alternate_and_each_env_plays_as_under_step(pool, entries):
    batch = pool.reset(seed=0)
    assert len(pool.worker_pids) == 4
    for turn in range(2 * len(entries) - 2):
        pool.send(leaning(batch, None))
        if turn == 31:
            kill_worker(pool, 2)
        batch, first = pool.recv(), turn % 2 * 5
        assert batch.env_id.tolist() == list(range(first, first + 5)) and batch.valid.all()
        assert np.array_equal(batch.obs, entries[turn // 2 + 1]["obs"][first : first + 5])


def test_the_order_is_that_of_sending(pool):
    pool.reset()
    pool.send([0] * 5, range(5, 10))
    pool.send([0] * 5, range(5))
    assert [pool.recv().env_id[0] for _ in range(2)] == [5, 0]


def test_a_group_is_never_split(pool):
    pool.reset()
    with pytest.raises(ValueError, match="expected whole groups but received 3 of 5"):
        pool.send([0] * 3, range(3))
    assert pool.reset(env_ids=[6]).env_id.tolist() == [5, 6, 7, 8, 9]
    assert pool.step([0] * 5).episode_length.tolist() == [1] * 5


def test_a_rollout_in_the_learner_asks_for_each_group_in_turn(pool, entries):
    asked = []

    def policy(batch, rng):
        asked.append(batch.env_id[0])
        return leaning(batch, rng), {"id": batch.env_id}

    pool.reset(seed=0)
    rollout = pool.rollout(policy, 40, where="learner")
    assert_rollout_is(rollout, entries[:40])
    assert asked == [0, 5] * 40 and (rollout.extras["id"] == np.arange(10)).all()
    assert_rollout_is(pool.rollout(leaning, 20), entries[40:])


def test_a_policy_that_fails_leaves_no_step_in_flight(pool):
    pool.reset()
    with pytest.raises(ZeroDivisionError):
        pool.rollout(lambda batch, _: [1 // (5 - int(batch.env_id[0]))] * 5, 9, where="learner")
    assert pool.reset(env_ids=[]).episode_length.tolist() == [1] * 5 + [0] * 5
    assert pool.rollout(leaning, 2, where="learner").valid.all()


def test_a_lease_has_the_groups_that_it_holds():
    with (
        serving("CartPole-v1", "-n", 6, "-w", 3, "--groups", 3),
        envloom.connect("test", 2) as one,
        envloom.connect("test", 4) as two,
    ):
        assert len(one.reset()) == len(one.step([0, 0])) == 2
        two.reset()
        assert two.step([0] * 4).env_id.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("options", "words"),
    [({"groups": 3}, r"divides num_envs \(4\)"), ({"groups": 2, "batch_size": 2}, "batch_size")],
)
def test_groups_that_cannot_be_formed_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        envloom.make("CartPole-v1", 4, **options)
