import copy
import functools
from contextlib import closing

import gymnasium
import numpy as np
import pytest

import envloom
from envloom import Status
from tests.pool.test_layouts import TAXI
from tests.support import run_python
from tests.support.learner_envs import (
    Counter,
    Generated,
    Masked,
    as_plain,
    assert_same,
    generated_space,
)

torch = pytest.importorskip("torch")
sb3 = pytest.importorskip("stable_baselines3")
contrib = pytest.importorskip("sb3_contrib")

from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.monitor import Monitor  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize  # noqa: E402

GO, RAISE, CRASH = range(3)
torch.set_num_threads(1)


@pytest.mark.parametrize("seed", range(5))
def test_it_agrees_with_dummy_vec_env_on_generated_spaces_and_calls(seed):
    rng = np.random.default_rng(seed)
    shapes = [generated_space(rng, min(seed, 1)) for _ in range(2)]  # SB3 nests one deep at most
    infos = ("numbers", "mixed")[seed % 2]

    def make_env():
        return gymnasium.wrappers.TimeLimit(Generated(*copy.deepcopy(shapes), infos), 6)

    theirs = DummyVecEnv([make_env] * 4)
    with closing(envloom.VecEnv([make_env] * 4, num_workers=3)) as ours:

        def both(method, *args, **kwargs):
            results = [getattr(envs, method)(*args, **kwargs) for envs in (ours, theirs)]
            assert_same(*results, where=method)
            assert_same(ours.reset_infos, theirs.reset_infos, "reset_infos")

        for name in ("observation_space", "action_space", "num_envs", "metadata", "render_mode"):
            assert getattr(ours, name) == getattr(theirs, name)
        theirs.action_space.seed(seed)
        both("seed", seed)
        both("reset")
        for move in rng.integers(30, size=160):
            indices = (None, 2, [3, 0], [-1, 1, 1], [])[rng.integers(5)]
            actions = [theirs.action_space.sample() for _ in range(4)]
            if move == 0:
                both("seed", int(rng.integers(99)))
            elif move == 1:
                both("set_options", [{"level": 1}, {}, {"level": 3}, {}])
            elif move in (2, 3):
                both("reset")
                both("get_attr", "last_options")
            elif move == 4:  # it lands on the wrapper, so the rewards must not change
                both("set_attr", "bonus", rng.random(), indices)
                both("get_attr", "bonus", indices)
            elif move == 5:
                both("env_method", "scaled", 3, indices=indices, env_ids=2)
            elif move == 6:
                both("env_method", "set_wrapper_attr", "_infos", infos, indices=indices)
                both("env_method", "reset", indices=[2, 0], seed=5)
            elif move == 7:
                both("get_images")
                both("render")
            elif move == 8:
                for wrapper in (gymnasium.Wrapper, gymnasium.wrappers.TimeLimit, Monitor):
                    both("env_is_wrapped", wrapper, indices)
                for name in ("scaled", "missing", "action_masks"):
                    both("has_attr", name)
            elif move < 15:
                both("step_async", actions)
                both("step_wait")
                taken = [as_plain(envs.get_attr("last_action")) for envs in (ours, theirs)]
                assert taken[0] == taken[1]
            else:
                both("step", actions)


def test_ppo_ends_with_the_same_weights_and_episodes_as_on_dummy_vec_env():
    def train(vec_env_cls):
        kwargs = {"max_episode_steps": 20}  # so that it also bootstraps from terminal observations
        envs = make_vec_env("CartPole-v1", 4, seed=3, env_kwargs=kwargs, vec_env_cls=vec_env_cls)
        with closing(VecNormalize(envs)) as envs:
            assert envs.env_is_wrapped(Monitor) == [True] * 4
            model = sb3.PPO("MlpPolicy", envs, n_steps=64, n_epochs=2, seed=3, device="cpu")
            first = model.policy.parameters_to_vector()
            model.learn(1024)
        assert not np.array_equal(first, model.policy.parameters_to_vector())
        return model.policy.parameters_to_vector(), [(x["r"], x["l"]) for x in model.ep_info_buffer]

    ours, theirs = train(envloom.VecEnv), train(DummyVecEnv)
    assert_same(ours, theirs)
    assert {length == 20 for _, length in ours[1]} == {True, False}


