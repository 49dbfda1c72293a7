"""Envs as people train on them, and a way to compare what they do."""

import hashlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers

from envloom.server.capture import Capturer, load_state
from envloom.server.instances.env_handle import EnvHandle

LIMIT = 1 << 20


def cartpole():
    return wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(gym.make("CartPole-v1")))


def mujoco(name):
    pytest.importorskip("mujoco")
    env = wrappers.RecordEpisodeStatistics(gym.make(name, max_episode_steps=40))
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.ClipAction(env)))


def breakout(**kwargs):
    pytest.importorskip("ale_py")
    return gym.make("ALE/Breakout-v5", frameskip=1, repeat_action_probability=0.25, **kwargs)


def breakout_sb3():
    sb3 = pytest.importorskip("stable_baselines3.common.atari_wrappers")
    env = sb3.MaxAndSkipEnv(sb3.NoopResetEnv(breakout(max_episode_steps=300)))
    return sb3.FireResetEnv(sb3.EpisodicLifeEnv(env))


def breakout_preprocessed():
    pytest.importorskip("cv2")
    env = wrappers.AtariPreprocessing(breakout(max_episode_steps=200))
    return wrappers.FrameStackObservation(env, 4)


class CountBonus(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.counts = {}

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        cell = tuple(self.unwrapped.agent_pos)
        self.counts[cell] = self.counts.get(cell, 0) + 1
        return obs, reward + self.counts[cell] ** -0.5, *rest


def minigrid():
    pytest.importorskip("minigrid")
    return CountBonus(gym.make("MiniGrid-DoorKey-6x6-v0", max_steps=30))


def dm_control(task):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MUJOCO_GL", "disable")
        pytest.importorskip("dm_control")
        pytest.importorskip("shimmy")
        return gym.make(f"dm_control/{task}-v0", max_episode_steps=40)


def turn_based():
    game = pytest.importorskip("pettingzoo.classic.rps.rps")
    return EnvHandle.of(game.env(max_cycles=7)).env


def simultaneous():
    game = pytest.importorskip("pettingzoo.classic.rps.rps")
    return EnvHandle.of(game.parallel_env(max_cycles=7)).env


def numpy_vector():
    return gym.make_vec("CartPole-v1", 3, vectorization_mode="vector_entry_point")


def sync_vector():
    env = wrappers.vector.NormalizeObservation(gym.vector.SyncVectorEnv([cartpole] * 3))
    return wrappers.vector.NormalizeReward(wrappers.vector.ClipReward(env, -5, 5))


STACKS = {
    "cartpole": cartpole,
    "cheetah": lambda: mujoco("HalfCheetah-v5"),
    "hopper": lambda: mujoco("Hopper-v5"),
    "ant": lambda: mujoco("Ant-v5"),
    "humanoid": lambda: mujoco("Humanoid-v5"),
    "breakout-sb3": breakout_sb3,
    "breakout-preprocessed": breakout_preprocessed,
    "minigrid": minigrid,
    "dm-walker": lambda: dm_control("walker-walk"),
    "dm-reacher": lambda: dm_control("reacher-easy"),  # which moves its target in the model
    "turn-based": turn_based,
    "simultaneous": simultaneous,
    "numpy-vector": numpy_vector,
    "sync-vector": sync_vector,
}


def plain(value):
    """Comparable bit for bit, without the wall-clock time of an episode."""
    if isinstance(value, dict):
        return {key: plain(x) for key, x in value.items() if key != "t"}
    if isinstance(value, (tuple, list)):
        return [plain(x) for x in value]
    if isinstance(value, np.ndarray) and value.dtype != object:
        return hashlib.sha1(value.tobytes()).hexdigest()
    return repr(value)


def play(env, steps, seed=0, until_end=False):
    """All that the env shows."""
    rng, space, shown = np.random.default_rng(seed), env.action_space, []
    agents = len(getattr(env, "simultaneous_agents", ()))
    for _ in range(steps):
        if isinstance(space, gym.spaces.Box):
            action = rng.uniform(-1, 1, space.shape).astype(space.dtype)
        elif isinstance(space, gym.spaces.MultiDiscrete):
            action = rng.integers(space.nvec)
        else:
            action = rng.integers(space.n, size=agents or None)
        result = env.step(action)
        shown.append(plain(result))
        if not isinstance(env, gym.vector.VectorEnv) and (result[2] or result[3]):
            if until_end:
                break
            shown.append(plain(env.reset()))
    return shown


def lost(state):
    return {x.name: x.why for x in state.losses()}


def left_out(state):
    return {x.name for x in state.omissions}


def used(make, steps=50, seed=1):
    env = make()
    capturer = Capturer(env)
    env.reset(seed=seed)
    play(env, steps, seed)
    return env, capturer


def carried(make, steps=50, limit=LIMIT, core=True):
    """A used env, a new one that has loaded its state, and the state."""
    env, capturer = used(make, steps)
    state = capturer.capture(limit=limit, core=core)
    load_state(target := make(), state)
    return env, target, state
