"""A served pool's own checkpoints, beside learners that step, stall and roll."""

import contextlib
import itertools
import os
import signal
import time

import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import envloom
from envloom.shared.saving.checkpoint import Checkpoint
from envloom.shared.saving.saved_env import SavedEnv
from tests.support import serving, wait_until


class Gated(CartPoleEnv):
    gate = None

    def step(self, action):
        while self.gate and not os.path.exists(self.gate):
            time.sleep(0.005)
        return super().step(action)


def drawing(batch, rng):
    return np.zeros(len(batch), int), {"drawn": rng.random(len(batch))}


def flags(path, workers):
    return "-n", 2 * workers, "-w", workers, "--seed", 0, "--checkpoint", path


def test_each_lease_resumes_at_its_last_step_or_rollout_and_an_idle_worker_stays_new(tmp_path):
    arguments = "CartPole-v1", *flags(tmp_path / "envs", 5)
    with (
        serving(*arguments) as server,
        envloom.connect("test", 4) as stepping,
        envloom.connect("test", 4) as rolling,
    ):
        stepped, _ = stepping.reset().obs.copy(), rolling.reset()
        rolled = [rolling.rollout(drawing, 30).copy()]
        server.send_signal(signal.SIGTERM)
        with contextlib.suppress(envloom.ServerGone):
            for k in itertools.count():
                stepped = stepping.step([k % 2] * 4).obs.copy()
                rolled.append(rolling.rollout(drawing, 30).copy())
        assert server.wait(60) == 0
    with (
        serving(*arguments),
        envloom.connect("test", 4) as stepping,
        envloom.connect("test", 4) as rolling,
        envloom.connect("test", 2) as idle,
    ):
        assert np.array_equal(stepping.reset(env_ids=[]).obs, stepped)
        assert np.array_equal(rolling.reset(env_ids=[]).obs, rolled[-1].batch.obs)
        resumed = [x.rollout(drawing, 30).extras["drawn"] for x in (stepping, rolling)]
        first = idle.reset().obs.copy()
        with envloom.make("CartPole-v1", 10, num_workers=5, seed=0, start_method="inline") as plain:
            assert np.array_equal(plain.reset().obs[8:], first)
            assert np.array_equal(plain.load(tmp_path / "envs").obs[:4], stepped)
        with envloom.make("CartPole-v1", 4, num_workers=2, start_method="inline") as alone:
            for seed, before, drawn in zip((0, 4), (0, 30 * len(rolled)), resumed, strict=True):
                alone.reset(seed=seed)
                assert np.array_equal(
                    drawn, alone.rollout(drawing, before + 30).extras["drawn"][-30:]
                )


def test_the_reset_after_an_evaluation_takes_the_same_new_seeds_in_a_resumed_server(tmp_path):
    arguments = "CartPole-v1", *flags(tmp_path / "envs", 2)
    with serving(*arguments) as server, envloom.connect("test", 4) as pool:
        pool.reset(), pool.evaluate(drawing, 4, seed=100)
        server.terminate()
        assert server.wait(60) == 0
    with envloom.make("CartPole-v1", 4, seed=0, num_workers=2, start_method="inline") as twin:
        twin.reset(), twin.evaluate(drawing, 4, seed=100)
        expected = twin.reset().episode_seed.tolist()
        twin.load(tmp_path / "envs")
        assert twin.reset().episode_seed.tolist() == expected
    with serving(*arguments), envloom.connect("test", 2) as one, envloom.connect("test", 2) as two:
        assert [*one.reset().episode_seed, *two.reset().episode_seed] == expected


def test_a_stalled_learner_holds_up_neither_the_steps_nor_the_saves_of_another(tmp_path):
    path = tmp_path / "envs"

    def saved_episode(env):
        state = path.exists() and Checkpoint.read(path).envs[env]
        return SavedEnv.unpack(state).episode_index if state else -1

    with (
        serving(f"{__name__}:Gated", *flags(path, 2), "--checkpoint-every", 0.02) as server,
        envloom.connect("test", 2) as stalled,
        envloom.connect("test", 2) as healthy,
    ):
        stalled.reset()
        stalled.set_attr("gate", str(tmp_path / "gate"))
        stalled.send([0, 0])
        for _ in range(3):
            episode = healthy.reset().episode_index[0]
            wait_until(lambda: saved_episode(2) == episode)  # noqa: B023
        with pytest.raises(TimeoutError):
            stalled.recv(0)
        (tmp_path / "gate").touch()
        assert stalled.recv().valid.all()
        episode = stalled.reset().episode_index[0]
        server.terminate()
        assert server.wait(60) == 0 and saved_episode(0) == episode
