import ctypes
import os
import signal

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import envloom
from envloom import Status
from tests.pool.test_layouts import TAXI
from tests.support import run_cli, wait_until


def kill_idle_worker(pool):
    panics = len(pool.panics())
    os.kill(pool.worker_pids[0], signal.SIGKILL)
    wait_until(lambda: len(pool.panics()) > panics)


def test_native_shards_equal_their_vector_envs_across_kills_and_checkpoints():
    shards = [CartPoleVectorEnv(4), CartPoleVectorEnv(3)]
    expected = np.concatenate(
        [env.reset(seed=10 + k)[0] for env, k in zip(shards, (0, 4), strict=True)]
    )
    rng, episodes = np.random.default_rng(0), 0
    with envloom.make(
        "CartPole-v1", 7, num_workers=2, batched=True, seed=10, journal_size=16
    ) as pool:
        batch = pool.reset()
        ended = np.zeros(7, bool)
        for step in range(120):
            np.testing.assert_array_equal(batch.obs, expected, strict=True)
            if step in (0, 5, 16, 17, 90):
                kill_idle_worker(pool)
            actions = rng.integers(2, size=7)
            batch = pool.step(actions)
            results = shards[0].step(actions[:4]), shards[1].step(actions[4:])
            expected, rewards, terminated = (
                np.concatenate([x[k] for x in results]) for k in range(3)
            )
            assert batch.rewards.tolist() == rewards.tolist()
            assert batch.valid.tolist() == (~ended).tolist()
            ended = terminated
            assert batch.terminated.tolist() == ended.tolist()
            assert (batch.episode_return[ended] == batch.episode_length[ended]).all()
            episodes += ended.sum()
        assert pool.stats()["episodes"] == episodes > 10
        assert pool.stats()["collateral"] == 0


@pytest.mark.parametrize("mode", ["same_step", "next_step", "disabled"])
def test_a_vector_env_of_single_envs_gives_the_rows_of_those_envs(mode):
    def taxis(count):
        def taxi():
            return gymnasium.make(TAXI, max_episode_steps=7)

        return SyncVectorEnv([taxi] * count, autoreset_mode=AutoresetMode[mode.upper()])

    options = {"seed": 1, "num_workers": 2, "columns": {"prob": "float32"}}
    with (
        envloom.make(taxis, 5, batched=True, **options) as batched,
        envloom.make(
            TAXI, 5, env_kwargs={"max_episode_steps": 7}, autoreset=mode, **options
        ) as singles,
    ):
        pools, rng = (batched, singles), np.random.default_rng(0)
        ours, theirs = (pool.reset() for pool in pools)
        for step in range(30):
            if step == 3:
                ours, theirs = (pool.reset(env_ids=[1]) for pool in pools)
            actions = envloom.sample_legal(theirs, rng=rng)
            ours, theirs = (pool.step(actions) for pool in pools)
            for name in (
                "obs",
                "rewards",
                "truncated",
                "valid",
                "masks",
                "decision_id",
                "episode_index",
                "episode_return",
                "episode_length",
            ):
                np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), name)
            np.testing.assert_equal(list(ours.infos), list(theirs.infos))
            np.testing.assert_equal(ours.columns, theirs.columns)
            ended = np.flatnonzero(theirs.truncated)
            if mode == "same_step":
                np.testing.assert_array_equal(ours.final_obs[ended], theirs.final_obs[ended])
                np.testing.assert_array_equal(ours.final_masks[ended], theirs.final_masks[ended])
                np.testing.assert_equal(list(ours.final_infos), list(theirs.final_infos))
            if mode == "disabled":
                ours, theirs = (pool.reset(env_ids=ended) for pool in pools)
        assert batched.get_attr("s") == singles.get_attr("s")
        assert batched.panics() == []


class Treacherous(CartPoleVectorEnv):
    """Fails on the 40th step after a reset with seed 0."""

    def __init__(self, num_envs, how):
        super().__init__(num_envs)
        self.how, self.left = how, -1

    def reset(self, *, seed=None, options=None):
        self.left = 40 if seed == 0 else -1
        if seed == 0 and self.how == "reset":
            ctypes.string_at(0)
        return super().reset(seed=seed, options=options)

    def step(self, action):
        obs, *rest = super().step(action)
        self.left -= 1
        if self.left == 0 and self.how == "crash":
            ctypes.string_at(0)
        if self.left == 0 and self.how == "raise":
            raise RuntimeError("boom")
        if self.left == 0:
            obs[1, 2] = np.nan
        return obs, *rest


def treacherous_pool(how, **options):
    options.update(batched=True, num_workers=2, seed=0, journal_size=16, env_kwargs={"how": how})
    return envloom.make(Treacherous, 4, **options)


