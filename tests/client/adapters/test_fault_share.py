"""A learner that cannot drop a row rides out rare faults, and is stopped by frequent ones."""

import functools

import numpy as np
import pytest

import envloom
from envloom.client.adapters.fault_share import Allowance
from tests.support import serving
from tests.support.evaluation_envs import Cliff
from tests.support.inline_pools import closing_inline_pools, inline  # noqa: F401


def episodes_until_stopped(period, clean_before=0):
    allowance = Allowance()
    allowance.earn(clean_before)
    for _ in range(2000):
        allowance.earn(period)
        if allowance.spend(1, 1):
            return allowance.episodes - clean_before
    return None


def test_one_episode_in_a_hundred_is_allowed_past_the_first_few():
    assert [episodes_until_stopped(x) for x in (1, 50, 100)] == [11, 1050, None]
    assert episodes_until_stopped(1, clean_before=10**9) == 102
    assert not Allowance().spend(500, 1)


def gymnasium_step(pool):
    envs = pool.as_gymnasium()
    envs.reset()
    return lambda action: envs.step(np.array([action]))


def sb3_step(pool):
    pytest.importorskip("stable_baselines3")
    envs = pool.as_sb3()
    envs.reset()
    return lambda action: envs.step(np.array([action]))


def tianshou_step(pool):
    pytest.importorskip("tianshou")
    envs = pool.as_tianshou()
    return lambda action: (envs.reset(), envs.step(np.array([action])))


def torchrl_step(pool):
    pytest.importorskip("torchrl")
    envs = pool.as_torchrl()
    return lambda action: envs.step(envs.reset().set("action", envs.action_spec.zero() + action))


def take(step, actions):
    for action in actions:
        step(action)


@pytest.mark.parametrize("adapt", [gymnasium_step, sb3_step, tianshou_step, torchrl_step])
def test_every_adapter_raises_and_can_go_on(adapt):
    with inline(Cliff, 1) as pool:
        step = adapt(pool)
        take(step, [0] * 80 + [0, 1] * 11)
        with pytest.raises(envloom.FaultBudgetError, match=r"12 of 104.*fault_reward") as raised:
            take(step, [0, 1])
        assert "a bug" in raised.value.panic.message and not raised.value.batch.valid.any()
        step(0)


@pytest.mark.parametrize("choice", [{"fault_reward": 0.0}, {"fault_budget": 10}])
def test_a_choice_that_equals_the_default_counts(choice):
    with inline(Cliff, 1, **choice) as pool:
        take(gymnasium_step(pool), [0, 1] * 20)
        assert pool.stats()["panics"] == 20


def test_a_served_pool_tells_its_learners_what_was_chosen():
    serve = functools.partial(serving, "tests.support.evaluation_envs:Cliff", "-n", 1)
    with serve("--fault-budget", 10), envloom.connect("test") as pool:
        take(gymnasium_step(pool), [0, 1] * 12)
    with serve(), envloom.connect("test") as pool, pytest.raises(envloom.FaultBudgetError):
        take(gymnasium_step(pool), [0, 1] * 12)