def test_maskable_ppo_trains_on_an_env_that_cannot_be_pickled_with_masks_from_shared_memory():
    with closing(envloom.VecEnv([Masked] * 2)) as envs:
        assert envs.has_attr("handle") and envs.has_attr("action_masks")
        contrib.MaskablePPO("MlpPolicy", envs, n_steps=32, n_epochs=1, seed=0).learn(128)
        assert envs.get_attr("illegal") == [0, 0]
        assert envs.get_attr("mask_calls") == [65, 65]  # by the worker, after a reset and 64 steps

        envs.set_attr("allowed", 3)
        assert np.argmax(envs.env_method("action_masks"), axis=1).tolist() == [3, 3]


def test_a_mask_in_the_info_serves_as_action_masks():
    with envloom.make(TAXI, 2, mask_format="bits") as pool:
        envs = pool.as_sb3()
        envs.reset()
        infos = envs.step(np.array([0, 1]))[3]
        envs.set_attr("note", 1)
        assert envs.has_attr("action_masks")
        expected = [info["action_mask"].astype(bool) for info in infos]
        assert_same(envs.env_method("action_masks"), expected)


def test_a_fault_is_contained_and_shows_in_its_rows_info():
    with closing(envloom.VecEnv([Counter] * 3, num_workers=2)) as envs:
        envs.reset()
        envs.step(np.array([GO] * 3))
        obs, _, dones, infos = envs.step(np.array([GO, RAISE, CRASH]))
        assert (obs.tolist(), dones.tolist()) == ([[2], [0], [0]], [False, True, True])
        assert infos[0] == {"TimeLimit.truncated": False}
        for info, status in zip(infos[1:], (Status.PANIC, Status.CRASH), strict=True):
            fault = info["envloom_fault"]
            assert fault["status"] is fault["panic"].code is status and not fault["valid"]
            assert info["TimeLimit.truncated"] and info["terminal_observation"].tolist() == [1]

        with pytest.raises(IndexError, match="below 3"):
            envs.get_attr("count", 3)
        with pytest.warns(UserWarning, match="rgb_array"):
            assert envs.get_images() == [None] * 3
        envs.step_async(np.array([GO] * 3))
        assert envs.reset().tolist() == [[0]] * 3  # which cancels the step
        assert envs.step(np.array([GO] * 3))[0].tolist() == [[1]] * 3


def test_on_fault_raise_gives_the_envs_own_exception():
    env_fn = functools.partial(Counter, error=ZeroDivisionError)
    with closing(envloom.VecEnv([env_fn] * 2, "fork", on_fault="raise")) as envs:
        envs.reset()
        with pytest.raises(ZeroDivisionError, match="planted"):
            envs.step(np.array([GO, RAISE]))
        assert envs.step(np.array([GO, GO]))[0].tolist() == [[2], [1]]


def test_an_env_whose_reset_takes_no_options_runs():
    class Terse(Counter):
        def reset(self, seed=None):
            return super().reset(seed=seed)

    with closing(envloom.VecEnv([functools.partial(Terse, length=1)])) as envs:
        envs.reset()
        assert envs.step(np.array([GO]))[3][0]["terminal_observation"].tolist() == [1]


def test_another_autoreset_mode_is_refused():
    with pytest.raises(ValueError, match="expected autoreset='same_step'"):
        envloom.VecEnv([Counter], autoreset="next_step")


def test_a_missing_extra_names_its_install_command():
    result = run_python("""
        import sys
        sys.modules["stable_baselines3"] = None
        from envloom import VecEnv
    """)
    assert "pip install 'envloom[sb3]'" in result.stderr


def test_the_step_wait_of_a_subclass_runs_in_step():
    class Scaled(envloom.VecEnv):
        def step_wait(self):
            assert self.waiting
            obs, rewards, dones, infos = super().step_wait()
            return obs, rewards * 10, dones, infos

    with closing(Scaled([lambda: gymnasium.make("CartPole-v1")], "inline")) as envs:
        envs.reset()
        assert envs.step(np.array([0]))[1].tolist() == [10] and not (envs.waiting or envs.closed)
    assert envs.closed


@pytest.mark.parametrize(("env_id", "has_masks"), [(TAXI, True), ("CartPole-v1", False)])
def test_masks_are_known_before_the_first_reset_which_gets_the_same_episodes(env_id, has_masks):
    def make():
        return envloom.VecEnv([lambda: gymnasium.make(env_id)] * 2, "inline", seed=3)

    with closing(make()) as asked, closing(make()) as plain:
        assert asked.has_attr("action_masks") == has_masks
        for _ in range(2):
            assert_same(asked.reset(), plain.reset())
            assert_same(asked.reset_infos, plain.reset_infos)
    with closing(make()) as asked, closing(make()) as plain:
        asked.has_attr("action_masks"), asked.seed(8), plain.seed(8)
        assert_same(asked.reset(), plain.reset())
