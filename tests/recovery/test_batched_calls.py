"""Calls into a batched shard, between its last step and its worker's death."""

import numpy as np
import pytest

from envloom import Status
from envloom.server.envs import faulty
from envloom.shared.faults.call_log import MAX_CALL_BYTES
from tests.recovery.disturbing import kill_worker, losses, make

OTHER_SHARD = [2]


def tallied(**options):
    keywords = {"autoreset": "disabled", "step_faults": 0, "reset_faults": 0}
    return make(
        faulty.vector, 4, num_workers=2, batched=True, autoreset="disabled", env_kwargs=keywords,
        **options,
    )  # fmt: skip


def step(pool):
    pool.step(np.zeros(4, int))


def call_around_resets_elsewhere(pool):
    pool.set_attr("bonus", 770)
    pool.call("stir", 5)
    pool.set_attr("bonus", 12)
    pool.reset(env_ids=OTHER_SHARD)
    pool.call("stir", 6)
    pool.reset(env_ids=OTHER_SHARD)


def call_around_an_own_reset(pool):
    pool.call("stir", 5)
    pool.reset(env_ids=[0, 1])
    pool.call("stir", 6)


def call_into_a_crashed_shard(pool):
    with pytest.raises(Exception, match="end_process"):
        pool.call("end_process", env_ids=[0, 1])
    step(pool)
    call_around_resets_elsewhere(pool)


@pytest.mark.parametrize(
    "calls", [call_around_resets_elsewhere, call_around_an_own_reset, call_into_a_crashed_shard]
)
def test_a_rebuilt_shard_has_had_each_call_once(calls):
    def play(disturb):
        with tallied(standby=False) as pool:
            pool.reset()
            calls(pool)
            disturb(pool)
            return pool.get_attr("tally"), pool.get_attr("bonus"), losses(pool)

    assert play(kill_worker) == play(lambda pool: None)


def test_a_shard_that_had_more_calls_than_are_kept_says_that_it_lost_its_state():
    with tallied(standby=False) as pool:
        pool.reset()
        pool.set_attr("bonus", 1)
        pool.call("stir", 5)
        for _ in range(2):
            pool.set_attr("due", bytes(MAX_CALL_BYTES // 2 + 1), env_ids=[0, 1])
        pool.set_attr("bonus", 2)
        kill_worker(pool)
        statuses = pool.step(np.zeros(4, int)).engine_status
        assert statuses.tolist() == [Status.COLLATERAL] * 2 + [Status.OK] * 2
