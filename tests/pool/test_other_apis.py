"""Envs of dm_env and of the old Gym, which a pool takes as they are."""

import functools
import sys

import gymnasium
import numpy as np
import pytest

import envloom
from envloom.diagnosis.replay.emit_test import emit_test
from envloom.shared.errors import StartError
from tests.diagnosis.faulting import first_report
from tests.diagnosis.test_emitting import run_python_file
from tests.support.comparing import assert_same, kill_worker, row_of

INLINE = {"start_method": "inline", "seed": 0}


def test_a_dm_control_task_matches_a_plain_loop_also_across_a_killed_worker():
    suite = pytest.importorskip("dm_control.suite")
    pytest.importorskip("shimmy")
    load = functools.partial(suite.load, "reacher", "easy")
    envs = [load({"time_limit": 0.2, "random": seed}) for seed in (3, 4)]
    options = {"seed": 3, "num_workers": 1, "start_method": "fork", "standby": False}
    with envloom.make(load, 2, env_kwargs={"task_kwargs": {"time_limit": 0.2}}, **options) as pool:
        batch, moments = pool.reset(), [env.reset() for env in envs]
        space = pool.single_observation_space
        for step, actions in enumerate(np.random.default_rng(0).uniform(-1, 1, (35, 2, 2))):
            for i, moment in enumerate(moments):
                assert_same(row_of(batch.obs, i, space), dict(moment.observation))
            if step == 14:
                kill_worker(pool, 0)
            batch = pool.step(actions)
            assert batch.valid.all() and not batch.terminated.any()
            for i, env in enumerate(envs):
                moments[i] = moment = env.step(actions[i])
                assert (batch.rewards[i], batch.truncated[i]) == (moment.reward, moment.last())
                if moment.last():
                    assert_same(row_of(batch.final_obs, i, space), dict(moment.observation))
                    moments[i] = env.reset()
        assert batch.episode_index.tolist() == [3, 3] and pool.stats()["restarts"] == 1


def plain_dm_env():
    dm_env = pytest.importorskip("dm_env")

    class Count(dm_env.Environment):
        stride = 1

        def observation_spec(self):
            return dm_env.specs.Array((), np.int64)

        def action_spec(self):
            return dm_env.specs.DiscreteArray(2)

        def reset(self):
            self.count = 0
            return dm_env.restart(0)

        def step(self, action):
            self.count += self.stride // int(action)
            return (dm_env.termination if self.count > 2 else dm_env.transition)(1.0, self.count)

    return Count


def test_any_dm_env_runs_under_gymnasiums_wrappers_and_its_test_needs_no_envloom(tmp_path):
    pytest.importorskip("shimmy")
    wrappers = [lambda env: env, gymnasium.wrappers.FlattenObservation]
    with envloom.make(plain_dm_env(), 1, wrappers=wrappers, **INLINE) as pool:
        pool.set_attr("stride", 2)
        pool.reset()
        assert pool.step([1]).obs.tolist() == [[2]] and pool.step([1]).terminated[0]
        report = first_report(pool, lambda batch, step: [0])
    (path := tmp_path / "test_emitted.py").write_text(emit_test(report)[0])
    assert "import envloom" not in path.read_text()
    assert "ZeroDivisionError" in run_python_file(path, fixed=False).stderr


def test_without_shimmy_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "shimmy", None)
    with pytest.raises(StartError, match=r"pip install 'envloom\[shimmy\]'"):
        envloom.make(plain_dm_env(), 1, **INLINE)


@pytest.mark.parametrize("api", [21, 26])
def test_an_old_gym_env_is_seeded_and_stepped_by_its_own_api(api):
    gym = pytest.importorskip("gym")
    pytest.importorskip("shimmy")

    class Old(gym.Env):
        observation_space = action_space = gym.spaces.Discrete(9)

        def seed(self, seed):
            self.first = seed

        def reset(self):
            return self.first

        def step(self, action):
            return action, 1.0, action > 6, {"TimeLimit.truncated": action == 8}

    class Last(Old):
        render_mode = None

        def reset(self, *, seed=None, options=None):
            self.first = self.first if seed is None else seed
            return self.first, {}

        def step(self, action):
            return action, 1.0, action == 7, action == 8, {}

    with envloom.make(lambda: gym.Wrapper(Old() if api == 21 else Last()), 3, **INLINE) as pool:
        assert pool.reset().obs.tolist() == [0, 1, 2]
        batch = pool.step([5, 7, 8])
        assert batch.obs.tolist() == [5, 1, 2] and batch.valid.all()
        assert (batch.terminated.tolist(), batch.truncated.tolist()) == ([0, 1, 0], [0, 0, 1])


@pytest.mark.parametrize(
    ("env", "needs"),
    [("dm_control/cartpole-balance-v0", "dm_control"), ("fishwood-v0", "mo_gymnasium")],
)
def test_the_ids_of_other_packages_need_no_import(env, needs, monkeypatch):
    pytest.importorskip(needs)
    with envloom.make(env, 1, **INLINE) as pool:
        assert not pool.reset().engine_status.any()
    monkeypatch.delitem(gymnasium.registry, env)
    monkeypatch.setitem(sys.modules, needs, None)
    with pytest.raises(StartError, match=f"{needs} is not installed. Run: pip install"):
        envloom.make(env, 1, **INLINE)


def test_a_library_that_only_registered_envs_is_not_imported_by_the_server():
    pytest.importorskip("dm_control"), pytest.importorskip("shimmy")

    def nested():
        env = gymnasium.make("CartPole-v1")
        env.has = lambda: "dm_control" in sys.modules
        env.build = lambda: gymnasium.make("dm_control/cartpole-balance-v0").action_space.shape
        return env

    with envloom.make(nested, 1) as pool:
        assert [pool.call(name)[0] for name in ("has", "build", "has")] == [False, (1,), True]
