"""Envs for the tests of adapters and learners. Workers import this, so it leaves torch alone."""

import ctypes
import os
import time

import gymnasium
import numpy as np
from gymnasium import spaces

_DTYPES = (np.float16, np.float32, np.float64, np.uint8, np.int16, np.int64, np.uint64, np.bool_)


def generated_space(rng, depth, opaque=False):
    if depth and rng.random() < 0.75:
        parts = [generated_space(rng, depth - 1, opaque) for _ in range(rng.integers(2, 5))]
        if rng.random() < 0.5:
            return spaces.Tuple(parts)
        return spaces.Dict([(f"k{9 - k}", part) for k, part in enumerate(parts)])
    kind = rng.integers(8 if opaque else 6)
    if kind < 3:
        dtype = _DTYPES[rng.integers(len(_DTYPES))]
        shape = tuple(rng.integers(1, 4, rng.integers(3)).tolist())
        return spaces.Box(0, 1 if dtype is np.bool_ else 99, shape, dtype)
    return (
        spaces.Discrete(5, start=int(rng.integers(-2, 2))),
        spaces.MultiDiscrete([2, 3, 4]),
        spaces.MultiBinary((2, 2)),
        spaces.Text(6),
        spaces.Sequence(spaces.Discrete(4)),
    )[kind - 3]


def _as_declared(space, value):
    """``sample`` gives a NumPy scalar for some scalar boxes, where the space means an array."""
    if isinstance(space, spaces.Dict):
        return {key: _as_declared(space[key], part) for key, part in value.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_as_declared, space.spaces, value))
    return np.asarray(value) if isinstance(space, spaces.Box) else value


class Generated(gymnasium.Env):
    """Draws all that it returns. ``infos`` is "numbers", which travel as a table, or "mixed"."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 7}  # noqa: RUF012
    render_mode = "rgb_array"

    def __init__(self, observation_space, action_space, infos):
        self.observation_space, self.action_space = observation_space, action_space
        self._infos, self.bonus, self.last_action, self.last_options = infos, 0.0, None, None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.last_options = options
        return self._observe(), self._info(first=True)

    def step(self, action):
        self.last_action = action
        terminated, truncated = (self.np_random.random(2) < 0.15).tolist()
        reward = self.np_random.random() + self.bonus
        return self._observe(), reward, terminated, truncated, self._info(first=False)

    def render(self):
        return self.np_random.integers(0, 255, (2, 3, 3), np.uint8)

    def scaled(self, value, *, env_ids=1):
        return value * env_ids + self.bonus

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return _as_declared(self.observation_space, self.observation_space.sample())

    def _info(self, first):
        rng = self.np_random
        info = {"x": np.float32(rng.random()), "lives": int(rng.integers(5))}
        if not first:
            info.update(won=bool(rng.random() < 0.5), speed=rng.random())
        if self._infos == "numbers":
            if rng.random() < 0.03:  # which makes a table of its own where a shard has one env
                info["lives"] = np.int8(3)
            if rng.random() < 0.03:
                info["flag"] = np.bool_(True)
            return info
        extras = {
            "none": None,
            "text": "é" * int(rng.integers(3)),
            "array": rng.random((2, 2)),
            "nested": {"deep": {"n": int(rng.integers(9))}, "list": [1, 2]},
            "changing": (1, 2.5, True)[rng.integers(3)],
        }
        return {key: value for key, value in {**info, **extras}.items() if rng.random() < 0.5}


class Counter(gymnasium.Env):
    """Observes its step count and pays it. Its action can make it fail or wait."""

    GO, RAISE, CRASH, WAIT = range(4)
    observation_space = spaces.Box(0, 1 << 20, (1,), np.int32)
    action_space = spaces.Discrete(4)

    def __init__(self, gate=None, length=None, error=KeyError):
        self.gate, self.length, self.error = gate, length, error
        self.count, self.gated_reset, self.failing_resets = 0, False, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.gated_reset:
            self.wait()
        if self.failing_resets:
            self.failing_resets -= 1
            raise self.error("no level")
        self.count = 0
        return np.array([0], np.int32), {}

    def step(self, action):
        if action == self.RAISE:
            raise self.error("planted")
        if action == self.CRASH:
            ctypes.string_at(0)
        if action == self.WAIT:
            self.wait()
        self.count += 1
        obs = np.array([self.count], np.int32)
        return obs, float(self.count), self.count == self.length, False, {}

    def wait(self):
        """Until the test creates the file ``gate``."""
        while not os.path.exists(self.gate):
            time.sleep(0.002)
        return "through"


class Masked(gymnasium.Env):
    """Allows one action of five, and holds something that cannot be pickled."""

    observation_space = spaces.Discrete(5)
    action_space = spaces.Discrete(5)

    def __init__(self):
        self.handle = (x for x in ())
        self.allowed = self.mask_calls = self.illegal = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.allowed = int(self.np_random.integers(5))
        return self.allowed, {}

    def step(self, action):
        self.illegal += int(action != self.allowed)
        self.allowed = (self.allowed + 1) % 5
        return self.allowed, 1.0, False, False, {}

    def action_masks(self):
        self.mask_calls += 1
        return np.arange(5) == self.allowed


def assert_same(ours, theirs, where="result"):
    """Equal in type, dtype, shape and value, all the way down."""
    assert type(ours) is type(theirs), f"{where}: {ours!r} is not of the type of {theirs!r}"
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
        return
    if isinstance(theirs, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
        if theirs.dtype != object:
            assert np.array_equal(ours, theirs), f"{where}: {ours} != {theirs}"
            return
    if isinstance(theirs, (list, tuple, np.ndarray)):
        assert len(ours) == len(theirs), where
        for k, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}[{k}]")
    else:
        assert ours == theirs, f"{where}: {ours!r} != {theirs!r}"


def as_plain(action):
    """Actions are compared by value: a scalar Box's is a NumPy scalar or a 0-d array."""
    if isinstance(action, dict):
        return {key: as_plain(part) for key, part in action.items()}
    if isinstance(action, (tuple, list)):
        return [as_plain(part) for part in action]
    return np.asarray(action).tolist()


def flaky(env):
    """A wrapper for any kind of env: one step in 300 raises."""
    step = env.step

    def step_or_raise(action):
        if env.unwrapped.np_random.random() < 1 / 300:
            raise RuntimeError("planted")
        return step(action)

    env.step = step_or_raise
    return env
