"""Real envs give the same bits as Gymnasium's SyncVectorEnv, however they are sharded."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import envloom
from envloom.shared.fingerprints import episode_seed
from tests.support.comparing import assert_same, row_of
from tests.support.probes import Counter

MODES = ["same_step", "next_step", "disabled"]
ENVS, STEPS, SEED = 3, 70, 11
IDS = [
    "CartPole-v1",
    "Pendulum-v1",
    "FrozenLake-v1",
    "Blackjack-v1",
    "HalfCheetah-v5",
    "ALE/Pong-v5",
    "MiniGrid-DoorKey-5x5-v0",
]
MODULES = {"ALE/Pong-v5": "ale_py:", "MiniGrid-DoorKey-5x5-v0": "minigrid:"}


def single_infos(infos, row):
    """One env's part of a vector env's infos."""
    return {
        key: values[row]
        for key, values in infos.items()
        if not key.startswith(("_", "final_")) and infos[f"_{key}"][row]
    }


def assert_same_infos(actual, infos, row):
    expected = single_infos(infos, row)
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        # SyncVectorEnv casts a key's values to the type of the first env's.
        np.testing.assert_array_equal(
            np.asarray(actual[key]).astype(np.asarray(value).dtype), value
        )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env_id", IDS)
def test_trajectories_equal_sync_vector_env(env_id, mode):
    workers = 1 + (IDS.index(env_id) + MODES.index(mode)) % ENVS  # each env meets every count
    kwargs = {"max_episode_steps": 25}
    single = functools.partial(gymnasium.make, MODULES.get(env_id, "") + env_id, **kwargs)
    sync = SyncVectorEnv([single] * ENVS, autoreset_mode=AutoresetMode[mode.upper()])
    sync.action_space.seed(0)
    options = {"seed": SEED, "autoreset": mode, "num_workers": workers, "env_kwargs": kwargs}
    with envloom.make(env_id, ENVS, **options) as pool:
        space = pool.single_observation_space
        assert pool.single_action_space == sync.single_action_space
        assert_same(pool.reset().obs, sync.reset(seed=SEED)[0])
        endings = 0
        for step in range(STEPS):
            actions = sync.action_space.sample()
            batch = pool.step(actions)
            obs, rewards, terminated, truncated, infos = sync.step(actions)
            assert_same(
                (batch.obs, batch.rewards, batch.terminated, batch.truncated),
                (obs, rewards.astype(np.float32), terminated, truncated),
                f"step {step}",
            )
            for row in range(ENVS):
                assert_same_infos(batch.infos[row], infos, row)
            ended = terminated | truncated
            endings += ended.sum()
            if mode == "same_step":
                for row in np.flatnonzero(ended):
                    assert_same(row_of(batch.final_obs, row, space), infos["final_obs"][row])
                    assert_same_infos(batch.final_infos[row], infos["final_info"], row)
            elif mode == "disabled" and ended.any():
                obs, _ = sync.reset(options={"reset_mask": ended})
                assert_same(pool.reset(env_ids=np.flatnonzero(ended)).obs, obs)
        assert endings >= 2 * ENVS
        assert pool.panics() == []
    sync.close()


def test_episode_seeding_makes_each_episode_a_game_of_its_own():
    with envloom.make("CartPole-v1", 5, num_workers=2, seed=3, seeding="episode") as pool:
        env, batch, starts = gymnasium.make("CartPole-v1"), pool.reset(), set()
        for _ in range(40):
            for row in np.flatnonzero(batch.decision_id == 0).tolist():
                seed, index = int(batch.episode_seed[row]), int(batch.episode_index[row])
                assert seed == episode_seed(3, row, index)
                assert_same(batch.obs[row], env.reset(seed=seed)[0])
                starts.add(seed)
            batch = pool.step([1] * 5)
        assert len(starts) >= 15


def test_seeds_reach_the_envs_as_in_gymnasium():
    with envloom.make(Counter, 3, num_workers=2) as pool:
        drawn = pool.stats()["seed"]
        assert pool.reset().episode_seed.tolist() == [drawn, drawn + 1, drawn + 2]
        assert pool.get_attr("last_seed") == [drawn, drawn + 1, drawn + 2]
        assert pool.reset(seed=5).episode_seed.tolist() == pool.get_attr("last_seed") == [5, 6, 7]
        assert pool.reset().episode_seed.tolist() == [5, 6, 7]
        assert pool.get_attr("last_seed") == [None] * 3
        pool.reset(seed=[9, None, 1 << 63])
        assert pool.get_attr("last_seed") == [9, None, 1 << 63]
        pool.reset(seed=[20, 21], env_ids=[2, 0], options={"level": 4})
        assert pool.get_attr("last_seed") == [21, None, 20]
        assert pool.get_attr("last_options") == [{"level": 4}, None, {"level": 4}]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        # obs, valid, terminated, episode_index, decision_id, episode_return, episode_length
        ("same_step", [(1, 1, 0, 0, 1, 3, 1), (0, 1, 1, 1, 0, 6, 2), (1, 1, 0, 1, 1, 3, 1)]),
        ("next_step", [(1, 1, 0, 0, 1, 3, 1), (2, 1, 1, 0, 2, 6, 2), (0, 0, 0, 1, 0, 0, 0)]),
    ],
)
def test_the_counters_of_a_row_across_the_end_of_an_episode(mode, expected):
    names = [
        "valid",
        "terminated",
        "episode_index",
        "decision_id",
        "episode_return",
        "episode_length",
    ]
    with envloom.make(Counter, 1, env_kwargs={"length": 2}, autoreset=mode) as pool:
        assert not pool.reset().valid[0]
        for row in expected:
            batch = pool.step([3])
            assert (batch.obs[0, 0], *(getattr(batch, name)[0] for name in names)) == row
        assert (batch.final_obs is None) == (batch.final_infos is None) == (mode == "next_step")
        stats = pool.stats()
        assert (stats["episodes"], stats["mean_return"], stats["mean_length"]) == (1, 6, 2)