@pytest.mark.parametrize(
    ("how", "statuses"),
    [
        ("crash", [Status.CRASH] * 2),
        ("raise", [Status.PANIC] * 2),
        ("nan", [Status.COLLATERAL, Status.BAD_OUTPUT]),
    ],
)
def test_a_fault_costs_one_shard_and_replays(how, statuses):
    with treacherous_pool(how) as pool:
        batch = pool.reset()
        for step in range(40):
            last_good, ended = batch.obs.copy(), batch.terminated.copy()
            batch = pool.step(np.full(4, step % 2))
        assert batch.engine_status.tolist() == [*statuses, 0, 0]
        assert batch.truncated[:2].tolist() == (~ended[:2]).tolist()
        assert not batch.valid[:2].any()
        np.testing.assert_array_equal(batch.obs[:2], last_good[:2])
        batch = pool.step(np.zeros(4, int))
        assert batch.decision_id[:2].tolist() == [0, 0] and not batch.engine_status.any()
        assert pool.step(np.zeros(4, int)).valid[:2].all()
        (panic,) = pool.panics()
    replayed = run_cli("replay", panic.report_path)
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr


def test_a_crash_in_reset_is_retried_with_other_seeds_and_replays():
    with treacherous_pool("reset") as pool:
        batch = pool.reset()
        assert batch.engine_status.tolist() == [Status.RESET_PANIC] * 2 + [0, 0]
        assert batch.episode_index.tolist() == [1, 1, 0, 0]
        assert pool.step(np.zeros(4, int)).valid.all()
        (panic,) = pool.panics()
    assert run_cli("replay", panic.report_path).returncode == 0


def test_a_retired_shard_stays_out():
    with treacherous_pool("raise", on_fault="retire") as pool:
        pool.reset()
        for step in range(42):
            batch = pool.step(np.full(4, step % 2))
        assert batch.engine_status.tolist() == [Status.RETIRED] * 2 + [0, 0]
        assert pool.reset().engine_status.tolist() == [Status.RETIRED] * 2 + [0, 0]


def test_a_setting_survives_a_kill_and_an_ignored_reset_mask_is_not_hidden():
    with envloom.make("CartPole-v1", 4, num_workers=2, batched=True, seed=0) as pool:
        pool.reset()
        pool.set_attr("gravity", 1.5)
        pool.step(np.zeros(4, int))
        kill_idle_worker(pool)
        assert pool.get_attr("gravity") == [1.5] * 4
        assert pool.step(np.zeros(4, int)).valid.all()
        with pytest.raises(ValueError, match="all the envs of its shard"):
            pool.set_attr("gravity", 2.0, env_ids=[0])
        batch = pool.reset(env_ids=[0])
        assert batch.engine_status.tolist() == [0, Status.COLLATERAL, 0, 0]
        assert batch.truncated.tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        ("CartPole-v1", {"autoreset": "same_step"}, "expected autoreset='next_step'"),
        ("CartPole-v1", {"seeding": "episode"}, "needs single envs"),
        ("Pendulum-v1", {}, "no vector entry point"),
    ],
)
def test_what_a_vector_env_cannot_do_is_refused(env, options, words):
    with pytest.raises(ValueError, match=words):
        envloom.make(env, 4, batched=True, **options)


def test_a_vector_env_whose_partial_resets_keep_failing_has_sixteen_attempts():
    class Balky(gymnasium.vector.SyncVectorEnv):
        def reset(self, **keywords):
            if self.balks:
                raise OSError("no licence")
            return super().reset(**keywords)

        balks = False

    def build(num_envs):
        return Balky([lambda: gymnasium.make("CartPole-v1")] * num_envs, autoreset_mode="Disabled")

    with envloom.make(build, 2, num_workers=1, batched=True, fault_budget=None) as pool:
        pool.reset()
        pool.set_attr("balks", True)
        assert pool.reset(env_ids=[1]).episode_index.tolist() == [15, 16]


def test_a_death_in_building_a_crashed_vector_env_names_the_new_seed(tmp_path):
    class Crashes(CartPoleVectorEnv):
        def __init__(self, num_envs):
            super().__init__(num_envs)
            if (tmp_path / "crashed").exists() and not (tmp_path / "crashed").read_text():
                with open(tmp_path / "crashed", "a") as log:  # a log is no effect
                    log.write("once")
                os._exit(3)

        def step(self, actions):
            (tmp_path / "crashed").touch()
            os._exit(4)

    with envloom.make(Crashes, 2, num_workers=1, batched=True, seed=5) as pool:
        pool.reset()
        pool.step([0, 0]), pool.step([0, 0])
        in_step, in_reset = pool.panics()
    assert (in_step.stage, in_step.episode_seed, in_reset.stage) == ("step", 5, "reset")
    assert in_reset.episode_seed != 5
