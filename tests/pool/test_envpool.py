"""EnvPool's envs in a pool: its own trajectories, under the pool's seeds and containment."""

import os
import signal

import gymnasium
import numpy as np
import pytest

import envloom
from envloom import Status
from envloom.shared.spaces.leaves import entry_of
from tests.support import run_cli

envpool = pytest.importorskip("envpool")

CARTPOLE = "envpool/CartPole-v1"
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


def make(env=CARTPOLE, num_envs=4, **options):
    return envloom.make(env, num_envs, **{"num_workers": 2, "start_method": "inline"} | options)


def alone(seeds, task="CartPole-v1", **config):
    config |= {"num_envs": len(seeds), "env_seed": seeds, "num_threads": 1}
    envs = envpool.make_gymnasium(task, **config)
    return envs, envs.reset()[0]


def zeros(count=4):
    return np.zeros(count, np.int64)


@pytest.mark.parametrize("num_workers", [1, 3])
def test_each_env_plays_as_in_envpool_with_its_own_seed(num_workers):
    envs, obs = alone([7, 8, 9, 10])
    with make(seed=7, num_workers=num_workers) as pool:
        assert (pool.reset().obs == obs).all()
        ended = np.zeros(4, bool)
        for _ in range(30):
            batch, (obs, rewards, terminated, _, info) = pool.step(zeros()), envs.step(zeros())
            assert (batch.obs == obs).all() and (batch.rewards == rewards).all()
            assert (batch.terminated == terminated).all() and (batch.valid == ~ended).all()
            assert batch.infos == [{"elapsed_step": x} for x in info["elapsed_step"]]
            ended = terminated
        assert batch.episode_index.min() > 0
        assert (pool.reset(seed=2**31 + 7).obs == alone([7, 8, 9, 10])[1]).all()


@pytest.mark.parametrize("task", ["CartPole-v1", "MiniGrid-Empty-Random-6x6-v0"])
def test_a_partial_reset_seeds_those_envs_and_leaves_the_others(task):
    def image(obs):
        return obs["image"] if isinstance(obs, dict) else obs

    (others, _), (reseeded, first) = alone([0, 1, 2, 3], task), alone([50], task)
    with make(f"envpool/{task}", seed=0, num_workers=1) as pool:
        pool.reset()
        pool.step(zeros()), others.step(zeros())
        batch = pool.reset(seed=[50], env_ids=[2])
        assert (image(batch.obs)[2] == image(first)).all() and not batch.engine_status.any()
        pool.reset(env_ids=[1]), others.reset(np.array([1]))
        for _ in range(20):
            expected = image(others.step(zeros())[0]).copy()
            expected[2] = image(reseeded.step(zeros(1))[0])
            assert (image(pool.step(zeros()).obs) == expected).all()


@pytest.mark.parametrize("mode", ["same_step", "disabled"])
@pytest.mark.parametrize("task", ["CartPole-v1", "MiniGrid-Empty-Random-6x6-v0"])
def test_the_other_modes_play_the_same_episodes(mode, task):
    def assert_row(obs, i, expected):
        np.testing.assert_equal(entry_of(obs, i), entry_of(expected, 0))

    limit, seeds = {"max_episode_steps": 9}, [3, 4, 5, 6]
    twins = [alone([seed], task, **limit)[0] for seed in seeds]
    with make(f"envpool/{task}", seed=3, autoreset=mode, env_kwargs=limit) as pool:
        pool.reset()
        for step in range(30):
            if step == 2:  # so that the first shard has two engines, and ends apart
                pool.reset(seed=[50], env_ids=[1])
                twins[1] = alone([50], task, **limit)[0]
            last = batch = pool.step(zeros())
            ended = np.flatnonzero(last.terminated | last.truncated)
            if mode == "disabled" and len(ended):
                batch = pool.reset(env_ids=ended)
            assert last.valid.all() and not batch.engine_status.any()
            for i, twin in enumerate(twins):
                obs, reward, terminated, truncated, info = twin.step(zeros(1))
                assert (last.rewards[i], last.terminated[i]) == (reward, terminated)
                assert last.truncated[i] == truncated
                if i in ended:
                    at_once = mode == "same_step"
                    assert_row(last.final_obs if at_once else last.obs, i, obs)
                    infos = last.final_infos if at_once else last.infos
                    assert infos[i]["elapsed_step"] == info["elapsed_step"]
                    obs, *_, info = twin.step(zeros(1))
                assert_row(batch.obs, i, obs)
                assert i not in ended or batch.infos[i]["elapsed_step"] == 0
        assert batch.episode_index.min() >= 3


