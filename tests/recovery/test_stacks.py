"""Through kill -9, the stacks that people train on show what an undisturbed pool shows."""

import functools
import importlib.util

import numpy as np
import pytest

from tests.recovery import stacks
from tests.recovery.disturbing import (
    assert_same_rows,
    kill,
    kill_worker,
    losses,
    make,
    play,
    shown,
    standby_of,
    worker_stats,
)
from tests.server.capture import stacks as common
from tests.support import wait_until

STEPS, KILLS, RENEWALS = 130, (0, 3, 4, 40, 41, 90, 117), (20, 85)
STACKS = {  # each with the package that it needs
    "cartpole": (common.cartpole, "gymnasium"),
    "cheetah": (common.STACKS["cheetah"], "mujoco"),
    "lander": (stacks.lander, "Box2D"),
    "breakout-sb3": (common.breakout_sb3, "stable_baselines3"),
    "breakout-preprocessed": (common.breakout_preprocessed, "ale_py"),
    "dm-control": (common.STACKS["dm-reacher"], "shimmy"),
    "minigrid": (common.minigrid, "minigrid"),
    "rendered": (stacks.rendered, "pygame"),
    "global-generators": (stacks.GlobalWalk, "gymnasium"),
    "torch": (stacks.TorchWalk, "torch"),
    "hidden-counter": (stacks.Counting, "gymnasium"),
    "turn-based": (stacks.connect_four, "pettingzoo"),
    "simultaneous": (stacks.paper_scissors, "pettingzoo"),
    "vector": (stacks.vector, "gymnasium"),
    "weiss": ("weiss", "weiss_sim"),
}
OPTIONS = {"vector": {"batched": True}}


def open_pool(name, **options):
    env, package = STACKS[name]
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    return make(env, **OPTIONS.get(name, {}), **options)


@functools.cache
def undisturbed(name, num_envs=2):
    with open_pool(name, num_envs=num_envs) as pool:
        return list(play(pool, STEPS))


@pytest.mark.parametrize("name", STACKS)
@pytest.mark.thorough_cases("breakout-preprocessed", "dm-control", "rendered", "torch")
def test_a_standby_goes_on_exactly(name):
    def disturb(step):
        if step in KILLS or step in RENEWALS:
            heir = standby_of(pool)
            assert heir, worker_stats(pool)["no_standby"]
        if step in RENEWALS:
            kill(heir)
            wait_until(lambda: worker_stats(pool)["standby_pid"] != heir)
        elif step in KILLS:
            kill_worker(pool)
            wait_until(lambda: pool.worker_pids == [heir])

    with open_pool(name) as pool:
        assert_same_rows(play(pool, STEPS, disturb), undisturbed(name))
        assert (pool.stats()["restored"], losses(pool)) == (2 * len(KILLS), (0, 0))


def test_a_standby_is_renewed_in_an_episode_far_longer_than_the_journal():
    env = functools.partial(stacks.Counting, length=1 << 30)
    with make(env, journal_size=16) as pool, make(env) as reference:
        pool.reset(), reference.reset()
        for _ in range(3):
            first = standby_of(pool)
            while standby_of(pool) == first:
                for _ in range(500):
                    batch, expected = pool.step([0, 1]), reference.step([0, 1])
            kill_worker(pool)
            assert shown(batch) == shown(expected)
        assert shown(pool.step([0, 1])) == shown(reference.step([0, 1]))
        assert losses(pool) == (0, 0)


@pytest.mark.parametrize("name", [x for x in STACKS if x != "torch"])
@pytest.mark.thorough_cases("breakout-*", "dm-control", "rendered")
def test_captured_state_goes_on_exactly(name):
    kills, num_envs = (117,), 2
    with open_pool(name, num_envs=num_envs, standby=False) as pool:
        rows = play(pool, STEPS, lambda step: step in kills and kill_worker(pool))
        assert_same_rows(rows, undisturbed(name))
        assert (pool.stats()["restored"], losses(pool)) == (num_envs * len(kills), (0, 0))
        assert worker_stats(pool)["no_standby"] == "standby=False"


def test_ppo_ends_with_the_same_weights():
    sb3 = pytest.importorskip("stable_baselines3")
    pytest.importorskip("mujoco")

    def weights(kills):
        def on_step(scope, _):
            if scope["self"].num_timesteps in kills:
                kill_worker(pool)
            return True

        with make(stacks.hopper) as pool:
            model = sb3.PPO(
                "MlpPolicy", pool.as_sb3(), n_steps=64, n_epochs=1, seed=0, device="cpu"
            )
            model.learn(256, on_step)
            assert pool.stats()["restored"] == 2 * len(kills)
        return np.asarray(model.policy.parameters_to_vector())

    np.testing.assert_array_equal(weights({6, 100, 128, 230}), weights(set()))
