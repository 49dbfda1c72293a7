"""Checkpoints of the drop-ins, and the file of each version."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import envloom

ACTIONS = np.random.default_rng(0).integers(2, size=(60, 3))
VERSION_1 = Path(__file__).with_name("version1.checkpoint")
STACK = ["gymnasium.wrappers:NormalizeObservation", "gymnasium.wrappers:NormalizeReward"]


def normalised():
    return gym.wrappers.NormalizeReward(gym.make("CartPole-v1"))


def test_a_gymnasium_vector_env_goes_on_with_its_pending_autoreset(tmp_path):
    with (
        envloom.VectorEnv([normalised] * 3, start_method="inline") as first,
        envloom.VectorEnv([normalised] * 3, context="spawn", num_workers=2) as second,
    ):
        first.reset(seed=0)
        while not (result := first.step([1, 0, 1]))[2].any():
            pass
        first.save(tmp_path / "envs")
        assert np.array_equal(second.load(tmp_path / "envs"), result[0])
        for actions in ACTIONS:
            np.testing.assert_equal(second.step(actions), first.step(actions))
        assert second.load_state_dict(first.state_dict()) in second.observation_space


def test_a_stable_baselines_env_goes_on_and_forgets_the_seeds_of_its_new_process():
    pytest.importorskip("stable_baselines3")
    first, second = (envloom.VecEnv([normalised] * 3, start_method="inline") for _ in range(2))
    first.seed(0), first.reset(), second.seed(50)
    obs = first.step(ACTIONS[0])[0]
    first.set_options({"low": 0.01, "high": 0.02})
    assert np.array_equal(second.load_state_dict(first.state_dict()), obs)
    for actions in ACTIONS:
        np.testing.assert_equal(second.step(actions), first.step(actions))
    assert np.array_equal(obs := second.reset(), first.reset()) and (obs > 0).all()
    first.close(), second.close()


def play_to_version_1(pool):
    """The file was saved after this."""
    pool.reset(seed=1)
    pool.set_attr("gravity", 5.0, [1])
    for actions in ACTIONS[:40]:
        batch = pool.step(actions)
    return batch


def test_a_file_of_version_1_loads():
    options = {"wrappers": STACK, "start_method": "inline"}
    with (
        envloom.make("CartPole-v1", 3, **options) as pool,
        envloom.make("CartPole-v1", 3, **options) as twin,
    ):
        batches = pool.load(VERSION_1), play_to_version_1(twin)
        for actions in ACTIONS:
            for name in "obs", "rewards", "terminated", "episode_return", "episode_index":
                np.testing.assert_allclose(*(getattr(x, name) for x in batches), rtol=1e-4)
            batches = pool.step(actions), twin.step(actions)
