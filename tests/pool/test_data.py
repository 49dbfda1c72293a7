"""Data passes through the pool unchanged, whatever the env and the learner do with theirs."""

import datetime
import fractions
import random

import numpy as np
import pytest
from gymnasium.wrappers import TransformReward

import envloom
from envloom import Status
from tests.support.comparing import assert_same, kill_worker
from tests.support.probes import Counter, Puppet, Thrifty

ONES = np.ones((2, 2), np.float32)


@pytest.fixture(scope="module")
def counters():
    with envloom.make(Counter, 4, num_workers=2, env_kwargs={"length": 3}) as pool:
        yield pool


@pytest.fixture(scope="module")
def puppets():
    with envloom.make(Puppet, 4, num_workers=2, fault_budget=None) as pool:
        yield pool


@pytest.fixture(scope="module", params=["plain", "nested"])
def thrifty(request):
    kwargs = {"nested": request.param == "nested"}
    with envloom.make(Thrifty, 2, num_workers=1, env_kwargs=kwargs) as pool:
        yield pool


def array_in(obs):
    return obs["inner"][0] if isinstance(obs, dict) else obs


def test_final_obs_is_the_terminal_one_though_the_env_reuses_its_array(thrifty):
    thrifty.reset()
    for _ in range(3):
        batch = thrifty.step(ONES)
    assert_same(array_in(batch.final_obs), 3 * ONES)
    assert_same(array_in(batch.obs), 0 * ONES)
    assert batch.final_infos[1]["array"].tolist() == [3, 3]
    assert batch.infos[1]["array"].tolist() == [0, 0]


def test_an_env_may_keep_and_change_its_action(thrifty):
    thrifty.reset()
    actions = np.array([[1, 2], [3, 4]], np.float32)
    thrifty.step(actions)
    assert actions.tolist() == [[1, 2], [3, 4]]
    # The new worker replays the journal, and gets here only if that has the true actions.
    kill_worker(thrifty, 0)
    batch = thrifty.step(ONES)
    assert array_in(batch.obs).tolist() == [[2, 3], [4, 5]]
    assert batch.valid.all()
    kept = np.array(thrifty.get_attr("kept"))[:, -2:]
    assert kept.tolist() == [[[51, 52], [51, 51]], [[53, 54], [51, 51]]]


def test_the_batch_before_is_unchanged_while_the_next_step_runs(thrifty):
    thrifty.reset()
    before = thrifty.step(ONES)
    after = thrifty.step(ONES)
    assert_same((array_in(before.obs), array_in(after.obs)), (ONES, 2 * ONES))
    assert before.infos[0]["array"].tolist() == [1, 1]
    assert before.episode_length.tolist() == [1, 1]


def test_with_copy_every_batch_is_the_callers_own():
    with envloom.make(Counter, 2, copy=True, env_kwargs={"length": 3}) as pool:
        batches = [pool.reset(), *(pool.step([step, 9]) for step in range(1, 5))]
    assert [batch.obs[0].tolist() for batch in batches] == [[0, 0], [1, 1], [2, 2], [0, 0], [1, 4]]
    assert batches[3].final_obs.tolist() == [[3, 3], [3, 9]]


def test_workers_do_not_repeat_each_others_global_random_numbers():
    def draws():
        with envloom.make(Counter, 3, num_workers=3, seed=1) as pool:
            return pool.call("evaluate", lambda _: (np.random.random(), random.random()))

    first = draws()
    assert len({number for pair in first for number in pair}) == 6
    assert draws() == first


@pytest.mark.parametrize(
    "actions",
    [
        [0, 2, 4, 6],
        (0.0, 2.0, 4.0, 6.0),
        range(0, 8, 2),
        np.arange(8)[::2],
        np.array([6, 4, 2, 0])[::-1],
        np.array([0, 2, 4, 6], np.int32),
        np.array([0, 2, 4, 6], ">u8"),
        {3: 6, 2: 4, 1: 2, 0: 0},
    ],
    ids=["list", "floats", "range", "strided", "reversed", "int32", "big-endian", "by env id"],
)
def test_actions_may_come_in_any_exact_form(counters, actions):
    counters.reset()
    assert counters.step(actions).obs[:, 1].tolist() == [0, 2, 4, 6]


def test_float64_actions_are_rounded_for_a_float32_space(thrifty):
    thrifty.reset()
    assert_same(array_in(thrifty.step(np.full((2, 2), 0.1)).obs), ONES * np.float32(0.1))


def test_actions_may_be_a_tensor_with_a_gradient(thrifty):
    torch = pytest.importorskip("torch")
    thrifty.reset()
    assert_same(array_in(thrifty.step(torch.ones(2, 2, requires_grad=True).T).obs), ONES)


