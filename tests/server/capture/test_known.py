"""Every known layer goes on exactly from a capture, and what only resembles one is not known."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

from envloom.server.capture import layers_of
from envloom.server.capture.known import KNOWN, is_known
from tests.server.capture import stacks


def pendulum():
    env = wrappers.RescaleAction(gym.make("Pendulum-v1", max_episode_steps=9), -1.0, 1.0)
    env = wrappers.StickyAction(wrappers.ClipReward(wrappers.ClipAction(env), -5, 0), 0.3)
    env = wrappers.TimeAwareObservation(wrappers.DtypeObservation(env, np.float64))
    return wrappers.NormalizeObservation(wrappers.FlattenObservation(env))


def pictures():
    return wrappers.GrayscaleObservation(wrappers.ResizeObservation(stacks.breakout(), (20, 20)))


def grid():
    of_minigrid = pytest.importorskip("minigrid.wrappers")
    env = gym.make("MiniGrid-DoorKey-5x5-v0")
    return of_minigrid.ImgObsWrapper(of_minigrid.FullyObsWrapper(env))


def vector():
    env = wrappers.vector.RecordEpisodeStatistics(gym.vector.SyncVectorEnv([pendulum] * 2))
    return wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(env))


def atari():
    of_sb3 = pytest.importorskip("stable_baselines3.common.atari_wrappers")
    return of_sb3.AtariWrapper(stacks.breakout(), action_repeat_probability=0.2)


MAKERS = [stacks.cartpole, pendulum, pictures, grid, vector, atari, stacks.breakout_preprocessed]


def assert_known_and_exact(make):
    env, target, state = stacks.carried(make, 12)
    assert is_known(env) and not state.losses(), env
    assert stacks.play(target, 12) == stacks.play(env, 12), env
    return {type(layer).__name__ for layer in layers_of(env)}


def test_the_known_wrappers_are_exact():
    pytest.importorskip("cv2")
    seen = set().union(*map(assert_known_and_exact, MAKERS))
    assert seen >= set().union(*(x for name, x in KNOWN.items() if x and "wrappers" in name))


@pytest.mark.parametrize(
    "family", [name for name, classes in KNOWN.items() if ".envs" in name and not classes]
)
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_each_class_of_a_known_family_is_exact(family):
    pytest.importorskip(family)
    by_class = {
        spec.entry_point: name
        for name, spec in gym.registry.items()
        if str(spec.entry_point).startswith(family)
        and not any(x in str(spec.entry_point) for x in ("babyai", "wfc", "pusher_v4"))
    }
    assert by_class
    for name in by_class.values():
        assert_known_and_exact(functools.partial(gym.make, name))


def test_a_subclass_a_namesake_and_a_holder_of_a_users_function_are_not_known():
    class Longer(wrappers.TimeLimit):
        pass

    namesake = type("TimeLimit", (wrappers.TimeLimit,), {"__module__": "gymnasium.wrappers.common"})
    patched = gym.make("CartPole-v1")
    assert is_known(patched)
    patched.unwrapped.step = lambda action: None
    shaped = wrappers.TransformReward(gym.make("CartPole-v1"), abs)
    others = [kind(gym.make("CartPole-v1"), 5) for kind in (Longer, namesake)]
    assert not any(map(is_known, [patched, shaped, *others]))
