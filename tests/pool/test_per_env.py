"""Each env's own options, arguments and settings, and names that reach inside an env."""

import types
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import envloom
from envloom import PerEnv, Status
from envloom.diagnosis.replay.emit_test import emit_test
from envloom.diagnosis.replay.replay import replay
from envloom.shared.faults.reports import read_report
from tests.recovery.disturbing import BOTH_PATHS, kill_worker, losses, make
from tests.support import run_python

inline = partial(make, start_method="inline")


def leveled():
    class Leveled(gym.Env):
        observation_space = gym.spaces.Box(-99, 99, (3,), np.float64)
        action_space = gym.spaces.Discrete(2)

        def __init__(self):
            self.config = types.SimpleNamespace(physics={"wind": 0})
            self.bonus = 0

        def reset(self, *, seed=None, options=None):
            self.options = options or {}
            return self.observe(), {}

        def step(self, action):
            if action and self.observe().tolist() == [7, 20, 3]:
                raise RuntimeError("these three together")
            return self.observe(), 0.0, False, False, {}

        def observe(self):
            return np.array([self.options.get("level", 0), self.bonus, self.config.physics["wind"]])

        def add(self, amount, times=1):
            self.bonus += amount * times

    return gym.wrappers.NormalizeReward(Leveled())


@BOTH_PATHS
def test_each_env_gets_its_own_and_they_are_journalled(standby):
    with make(leveled, 3, standby=standby) as pool:
        pool.reset(options={"level": PerEnv([5, 6, 7]), "keys": [1, 2, 3]})
        assert [x["keys"] for x in pool.get_attr("options")] == [[1, 2, 3]] * 3
        pool.call("add", PerEnv([10, 4]), times=PerEnv(np.array([2, 3])), env_ids=[2, 0])
        pool.set_attr("config.physics.wind", PerEnv(range(1, 4)))
        pool.step([0] * 3)
        kill_worker(pool)
        assert pool.step([0] * 3).obs.tolist() == [[5, 12, 1], [6, 0, 2], [7, 20, 3]]
        assert pool.step([1] * 3).engine_status.tolist() == [0, 0, Status.PANIC]
        assert replay(pool.panics()[-1].report_path).recurred and losses(pool) == (0, 0)
        batch = pool.reset(options=PerEnv([{"level": 9}, None]), env_ids=[1, 0])
        assert batch.obs[:2, 0].tolist() == [0, 9]
        assert pool.get_attr("config.physics.wind") == [1, 2, 3]


def test_an_emitted_test_makes_a_dotted_setting(tmp_path):
    with inline(leveled, 1) as pool:
        pool.reset(options={"level": 7})
        pool.call("unwrapped.add", 20)
        pool.set_attr("config.physics.wind", 3)
        pool.step([1])
        source, _ = emit_test(read_report(pool.panics()[0].report_path))
    (tmp_path / "emitted.py").write_text(source)
    assert "three together" in run_python("import emitted; emitted.play()", cwd=tmp_path).stderr


def test_values_that_do_not_fit_are_refused_before_any_env_gets_one():
    with inline(leveled) as pool:
        pool.reset()
        with pytest.raises(ValueError, match=r"options\['level'\]: expected 2 values"):
            pool.reset(options={"level": PerEnv([1])})
        with pytest.raises(ValueError, match="expected 1 values"):
            pool.call("add", PerEnv([1, 2]), env_ids=[0])
        with pytest.raises(TypeError, match="nested more deeply"):
            pool.call("add", [PerEnv([1, 2])])
        with pytest.raises(TypeError, match="a list"):
            PerEnv("ab")
        assert not pool.step([0, 0]).obs.any()
    with inline("CartPole-v1", batched=True) as pool, pytest.raises(ValueError, match="batched"):
        pool.reset(options={"low": PerEnv([-0.1, -0.2])})


def test_the_drop_in_takes_them():
    with envloom.VectorEnv([leveled] * 3, start_method="inline") as envs:
        envs.reset(options=PerEnv([{"level": k} for k in (1, 2, 3)]))
        envs.call("add", PerEnv([4, 5, 6]))
        options = {"reset_mask": np.array([True, False, True]), "level": PerEnv([8, 9])}
        assert envs.reset(options=options)[0][:, :2].tolist() == [[8, 4], [2, 0], [9, 6]]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("bonsu", "wrappers have no 'bonsu'.*Did you mean 'bonus'"),
        ("confg.physics", "no 'confg'.*Did you mean 'config'"),
        ("config.physic.wind", "config has no 'physic'.*Did you mean 'physics'"),
        ("config.physics.wnd", "config.physics has no 'wnd'.*Did you mean 'wind'"),
    ],
)
def test_a_name_that_is_not_there_is_set_with_one_warning(name, words):
    with inline(leveled) as pool:
        with pytest.warns(match=words) as caught:
            assert pool.set_attr(name, 3) is None
        assert [x.filename for x in caught] == [__file__]
        assert pool.get_attr(name) == [3, 3] and not pool.reset().obs.any()


@pytest.mark.filterwarnings("error")
def test_a_dotted_name_reaches_the_envs_of_a_batched_shard():
    with inline(lambda n: gym.vector.SyncVectorEnv([leveled] * n), batched=True) as pool:
        pool.set_attr("config.physics.wind", 4)
        assert pool.reset().obs[:, 2].tolist() == pool.get_attr("config.physics.wind") == [4, 4]


@BOTH_PATHS
def test_a_setting_inside_a_simulator_outlives_a_kill_and_travels_with_a_state(standby):
    pytest.importorskip("mujoco")
    env, still = gym.make("Hopper-v5"), np.zeros((2, 3), np.float32)
    env.unwrapped.model.opt.gravity = [0, 0, -1.6]
    env.reset(seed=0)
    with make("Hopper-v5", standby=standby) as pool:
        pool.set_attr("model.opt.gravity", [0, 0, -1.6], [0])
        pool.reset(seed=0)
        pool.set_state(pool.get_state([0]), [1])
        for step in range(9):
            if step == 4:
                kill_worker(pool)
            assert (pool.step(still).obs == env.step(still[0])[0]).all()
