"""Each env has global generators of its own, wherever it runs."""

import random
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import envloom
from envloom.diagnosis.replay.replay import replay
from envloom.shared import own_generators, speedups
from envloom.shared.own_generators import OwnGenerators
from tests.drop_in.envs import Plain
from tests.recovery.disturbing import kill


def draw():
    """Each of the normals leaves a second one behind, for the next draw."""
    numbers = [random.random(), random.gauss(0, 1), np.random.normal(), *np.random.rand(312)[:1]]
    return sum(numbers)


class Dice(Plain):
    """Seeds the global generators, as GEM's and TextArena's envs do. Its episodes are short."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
        self.steps = 0
        return self._obs(), {}

    def step(self, action):
        obs, reward, *_ = super().step(action)
        return obs, reward, self.steps == 4, False, {}

    def _obs(self):
        return np.array([self.steps, draw()])


class LateNoise(Plain):
    """Never seeds them, and first draws from them in its fifth step."""

    def _obs(self):
        return np.array([self.steps, draw() if self.steps >= 5 else 0])


def play(pool, steps):
    return [pool.step(np.zeros(pool.num_envs, int)).obs[:, 1].tolist() for _ in range(steps)]


@pytest.mark.parametrize("twin", [speedups.call_with, speedups.IN_PYTHON["call_with"]])
def test_envs_that_take_turns_draw_what_each_would_alone(twin, monkeypatch):
    torch = sys.modules.get("torch")
    monkeypatch.setattr(own_generators, "call_with", twin)

    def draws():
        return draw(), torch and [torch.randn(1, dtype=x).item() for x in (torch.half, float)]

    def fails():
        raise KeyError(draws())

    expected = []
    for seed in range(2):
        OwnGenerators(seed)
        expected.append([draws() for _ in range(6)])
    both = [OwnGenerators(seed, is_alone=False) for seed in range(2)]
    for turn in range(0, 6, 2):
        for own, numbers in zip(both, expected, strict=True):
            assert own.around(draws)() == numbers[turn]
            with pytest.raises(KeyError) as error:
                own.call(fails)
            assert error.value.args[0] == numbers[turn + 1]


def test_one_seed_gives_each_row_the_episodes_of_an_env_alone():
    alone = Dice()
    alone.reset(seed=7)
    expected = [[alone.step(0)[0][1]] * 4 for _ in range(3)]
    with envloom.make(Dice, 4, num_workers=2, start_method="inline") as pool:
        pool.reset(seed=[7] * 4)
        assert play(pool, 3) == expected


def test_envs_that_never_seed_them_differ_and_do_not_depend_on_the_sharding():
    def rows(workers):
        with envloom.make(LateNoise, 3, seed=1, num_workers=workers, start_method="inline") as pool:
            pool.reset()
            return play(pool, 8)

    assert rows(1) == rows(2) == rows(3)
    assert len(set(rows(1)[4])) == 3


@pytest.mark.parametrize("env", [Dice, LateNoise])
def test_one_env_branches_and_is_restored_and_replayed_by_itself(env):
    with envloom.make(env, 3, seed=0, num_workers=2, standby=False) as pool:
        pool.reset()
        play(pool, 2)
        pool.set_state(pool.get_state([1]) * 2, [0, 2])
        rows = play(pool, 5)
        kill(pool.worker_pids[0])
        rows += play(pool, 6)
        assert all(len(set(row)) == 1 for row in rows) and pool.stats()["collateral"] == 0
        pool.step([0, 1, 0])
        assert replay(pool.panics()[-1].report_path).recurred


def test_a_checkpoint_whose_envs_shared_them_still_loads():
    path = Path(__file__).with_name("shared_generators.checkpoint")
    with envloom.make(Dice, 4, num_workers=4, start_method="inline", state_by="capture") as pool:
        assert pool.load(path).obs[:, 0].tolist() == [2] * 4
        assert pool.step([0] * 4).episode_length.tolist() == [3] * 4


class Guessing(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(1000)

    def __init__(self):
        from gem.envs.game_env.guess_the_number import GuessTheNumberEnv

        self.game = GuessTheNumberEnv(max_number=1000, max_turns=2)

    def reset(self, *, seed=None, options=None):
        return self.game.reset(seed)

    def step(self, action):
        return self.game.step(action)


def test_gem_plays_one_episode_in_every_row_and_branches():
    pytest.importorskip("gem.envs.game_env.guess_the_number")

    def texts(steps):
        return [pool.step([r"\boxed{500}"] * 4).obs for _ in range(steps)]

    with envloom.make(Guessing, 4, num_workers=2) as pool:
        pool.reset(seed=[7] * 4)
        assert {len(set(row)) for row in texts(6)} == {1}
        assert len(set(pool.reset(seed=0).obs)) == 4
        pool.set_state(pool.get_state([1]) * 3, [0, 2, 3])
        assert {len(set(row)) for row in texts(6)} == {1}
