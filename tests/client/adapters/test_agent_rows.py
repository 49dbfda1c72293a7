"""Simultaneous agents in the drop-ins: each is a row."""

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

import envloom

spread = pytest.importorskip("mpe2.simple_spread_v4").parallel_env
INLINE = {"start_method": "inline"}


def game():
    return spread(max_cycles=4)


def plain_rows(actions):
    """Two games' observations, rewards and last observations at each step, under same_step."""
    games = [game(), game()]
    for i, each in enumerate(games):
        each.reset(seed=7 + i)
    for step in actions:
        rows = []
        for each, own in zip(games, step.reshape(2, 3), strict=True):
            last, rewards, *_ = each.step(dict(zip(each.agents, own, strict=True)))
            obs = last if each.agents else each.reset()[0]
            rows += [(obs[x], rewards[x], last[x]) for x in each.possible_agents]
        yield map(np.array, zip(*rows, strict=True))


ACTIONS = np.random.default_rng(0).integers(5, size=(9, 6))


def test_a_gymnasium_learner_gets_a_plain_loops_rows():
    with envloom.VectorEnv([game] * 2, autoreset_mode="SameStep", **INLINE) as envs:
        assert envs.reset(seed=7)[0] in envs.observation_space and envs.num_envs == 6
        for step, (obs, rewards, last) in enumerate(plain_rows(ACTIONS)):
            result, ends = envs.step(ACTIONS[step]), step % 4 == 3
            assert np.array_equal(result[0], obs) and np.array_equal(result[1], rewards)
            assert not result[2].any() and result[3].tolist() == [ends] * 6
            assert not ends or np.array_equal(np.stack(result[4]["final_obs"]), last)
        assert envs.get_attr("max_cycles") == (4,) * 6
        with pytest.raises(ValueError, match="reset together"):
            envs.reset(options={"reset_mask": np.arange(6) < 2})
        with pytest.raises(ValueError, match="the same for all the agents"):
            envs.set_attr("max_cycles", list(range(6)))


def test_stable_baselines_gets_them_too():
    pytest.importorskip("stable_baselines3")
    envs = envloom.VecEnv([game] * 2, **INLINE)
    envs.seed(7), envs.reset()
    for step, (obs, rewards, last) in enumerate(plain_rows(ACTIONS)):
        shown, paid, dones, infos = envs.step(ACTIONS[step])
        assert np.array_equal(shown, obs) and np.array_equal(paid, rewards.astype(np.float32))
        assert dones.tolist() == [x["TimeLimit.truncated"] for x in infos] == [step % 4 == 3] * 6
        assert not dones[0] or np.array_equal([x["terminal_observation"] for x in infos], last)
    envs.set_attr("max_cycles", 9, [4])
    assert envs.get_attr("max_cycles") == [4] * 3 + [9] * 3
    envs.close()


def test_an_agent_that_is_out_is_marked_and_its_row_ends_with_its_env():
    with (
        envloom.make("envloom/Swarm-v0", 1, seed=0, **INLINE) as pool,
        envloom.make("envloom/Swarm-v0", 1, seed=0, **INLINE).as_gymnasium() as envs,
    ):
        batch, _, seen = pool.reset(), envs.reset(), set()
        while batch.episode_index[0] < 2:
            actions = (
                envloom.sample_legal(batch, rng=len(seen)) if batch.masks is not None else [0] * 8
            )
            before, batch = batch.episode_index[0], pool.step(actions)
            _, _, terminated, truncated, infos = envs.step(actions)
            absent = infos.get("envloom_absent", np.zeros(8, bool))
            assert np.array_equal(absent, ~batch.needs_action)
            assert (terminated | truncated).tolist() == [batch.episode_index[0] > before] * 8
            seen.add(absent.tobytes())
        assert len(seen) > 1


class Relay(ParallelEnv):
    """The first agent is truncated after two steps, and the second after four."""

    metadata, render_mode, possible_agents = {}, None, (2, 4)

    def observation_space(self, agent):
        return spaces.Discrete(9)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self.steps = [2, 4], 0
        return {2: 8, 4: 8}, {}

    def step(self, actions):
        self.steps += 1
        self.agents = [agent for agent in actions if agent > self.steps]
        obs, no = dict.fromkeys(actions, self.steps), dict.fromkeys(actions, False)
        return obs, dict.fromkeys(actions, 1), no, {x: x == self.steps for x in actions}, {}


def test_an_agent_that_is_truncated_early_can_be_bootstrapped_in_that_step():
    with envloom.VectorEnv([Relay], autoreset_mode="SameStep", **INLINE) as envs:
        envs.reset()
        steps = [envs.step(np.zeros(2, int)) for _ in range(4)]
    assert [x[3].tolist() for x in steps] == [[0, 0], [1, 0], [0, 0], [0, 1]]
    assert [x[2].tolist() for x in steps] == [[0, 0], [0, 0], [0, 0], [1, 0]]
    assert steps[1][4]["final_obs"].tolist() == [2, None]
    pytest.importorskip("stable_baselines3")
    envs = envloom.VecEnv([Relay], **INLINE)
    envs.reset(), envs.step(np.zeros(2, int))
    _, rewards, dones, (info, _) = envs.step(np.zeros(2, int))
    envs.close()
    assert rewards.tolist() == [1, 1] and dones.tolist() == [True, False]
    assert info["TimeLimit.truncated"] and info["terminal_observation"] == 2
