"""Envs that were written for another library's vector env behave as they do there."""

import gc
import multiprocessing

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import envloom
from envloom.client.pool import core_of
from envloom.diagnosis.replay.replay import replay
from tests.drop_in.envs import Plain


def seeded(seed):
    def make():
        env = Plain()
        env.reset(seed=seed)
        return env

    return make


def test_a_seed_set_in_an_env_fn_is_respected_and_its_episode_replays():
    makers = [seeded(10), seeded(11), Plain]
    expected = gymnasium.vector.SyncVectorEnv(makers).reset()[0]
    with envloom.VectorEnv(makers, num_workers=1, standby=False) as envs:
        assert np.array_equal(envs.reset()[0][:2], expected[:2])
        assert envs.get_attr("given_seed") == (None, None, None)
        envs.step([0, 0, 0])
        envs.step([0, 1, 1])
        for panic in envs.pool.panics():
            playback = replay(panic.report_path).playback
            assert (playback.panic.fingerprint, playback.difference) == (panic.fingerprint, None)
        assert envs.step([0, 0, 0])[0][0, 1] == np.random.default_rng(10).random(5)[4]


@pytest.mark.parametrize("given_to", [None, "make", "reset"])
def test_a_pool_seeds_the_other_envs_and_a_given_seed_wins(given_to):
    seed = {"seed": 3} if given_to == "make" else {}
    with envloom.make([seeded(10), Plain], num_workers=1, **seed) as pool:
        batch = pool.reset(seed=3 if given_to == "reset" else None)
        first, second = pool.get_attr("given_seed")
        if given_to:
            assert (first, second) == (3, 4)
        else:
            assert first is None and batch.episode_seed.tolist() == [10, second]


class Airline(Plain):
    num_seats, simultaneous_agents = 180, "no"
    action_space = spaces.MultiDiscrete([2, 3])
    info = {"action_mask": np.ones((2, 3), bool), "actor": 999, "decision_id": -1}  # noqa: RUF012

    def step(self, action):
        return super().step(0)

    def action_masks(self):
        return np.ones((2, 3), bool)

    def state_bytes(self):
        return "text"


def test_gymnasiums_drop_in_passes_on_the_names_that_a_pool_reads():
    with envloom.VectorEnv([Airline], on_fault="raise") as envs:
        envs.reset()
        infos = envs.step([[0, 0]])[4]
    assert (infos["action_mask"].shape, infos["actor"][0]) == ((1, 2, 3), 999)


def test_so_does_stable_baselines3s_which_then_asks_the_env_for_its_mask():
    pytest.importorskip("stable_baselines3")
    envs = envloom.VecEnv([Airline], on_fault="raise")
    try:
        envs.reset()
        assert envs.step(np.zeros((1, 2), int))[3][0]["actor"] == 999
        assert envs.env_method("action_masks")[0].shape == (2, 3)
    finally:
        envs.close()


def test_a_reset_may_require_options_or_take_none():
    class Requires(Plain):
        def reset(self, seed, options):
            return super().reset(seed=seed, options=options)

    class TakesNone(Plain):
        def reset(self, seed=None):
            return super().reset(seed=seed)

    with envloom.VectorEnv([Requires, TakesNone], num_workers=1, on_fault="raise") as envs:
        envs.reset(seed=4)
        assert envs.get_attr("given_seed") == (4, 5)


def test_a_reward_of_one_entry_is_its_number_also_in_a_restored_env():
    kwargs = [{"reward": x} for x in (np.float32([2.5]), 1.0, np.ones(2))]
    with envloom.make(Plain, 3, env_kwargs=kwargs, num_workers=1, standby=False) as pool:
        pool.reset()
        assert pool.step([0, 0, 0]).engine_status[2] == envloom.Status.BAD_OUTPUT
        batch = pool.step([0, 2, 0])
        assert (batch.valid[0], batch.rewards[0], batch.episode_return[0]) == (True, 2.5, 5)


def test_dropping_an_adapter_leaves_its_pool_open(monkeypatch):
    # As Gymnasium 1.1 has it.
    monkeypatch.setattr(gymnasium.vector.VectorEnv, "__del__", lambda x: x.close(), raising=False)
    with envloom.make(Plain, 1) as pool:
        pool.as_gymnasium().reset()
        gc.collect()
        assert pool.step([0]).valid.all()


@pytest.mark.parametrize(
    ("context", "method"),
    [("forkserver", "template"), (multiprocessing.get_context("spawn"), "spawn")],
)
def test_a_context_is_a_start_method(context, method):
    with envloom.VectorEnv([Plain], context=context) as envs:
        assert core_of(envs.pool).layout.options.start_method == method


def test_an_unknown_start_method_is_refused():
    with pytest.raises(ValueError, match=r"context: expected one of .*'forkserver'.*'thread'"):
        envloom.VectorEnv([Plain], context="thread")
    with pytest.raises(TypeError, match="both"):
        envloom.VectorEnv([Plain], context="fork", start_method="spawn")
    pytest.importorskip("stable_baselines3")
    with pytest.raises(ValueError, match=r"start_method: expected one of .*'thread'"):
        envloom.VecEnv([Plain], "thread")
