import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import FrameStackObservation

import envloom


class Noise(gymnasium.Env):
    action_space = Discrete(2)

    def __init__(self, space, length):
        self.observation_space, self.length = space, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.length
        return self.observe(), {}

    def step(self, action):
        self.left -= 1
        return self.observe(), 0.0, not self.left, False, {}

    def observe(self):
        space = self.observation_space
        if space.dtype == np.uint8:
            return self.np_random.integers(256, size=space.shape, dtype=np.uint8)
        return self.np_random.choice(np.float32([0.0, -0.0, np.nan]), space.shape)


def assert_holds_the_latest(store, pool, steps):
    pairs = []
    store.add(batch := pool.reset(seed=0))
    for _ in range(steps):
        obs = batch.obs.copy()
        store.add(batch := pool.step(np.zeros(len(batch), int)))
        for row, ended in enumerate(batch.terminated):
            following = batch.final_obs if ended else batch.obs
            pairs.append((obs[row].tobytes(), following[row].tobytes()))
    rows = store.export()
    stored = [(a.tobytes(), b.tobytes()) for a, b in zip(rows.obs, rows.next_obs, strict=True)]
    assert stored == pairs[-store.capacity :]


def noise(space, length, **options):
    env = functools.partial(Noise, space, length)
    return envloom.make(env, 2, start_method="inline", allow_nan=True, **options)


@pytest.mark.parametrize("padding", ["reset", "zero"])
def test_a_transition_of_atari_stacks_takes_at_most_8_kb(tmp_path, padding):
    store = envloom.TransitionStore(500, frame_stack=4, n_step=3)
    stack = functools.partial(FrameStackObservation, stack_size=4, padding_type=padding)
    with noise(Box(0, 255, (84, 84), np.uint8), 50, wrappers=[stack]) as pool:
        assert_holds_the_latest(one_step := envloom.TransitionStore(500, frame_stack=4), pool, 600)
        for _ in range(30):
            store.add(pool.rollout(np.zeros((20, 2), int), 20))
    store.save(tmp_path / "store")
    assert max(one_step.nbytes, store.nbytes, (tmp_path / "store").stat().st_size) <= 500 * 8000


@pytest.mark.parametrize("length", [1, 7])
@pytest.mark.parametrize(
    "space", [Box(0, 255, (2, 3), np.uint8), Box(-1, 1, (2,))], ids=["bytes", "zeros and NaN"]
)
def test_observations_that_are_no_stacks_after_all_are_kept_whole(space, length):
    with noise(space, length) as pool:
        assert_holds_the_latest(envloom.TransitionStore(25, frame_stack=2), pool, 60)
