"""Envs whose episodes depend on their seeds alone, and a plain loop to hold `evaluate` to."""

import gymnasium
import numpy as np
from gymnasium import spaces

import envloom
from tests.support.fault_envs import STRIKES


class Dice(gymnasium.Env):
    """Plays 2 to 9 steps, and pays more for the action that its info and its event hint at.

    `faults` has a kind of fault by (seed, place), where a place is a step's number, "reset",
    "render" or "after": the unseeded reset that follows.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = spaces.Box(0, 1, (1,), np.float64)
    action_space = spaces.Discrete(3)

    def __init__(self, faults=None, render_mode=None):
        self.faults, self.render_mode = faults or {}, render_mode
        self.events, self.given, self.seeds, self.renders = envloom.EventLog(), None, [], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.strike("after" if seed is None else None, forget=True)
        self.given, self.steps, self.length = seed, 0, self.np_random.integers(2, 10)
        self.seeds.append(seed)
        self.strike("reset")
        return self.observe()

    def step(self, action):
        self.steps += 1
        self.strike(self.steps)
        reward = self.np_random.random() + action + 10 * (action == self.hint)
        obs, info = self.observe()
        return obs, reward, self.steps == self.length, self.steps == 8, info

    def observe(self):
        self.hint = int(self.np_random.integers(3))
        self.events.add("hint", str(self.hint))
        return self.np_random.random(1), {"hint": self.hint}

    def render(self):
        """Of an odd size, and brighter with each step."""
        self.renders += 1
        self.strike("render")
        return np.full((15, 21, 3), 25 * self.steps, np.uint8)

    def strike(self, place, forget=False):
        kind = self.faults.get((self.given, place))
        self.given = None if forget else self.given
        if kind:
            STRIKES[kind](None)


class Scenes(Dice):
    """Its infos say which scene its reset was given, and call a long episode a success."""

    def reset(self, *, seed=None, options=None):
        self.scene = (options or {}).get("scene")
        return super().reset(seed=seed)

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"scene": self.scene, "steps": self.steps, "success": self.steps > 4}


class Cliff(gymnasium.Env):
    """An episode is one step, which raises for action 1."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if action:
            raise ValueError("a bug")
        return 0, -1.0, True, False, {}


def by_obs(batch, rng):
    return (batch.obs[:, 0] * 3).astype(int)


def plain_loop(env, act, episodes, seed=0):
    """Returns and lengths, with `act(obs, info)` as the policy."""
    returns, lengths = [0.0] * episodes, [0] * episodes
    for k in range(episodes):
        (obs, info), over = env.reset(seed=seed + k), False
        while not over:
            obs, reward, terminated, truncated, info = env.step(act(obs, info))
            returns[k], lengths[k] = returns[k] + reward, lengths[k] + 1
            over = terminated or truncated
    return returns, lengths


def dice_by_obs(episodes, seed=0):
    return plain_loop(Dice(), lambda obs, _: int(obs[0] * 3), episodes, seed)


def outcome(result):
    return result.returns.tolist(), result.lengths.tolist()


def brightness(path):
    """Of each frame in a video of `Dice`, as the step that it shows."""
    import imageio_ffmpeg

    _, *frames = imageio_ffmpeg.read_frames(str(path))
    return [round(np.frombuffer(frame, np.uint8).mean() / 25) for frame in frames]