@pytest.mark.parametrize(
    ("obs", "message"),
    [
        (np.ones(1, np.float32), "expected shape (4,) but received (1,)"),
        (np.ones((1, 4), np.float32), "expected shape (4,) but received (1, 4)"),
        (1.0, "expected shape (4,) but received ()"),
        (None, "expected numbers but received None"),
        (np.full(4, 1e300), "float32 can hold"),
    ],
)
def test_an_observation_that_does_not_fit_is_an_error_and_not_a_broadcast(puppets, obs, message):
    good = puppets.reset().obs[0].copy()
    puppets.set_attr("obs", obs, env_ids=[2])
    batch = puppets.step([0] * 4)
    puppets.set_attr("obs", good)
    assert batch.engine_status.tolist() == [0, 0, Status.BAD_OUTPUT, 0]
    assert_same(batch.final_obs[2], good)
    assert message in puppets.panics()[-1].message


def test_a_tiny_reward_from_an_env_that_has_numpy_raise_on_underflow():
    def strict():
        np.seterr(all="raise")
        return TransformReward(Counter(), lambda _: 1e-50)

    with envloom.make(strict, 1) as pool:
        pool.reset()
        pool.send([0])
        batch = pool.recv(10)
        assert (batch.rewards[0], batch.episode_return[0], batch.valid[0]) == (0, 1e-50, True)


def test_infos_arrive_as_sent(puppets):
    rich = {
        "none": None,
        "text": "naïve \udc80",
        "array": np.arange(6, dtype=np.float16).reshape(2, 3),
        "nested": {"deeper": {"list": [1, (2, b"3")]}},
        "objects": (datetime.date(2020, 2, 29), fractions.Fraction(1, 3)),
        7: "a key that is not a string",
    }
    steps = [
        [{"x": 1}, {"x": 2}, {"x": 3}, {"x": 4}],
        [{"x": 1.0}, {"x": True}, {"x": np.float32(0.1)}, {"x": np.float32(0.2)}],
        [{"x": 1 << 70}, {"x": 2}, {}, {"y": np.uint8(4)}],
        [rich, {}, {"x": "one"}, rich],
        [{}, {"large": np.arange(1_250_000)}, {}, {}],
        [{}, {}, {}, {}],
    ]
    puppets.reset()
    for infos in steps:
        for env, info in enumerate(infos):
            puppets.set_attr("info", info, env_ids=env)
        received = list(puppets.step([0] * 4).infos)
        assert_same(received, infos)
        types = [[list(map(type, info.values())) for info in side] for side in (received, infos)]
        assert types[0] == types[1]


def test_the_infos_of_an_ended_episode_and_of_the_next_are_kept_apart(counters):
    counters.set_attr("step_info", {"from": "step"})
    counters.set_attr("reset_info", {"from": "reset"})
    assert counters.reset().infos == [{"from": "reset"}] * 4
    counters.step([0] * 4)
    counters.reset(env_ids=[0, 1, 2])
    counters.step([0] * 4)
    batch = counters.step([0] * 4)
    assert batch.infos[:] == [{"from": "step"}] * 3 + [{"from": "reset"}]
    assert batch.final_infos == [{}] * 3 + [{"from": "step"}]
    with pytest.raises(IndexError, match="expected a row below 4 but received 4"):
        batch.infos[4]


def test_infos_may_be_dropped_and_then_need_not_pickle():
    with envloom.make(Counter, 1, infos=False) as pool:
        pool.call("evaluate", lambda env: env.step_info.update(stream=(x for x in ())))
        pool.reset()
        batch = pool.step([0])
        assert batch.infos == [{}]
        assert batch.valid.all()


def test_a_partial_reset_leaves_the_other_rows_alone(counters):
    counters.reset()
    before = counters.step([5, 6, 7, 8])
    batch = counters.reset(env_ids=[1])
    assert batch.obs.tolist() == [[1, 5], [0, 0], [1, 7], [1, 8]]
    assert batch.rewards.tolist() == batch.episode_return.tolist() == [5, 0, 7, 8]
    assert (batch.episode_index - before.episode_index).tolist() == [0, 1, 0, 0]
    assert before.valid.all()
    assert not batch.valid.any()
    assert counters.reset(env_ids=[]).obs.tolist() == batch.obs.tolist()
    assert counters.step([1] * 4).episode_length.tolist() == [2, 1, 2, 2]


@pytest.mark.parametrize("workers", [1, 3])
def test_envs_with_different_spaces_are_refused_by_name(workers):
    with pytest.raises(
        envloom.SpecMismatch, match=r"env 2 has .*Discrete\(2\).*env 0 has .*\(100\)"
    ):
        envloom.make([Counter, Counter, Puppet], num_workers=workers)
