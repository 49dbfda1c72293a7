import copy

import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import parallel_api_test, parallel_seed_test

from envloom.client.learning.sampling import sample_legal
from envloom.server.envs.leduc import CALL, FOLD, RAISE, LeducPoker
from envloom.server.envs.swarm import Swarm
from envloom.shared.events import events_fingerprint, seen_by
from envloom.shared.spaces.masks import MaskShape


def dealt(seed):
    game = LeducPoker()
    game.reset(seed=seed)
    return game


def endings(game, actor=0):
    """The last step of every way that the hand can go."""
    for action in np.flatnonzero(game.action_masks()):
        branch = copy.deepcopy(game)
        obs, reward, over, _, info = branch.step(action)
        assert obs in branch.observation_space
        assert reward == info["seat_rewards"][actor] == sum(info["reward_components"])
        assert sum(info["seat_rewards"]) == 0
        assert over == (info["actor"] == -1) == (not branch.action_masks().any())
        yield from [(branch, info)] if over else endings(branch, info["actor"])


def test_leduc_is_a_gymnasium_env():
    check_env(LeducPoker(), skip_render_check=True)


def test_leduc_has_its_known_game_tree():
    ends = list(endings(dealt(0)))
    # 4 folds in the first round, and after each of its 5 calls, 4 folds and 5 showdowns.
    assert len({game.state_bytes() for game, _ in ends}) == len(ends) == 4 + 5 * (4 + 5)


@pytest.mark.parametrize("seed", range(20))
def test_a_pair_beats_a_high_card(seed):
    game = dealt(seed)
    *_, (_, _, _, _, info) = [game.step(move) for move in (RAISE, RAISE, CALL) * 2]
    shown = {event.name: event.payloads for event in game.events.export()}
    first, second = (
        3 if (card,) == shown["board"] else ["jack", "queen", "king"].index(card)
        for card in shown["showdown"]
    )
    assert info["seat_rewards"][0] == 13 * np.sign(first - second)


def test_a_seat_learns_nothing_of_the_other_card():
    views, states = set(), set()
    for seed in range(60):
        game = dealt(seed)
        obs, *_ = game.step(RAISE)
        views.add((obs.tobytes(), events_fingerprint(seen_by(game.events.export(), 1))))
        states.add(game.state_bytes())
    assert len(views) == 3 < len(states)


def test_a_forbidden_move_is_a_call_and_an_unknown_one_is_refused():
    game = dealt(0)
    with pytest.raises(ValueError, match="but received 3"):
        game.step(3)
    game.step(FOLD)
    assert [event.name for event in game.events.export()[2:]] == ["illegal_action", "call"]
    game.step(RAISE)
    assert game.step(FOLD)[1:3] == (-1.0, True)
    with pytest.raises(ResetNeeded):
        game.step(CALL)


@pytest.mark.filterwarnings("ignore:No agents present but not all possible_agents")
def test_the_swarm_is_a_pettingzoo_env():
    swarm = Swarm()
    swarm.action_space("agent_0").seed(0)
    parallel_api_test(swarm, num_cycles=150)
    parallel_seed_test(Swarm)


def test_swarm_agents_are_born_and_die_mid_episode():
    swarm, rng = Swarm(), np.random.default_rng(0)
    space = swarm.action_space("agent_0")
    births = deaths = 0
    for seed in range(5):
        _, infos = swarm.reset(seed=seed)
        while before := list(swarm.agents):
            swarm.events.clear()
            masks = [MaskShape(space).row(infos[agent]["action_mask"]) for agent in before]
            drawn = sample_legal(masks, space, rng=rng)
            actions = {a: {key: drawn[key][i] for key in drawn} for i, a in enumerate(before)}
            obs, rewards, terminated, truncated, infos = swarm.step(actions)
            assert list(obs) == list(rewards) == list(terminated) == list(truncated) == list(infos)
            assert all(row in swarm.observation_space(agent) for agent, row in obs.items())
            events = swarm.events.export()
            born, died = ([e.payloads[0] for e in events if e.name == n] for n in ("born", "died"))
            assert list(obs) == before + born
            assert died == [agent for agent in obs if terminated[agent]]
            births += len(born)
            deaths += len(died) if swarm.agents else 0
    assert births and deaths


def test_a_swarm_agent_with_no_action_repeats_its_last():
    told, left = Swarm(), Swarm()
    order = {"agent_0": {"heading": [1.0, 0.0], "choices": [1, 0]}}
    for swarm in told, left:
        swarm.reset(seed=0)
        swarm.step(order)
    with pytest.raises(ValueError, match="but received 3"):
        left.step({"agent_0": {"heading": [0.0, 1.0], "choices": [3, 0]}})
    np.testing.assert_equal(left.step({}), told.step(order))
