"""A worker past `memory_limit` is recycled, and no episode is lost."""

import numpy as np
import pytest

import envloom
from tests.support.fault_envs import LENGTH, Leaky, act, make


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_a_leaking_worker_is_recycled_and_its_data_is_unchanged(autoreset, caplog):
    options = {"num_envs": 2, "num_workers": 1, "autoreset": autoreset}
    with make(**options) as reference:
        limit = reference.stats()["workers"][0]["memory_bytes"] + (40 << 20)
        with make(Leaky, env_kwargs={"leak": 300_000}, memory_limit=limit, **options) as pool:
            for each in (pool, reference):
                each.reset()
                each.set_attr("difficulty", 3.0)
            pids = set()
            for _ in range(6 * LENGTH):
                batch, expected = pool.step(act(pool)), reference.step(act(pool))
                for name in ("obs", "valid", "engine_status", "episode_return", "episode_index"):
                    assert np.array_equal(getattr(batch, name), getattr(expected, name)), name
                pids.update(pool.worker_pids)
                assert pool.stats()["workers"][0]["memory_bytes"] < limit + (20 << 20)
            stats = pool.stats()
    assert stats["recycles"] >= len(pids) - 1 >= 2
    assert (stats["panics"], stats["restarts"], stats["collateral"]) == (0, 0, 0)
    assert "memory_limit" in caplog.text


def test_an_episode_that_alone_leaks_past_the_limit_is_not_recycled_at_every_step():
    with make(num_envs=1, num_workers=1) as probe:
        limit = probe.stats()["workers"][0]["memory_bytes"] + (8 << 20)
    with make(Leaky, 1, num_workers=1, env_kwargs={"leak": 1 << 20}, memory_limit=limit) as pool:
        pool.reset()
        for _ in range(LENGTH):
            assert pool.step(act(pool)).valid.all()
        assert 1 <= pool.stats()["recycles"] < LENGTH // 5


def test_a_limit_that_a_new_worker_already_passes_is_refused():
    with pytest.raises(envloom.EnvloomError, match="memory_limit: expected more than"):
        make(memory_limit="1MB")
