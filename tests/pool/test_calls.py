"""``call``, ``get_attr``, ``set_attr``, ``render``, ``stats`` and wrappers."""

import json
import os
import sys
import threading

import gymnasium
import pytest

import envloom
from tests.support.comparing import assert_same
from tests.support.probes import Counter, Level


@pytest.fixture(scope="module")
def pool():
    wrappers = [Level, "tests.support.probes:PlusOne"]
    labels = [{"label": label} for label in "abc"]
    with envloom.make(Counter, 3, num_workers=2, wrappers=wrappers, env_kwargs=labels) as pool:
        yield pool


def test_set_attr_reaches_the_inner_wrapper_that_has_the_attribute(pool):
    pool.reset()
    pool.set_attr("level", 10, env_ids=[0, 2])
    assert pool.step([2, 2, 2]).rewards.tolist() == [21, 3, 21]  # Level first, then PlusOne
    assert pool.get_attr("level") == [10, 1, 10]


def test_results_are_in_the_order_of_env_ids(pool):
    assert pool.get_attr("label", [2, 0]) == ["c", "a"]
    assert pool.get_attr("label", 1) == ["b"]
    assert pool.get_attr("label", []) == []
    assert pool.call("label") == ["a", "b", "c"]


def test_call_passes_any_arguments(pool):
    results = pool.call("evaluate", lambda env, n, name: env.label * n + name, 2, name="!")
    assert results == ["aa!", "bb!", "cc!"]
    assert pool.call("evaluate", lambda _: os.getpid(), env_ids=[0, 2]) == pool.worker_pids


def test_large_values_go_both_ways(pool):
    value = os.urandom(3_000_000)
    assert pool.call("evaluate", lambda _, data: data[::-1], value) == [value[::-1]] * 3


def test_a_call_between_send_and_recv_waits_for_the_step_and_keeps_its_batch(pool):
    pool.reset()
    pool.send([4, 5, 6])
    assert pool.get_attr("steps") == [1, 1, 1]
    assert pool.recv().obs[:, 1].tolist() == [4, 5, 6]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda pool: pool.get_attr("lable"), AttributeError, "lable"),
        (lambda pool: pool.call("evaluate", lambda _: threading.Lock()), TypeError, "be pickled"),
        (lambda pool: pool.set_attr("label", threading.Lock()), TypeError, "cannot be sent"),
        (lambda pool: pool.call("evaluate", lambda _: 1 / 0), ZeroDivisionError, "by zero"),
        (lambda pool: pool.call("evaluate", lambda _: sys.exit(3)), envloom.EnvloomError, "Exit"),
        (lambda pool: pool.call("reset"), ValueError, r"use pool\.reset\(\)"),
        (lambda pool: pool.get_attr(3), TypeError, "name: expected a string but received 3"),
    ],
)
def test_a_failed_call_is_an_error_for_that_call_alone(pool, call, error, message):
    pool.reset()
    with pytest.raises(error, match=message):
        call(pool)
    assert pool.step([0, 0, 0]).obs[:, 0].tolist() == [1, 1, 1]
    assert pool.get_attr("label") == ["a", "b", "c"]
    assert pool.panics() == []


def test_an_envs_exception_names_the_env_and_has_its_traceback(pool):
    with pytest.raises(KeyError) as caught:
        pool.call("evaluate", lambda env: {"a": 1, "c": 3}[env.label])
    assert "'evaluate' failed in env 1" in str(caught.value.__cause__)
    assert "probes.py" in str(caught.value.__cause__)


def test_a_worker_that_breaks_outside_any_env_is_not_restarted_for_ever():
    def sabotage(_):
        sys.modules["envloom.server.shards.single.step"].step_envs = None

    with envloom.make(Counter, 1) as pool:
        pool.reset()
        pool.call("evaluate", sabotage)  # a setting, so restoring the env repeats it
        pool.send([0])
        assert pool.recv(30).engine_status.tolist() == [envloom.Status.COLLATERAL]
        assert pool.stats()["restarts"] == 3


def test_stats_are_a_snapshot_in_plain_data(pool):
    pool.reset()
    before = pool.stats()
    for _ in range(5):
        pool.step([0, 0, 0])
    after = pool.stats()
    assert after["env_steps"] - before["env_steps"] == 15
    assert [worker["pid"] for worker in after["workers"]] == pool.worker_pids
    assert [worker["num_envs"] for worker in after["workers"]] == [2, 1]
    assert json.loads(json.dumps(after)) == after


def test_render_gives_each_envs_frame():
    env = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    with envloom.make("CartPole-v1", 2, seed=0, env_kwargs={"render_mode": "rgb_array"}) as pool:
        pool.reset()
        for seed, frame in zip(range(2), pool.render(), strict=True):
            env.reset(seed=seed)
            assert_same(frame, env.render())