def test_an_episode_that_a_wrapper_ends_in_place_is_reset():
    class Impatient(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            result = super().step(actions)
            result[3][:] = True
            return result

    with make(autoreset="disabled", wrappers=[Impatient]) as pool:
        pool.reset()
        assert pool.step(zeros()).truncated.all()
        assert [info["elapsed_step"] for info in pool.reset().infos] == [0] * 4


@pytest.mark.thorough
def test_a_lost_life_is_followed_by_the_next_when_the_learner_resets():
    config = {"autoreset": "disabled", "env_kwargs": {"episodic_life": True}}
    with make("envpool/Breakout-v5", 1, **config) as pool:
        batch = pool.reset()
        lives = batch.infos[0]["lives"]
        while not batch.terminated[0]:
            batch = pool.step([1])
        assert pool.reset().infos[0]["lives"] == lives - 1


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_a_kill_costs_one_shard_its_episodes_and_is_reported(mode):
    envs, _ = alone([0, 1, 2, 3])
    with make(seed=0, start_method="template", autoreset=mode) as pool:
        pool.reset()
        pool.step(zeros()), envs.step(zeros())
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        batch = pool.step(zeros())
        assert batch.engine_status[:2].all() and batch.truncated[:2].all()
        assert batch.valid.tolist() == [False, False, True, True]
        assert (batch.obs[2:] == envs.step(zeros())[0][2:]).all()
        (panic,) = pool.panics()
        assert "SIGKILL" in panic.message
        assert (batch if mode == "same_step" else pool.step(zeros())).is_first[:2].all()
        rollout = pool.rollout(lambda batch, rng: np.zeros(len(batch), int), 20)
        assert rollout.valid.any(axis=0).all() and not rollout.engine_status.any()


def test_a_checkpoint_costs_the_episodes_and_the_rows_say_so(tmp_path):
    with make(seed=0) as pool, make(seed=0) as later:
        pool.reset()
        pool.step(zeros())
        with pytest.raises(envloom.StateError):
            pool.get_state()
        with pytest.warns(UserWarning):
            pool.save(tmp_path / "pool")
        with pytest.warns(UserWarning):
            batch = later.load(tmp_path / "pool")
        assert (batch.engine_status == Status.COLLATERAL).all() and batch.is_first.all()
        assert len(np.unique(batch.obs[:, 0])) == 4
        assert later.step(zeros()).valid.all()


def test_a_report_replays():
    with make("envpool/Pendulum-v1", 2, seed=0, num_workers=1) as pool:
        pool.reset()
        for _ in range(5):
            pool.step(np.ones((2, 1), np.float32))
        batch = pool.step(np.array([[0], [np.nan]], np.float32))
        assert batch.engine_status.tolist() == [Status.COLLATERAL, Status.BAD_OUTPUT]
        (panic,) = pool.panics()
    assert run_cli("replay", panic.report_path).returncode == 0


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("envpool/CartPol-v1", {}, "envpool/CartPole-v1"),
        (CARTPOLE, {"env_kwargs": {"seed": 1}}, "pass seed to make"),
        (CARTPOLE, {"env_kwargs": {"max_num_players": 2}}, "several players"),
    ],
)
def test_what_cannot_run_is_refused_at_the_start(env, options, message):
    with pytest.raises(ValueError, match=message):
        make(env, **options)
