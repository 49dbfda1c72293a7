"""A rollout that was started runs while the learner does something else."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import envloom
from tests.support import wait_until

pytestmark = pytest.mark.parametrize("where", ["workers", "learner"])


def pushing(batch, rng):
    return rng.integers(2, size=len(batch))


def gated(folder):
    """It says that it has begun, and takes no step until the gate is opened."""

    def policy(batch, rng):
        (folder / "begun").touch()
        while not (folder / "open").exists():
            time.sleep(0.002)
        return np.zeros(len(batch), int)

    return policy


@pytest.fixture(scope="module")
def pool():
    with envloom.make("CartPole-v1", 4, num_workers=2) as pool:
        yield pool


def test_started_rollouts_equal_plain_ones_and_the_one_before_stays(pool, where):
    pool.reset(seed=0)
    expected = [pool.rollout(pushing, 600, where=where).obs for _ in range(4)]
    pool.reset(seed=0)
    handle = pool.start_rollout(pushing, 600, where=where)
    for obs in expected:
        rollout = handle.result()
        assert handle.done() and handle.result() is rollout
        handle = pool.start_rollout(pushing, 600, where=where)
        wait_until(handle.done)
        assert np.array_equal(rollout.obs, obs)
    handle.result()


def test_it_begins_at_once_and_other_calls_are_refused(pool, where, tmp_path):
    pool.reset()
    pool.step([0] * 4)
    handle = pool.start_rollout(gated(tmp_path), 3, where=where)
    wait_until((tmp_path / "begun").exists)
    assert not handle.done()
    with pytest.raises(TimeoutError):
        handle.result(0.01)
    for call in (
        *(pool.reset, pool.recv, pool.get_state, pool.render),
        lambda: pool.step(np.zeros(4, np.int64)),
        lambda: pool.start_rollout(pushing, 1),
        lambda: pool.evaluate(pushing, 1),
    ):
        with pytest.raises(envloom.UsageError, match="rollout is under way"):
            call()
    (tmp_path / "open").touch()
    assert handle.result().episode_length[:, 0].tolist() == [2, 3, 4]
    assert pool.step([0] * 4).episode_length.tolist() == [5] * 4


def test_a_save_meanwhile_holds_the_pool_after_the_rollout(pool, where, tmp_path):
    pool.reset(seed=1)
    handle = pool.start_rollout(pushing, 50, where=where)
    pool.save(tmp_path / "saved")
    last, following = handle.result().batch, pool.rollout(pushing, 20, where=where)
    assert np.array_equal(pool.load(tmp_path / "saved").obs, last.obs)
    assert np.array_equal(pool.rollout(pushing, 20, where=where).obs, following.obs)


@pytest.mark.parametrize("then", ["result", "reset"])
def test_after_ctrl_c_it_can_be_awaited_again_or_dropped(pool, where, then, tmp_path):
    pool.reset()
    handle = pool.start_rollout(gated(tmp_path), 5 if then == "result" else 10**6, where=where)
    wait_until((tmp_path / "begun").exists)
    job = handle._job

    def interrupt():
        wait_until(lambda: job.given_up)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        handle.result()
    (tmp_path / "open").touch()
    if then == "result":
        assert len(handle.result()) == 5
    pool.reset()
    assert pool.step([0] * 4).episode_length.tolist() == [1] * 4
    if then == "reset":
        with pytest.raises(envloom.UsageError, match="dropped"):
            handle.result()


def test_a_handle_that_was_not_kept_does_not_block_the_pool_for_good(pool, where):
    pool.reset()
    pool.start_rollout(pushing, 10**6, where=where)
    with pytest.raises(envloom.UsageError, match="handle was not kept"):
        pool.reset()
    assert not pool.reset().valid.any()


def test_the_policys_error_comes_from_result(pool, where):
    pool.reset()
    handle = pool.start_rollout(lambda batch, rng: 1 / 0, 3, where=where)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            handle.result()
    assert pool.step([0] * 4).valid.all()


def test_close_does_not_wait_for_the_rollouts_end(where):
    with envloom.make("CartPole-v1", 1) as pool:
        pool.reset()
        handle = pool.start_rollout(pushing, 10**7, where=where)
    assert handle.done()
    with pytest.raises(envloom.UsageError, match="closed"):
        handle.result()
