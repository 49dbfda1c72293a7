"""Recorded episodes, and the Minari datasets made of them, equal a plain loop's."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import envloom
from tests.support.evaluation_envs import Dice, by_obs
from tests.support.inline_pools import closing_inline_pools, inline  # noqa: F401


class Chat(gymnasium.Env):
    """Answers with text and a noisy picture, for one to three turns."""

    action_space = spaces.Text(9)
    observation_space = spaces.Dict(
        text=spaces.Text(20), image=spaces.Box(0, 255, (32, 32, 3), np.uint8)
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, 4)
        return self.observe("hello"), {}

    def step(self, action):
        self.left -= 1
        return self.observe(action + "x"), 0.1, not self.left, False, {}

    def observe(self, text):
        return {"text": text, "image": self.np_random.integers(256, size=(32, 32, 3), dtype="u1")}


def echo(batch, rng):
    return [text[1:] for text in batch.obs["text"]]


def played(env, act, seed):
    obs, actions, rewards, ending = [env.reset(seed=seed)[0]], [], [], (False, False)
    while not any(ending):
        actions.append(act(obs[-1]))
        following, reward, *ending, _ = env.step(actions[-1])
        obs, rewards = [*obs, following], [*rewards, reward]
    return obs, actions, rewards, ending


@pytest.fixture
def minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return pytest.importorskip("minari")


@pytest.mark.parametrize("autoreset", ["same_step", "next_step", "disabled"])
def test_the_steps_are_a_plain_loops_as_far_as_a_fault(autoreset):
    faults = {(4, 2): "exception", (5, "reset"): "exception"}
    with inline(Dice, 3, autoreset=autoreset, env_kwargs={"faults": faults}) as pool:
        episodes = pool.evaluate(by_obs, 10, seed=2, record=True).episodes
    assert episodes[3].obs.shape == (0, 1) and [x.seed for x in episodes] == list(range(2, 12))
    for episode in episodes[:3] + episodes[4:]:
        obs, actions, rewards, ending = played(Dice(), lambda x: int(x[0] * 3), episode.seed)
        if episode.seed == 4:
            obs, actions, rewards, ending = obs[:2], actions[:1], rewards[:1], [False, False]
        np.testing.assert_equal(
            (episode.obs, episode.actions, episode.rewards, episode.terminated, episode.truncated),
            (np.array(obs), np.array(actions), np.array(rewards), *ending),
        )


def test_minari_reads_text_and_exact_pixels(minari):
    with inline(Chat, 2) as pool:
        pool.evaluate(echo, 5, record=True).to_minari("chat/echo-v0", author="somebody")
    dataset = minari.load_dataset("chat/echo-v0")
    assert dataset.total_episodes == 5
    for seed, episode in enumerate(dataset.iterate_episodes()):
        obs, actions, rewards, _ = played(Chat(), lambda x: x["text"][1:], seed)
        assert episode.observations["text"] == [x["text"] for x in obs]
        assert np.array_equal(episode.observations["image"], [x["image"] for x in obs])
        assert (episode.actions, episode.rewards.tolist()) == (actions, rewards)
        assert episode.terminations.tolist() == [False] * (len(rewards) - 1) + [True]


def test_faulted_episodes_are_left_out_and_counted_and_nothing_is_overwritten(minari, tmp_path):
    with inline(Dice, 2, env_kwargs={"faults": {(1, 1): "exception"}}) as pool:
        result = pool.evaluate(by_obs, 4, record=True)
        with pytest.raises(envloom.UsageError, match="record=True"):
            pool.evaluate(by_obs, 1).to_minari("dice-v0")
    with pytest.raises(ValueError, match="dataset_id"):
        result.to_minari("../outside")
    assert not (tmp_path / "outside").exists()
    result.to_minari("dice-v0")
    with pytest.raises(ValueError, match="exists"):
        result.to_minari("dice-v0")
    dataset = minari.load_dataset("dice-v0")
    assert [len(x) for x in dataset] == result.lengths[[0, 2, 3]].tolist()
    assert dataset.storage.metadata["faulted_episodes"] == 1
