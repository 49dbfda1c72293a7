"""PettingZoo's turn-based and parallel envs match a direct loop, step for step."""

import numpy as np
import pytest
from pettingzoo.classic.connect_four import connect_four

import envloom
from envloom import ActionMap
from envloom.server.envs.swarm import Swarm
from tests.support.comparing import (
    assert_same,
    assert_shows_events,
    kill_worker,
    row_of,
)

SWARM = {"max_agents": 5, "start_agents": 2, "max_steps": 45}


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_connect_four_matches_a_direct_loop_also_across_a_killed_worker(mode):
    games, wins = [connect_four.env() for _ in range(3)], 0
    for seed, game in enumerate(games):
        game.reset(seed=seed)

    def assert_shows(game, obs, masks, actor, row):
        view = game.observe(game.agent_selection)
        assert_same(row_of(obs, row, pool.single_observation_space), view)
        assert masks[row].tolist() == view["action_mask"].astype(bool).tolist()
        assert actor[row] == game.possible_agents.index(game.agent_selection)

    options = {"num_workers": 2, "seed": 0, "autoreset": mode, "check_actions": True}
    with envloom.make(connect_four.env, 3, **options) as pool:
        batch = pool.reset()
        assert (batch.last_actor.tolist(), pool.agents) == ([-1] * 3, ())
        for step in range(80):
            if step == 33:
                kill_worker(pool, 0)
            actions = envloom.sample_legal(batch, rng=step)
            batch = pool.step(actions)
            for i, game in enumerate(games):
                if any(game.terminations.values()):
                    game.reset()
                    assert not (batch.valid[i] or batch.seat_rewards[i].any())
                else:
                    seat = game.possible_agents.index(game.agent_selection)
                    game.step(actions[i])
                    rewards = [game.rewards[agent] for agent in game.possible_agents]
                    assert batch.seat_rewards[i].tolist() == rewards
                    assert (batch.last_actor[i], batch.rewards[i]) == (seat, rewards[seat])
                    assert batch.terminated[i] == any(game.terminations.values())
                    assert batch.valid[i]
                    wins += sorted(rewards) == [-1, 1]
                if batch.terminated[i] and mode == "same_step":
                    assert_shows(game, batch.final_obs, batch.final_masks, batch.final_actor, i)
                    game.reset()
                assert_shows(game, batch.obs, batch.masks, batch.actor, i)
        assert wins >= 6
        assert pool.stats()["restarts"] == 1


def forage(batch, rng):
    """Head for food and do the boldest legal deed, but some run about until they starve."""
    heading = np.clip(batch.obs[:, 2:4] * 9, -1, 1)
    lost = batch.agent_id % 2 == 1
    heading[lost] = rng.uniform(-1, 1, (lost.sum(), 2))
    deeds = (batch.masks[:, 3:] * np.arange(3)).max(axis=1)
    return {"heading": heading, "choices": np.stack([np.full(len(batch), 2), deeds * ~lost], 1)}


@pytest.mark.parametrize("mode", ["same_step", "next_step", "disabled"])
def test_the_swarm_matches_a_direct_loop_also_across_a_killed_worker(mode):
    swarms, rng = [Swarm(**SWARM) for _ in range(3)], np.random.default_rng(0)
    names = swarms[0].possible_agents
    births = deaths = endings = 0

    def assert_shows(swarm, rows, obs, infos, events):
        assert [name for name, row in rows.items() if batch.needs_action[row]] == swarm.agents
        for name, row in rows.items():
            assert_same(batch.obs[row], obs.get(name, np.zeros(5, np.float32)))
            assert_shows_events(batch, row, events, names.index(name))
            if name in infos:
                assert_same(batch.infos[row], infos[name])
                mask = np.concatenate(infos[name]["action_mask"]["choices"])
                assert_same(batch.masks[row], mask.astype(bool))
        swarm.events.clear()

    options = {"seed": 0, "autoreset": mode, "env_kwargs": SWARM, "event_capacity": 16}
    with envloom.make("envloom/Swarm-v0", 3, num_workers=2, check_actions=True, **options) as pool:
        batch = pool.reset()
        assert (pool.num_envs, len(batch), pool.agents) == (3, 15, tuple(names))
        assert batch.env_id.tolist() == [0] * 5 + [1] * 5 + [2] * 5
        assert batch.agent_id.tolist() == [0, 1, 2, 3, 4] * 3
        rows_of = [{name: 5 * i + k for k, name in enumerate(names)} for i in range(3)]
        for seed, (swarm, rows) in enumerate(zip(swarms, rows_of, strict=True)):
            assert_shows(swarm, rows, *swarm.reset(seed=seed), swarm.events.export())
        returns = np.zeros(15)
        for step in range(100):
            if step == 60:
                kill_worker(pool, 0)
            actions = forage(batch, rng)
            batch = pool.step(actions)
            for swarm, rows in zip(swarms, rows_of, strict=True):
                acted, own = list(swarm.agents), list(rows.values())
                if not acted:
                    assert not batch.valid[own].any()
                    assert_shows(swarm, rows, *swarm.reset(), swarm.events.export())
                    continue
                obs, rewards, terminated, truncated, infos = swarm.step(
                    {name: row_of(actions, rows[name], pool.single_action_space) for name in acted}
                )
                events = swarm.events.export()
                for name, row in rows.items():
                    outcome = [x.get(name, 0) for x in (rewards, terminated, truncated)]
                    assert [
                        batch.rewards[row],
                        batch.terminated[row],
                        batch.truncated[row],
                    ] == outcome
                    assert batch.valid[row] == (name in acted)
                    returns[row] += outcome[0]
                    if name in acted:
                        assert batch.episode_return[row] == returns[row]
                    if any(outcome[1:]) and mode == "same_step":
                        assert_same(batch.final_obs[row], obs[name])
                        assert_same(batch.final_infos[row], infos[name])
                births += len(obs) - len(acted)
                deaths += sum(terminated.values()) * bool(swarm.agents)
                if not swarm.agents:
                    endings, returns[own] = endings + 1, 0
                    if mode == "same_step":
                        obs, infos = swarm.reset()
                        events += swarm.events.export()
                assert_shows(swarm, rows, obs, infos, events)
            over = [i for i, swarm in enumerate(swarms) if not swarm.agents]
            if over and mode == "disabled":
                batch = pool.reset(env_ids=over)
                for i in over:
                    swarm = swarms[i]
                    assert_shows(swarm, rows_of[i], *swarm.reset(), swarm.events.export())
        assert min(births, deaths, endings) >= 6
        assert pool.stats()["restarts"] == 1


@pytest.fixture(scope="module")
def swarms():
    with envloom.make("envloom/Swarm-v0", 2, env_kwargs=SWARM, fingerprint_every=1) as pool:
        yield pool


@pytest.mark.parametrize("form", ["map of the space", "map of sizes", "dict"])
def test_a_map_of_the_live_agents_steps_as_the_arrays_do(swarms, form):
    def play(convert):
        batch, rng, seen = swarms.reset(seed=1), np.random.default_rng(0), []
        for _ in range(50):
            batch = swarms.step(convert(batch, forage(batch, rng)))
            seen.append(batch.obs.copy())
        return seen

    def as_map(batch, actions):
        live = batch.needs_action
        ids = np.stack([batch.env_id, batch.agent_id], axis=1)[live]
        if form == "map of sizes":
            orders = ActionMap(continuous_size=2, discrete_branches=(3, 3))
        else:
            orders = ActionMap(swarms.single_action_space)
        orders.submit(ids, continuous=actions["heading"][live], discrete=actions["choices"][live])
        orders.update()
        return dict(orders) if form == "dict" else orders

    assert_same(play(as_map), play(lambda _, actions: actions))


def test_a_map_without_a_live_agent_and_a_row_per_env_are_refused(swarms):
    swarms.reset()
    action = {"heading": [0, 0], "choices": [0, 0]}
    with pytest.raises(ValueError, match=r"expected an action for \(1, 1\) but received none"):
        swarms.step(dict.fromkeys([(0, 0), (0, 1), (1, 0)], action))
    with pytest.raises(ValueError, match=r"expected shape \(10, 2\) but received \(2, 2\)"):
        swarms.step([action, action])
    assert swarms.step([action] * 10).decision_id.tolist() == [1] * 10


def test_observations_have_a_fingerprint_per_row_and_states_one_per_env(swarms):
    batch = swarms.step(forage(swarms.reset(), np.random.default_rng(0)))
    assert swarms.obs_fingerprints().tolist() == [
        envloom.hash_bytes(x.tobytes()) for x in batch.obs
    ]
    assert batch.state_fingerprint.tolist() == swarms.state_fingerprints().repeat(5).tolist()


def test_attributes_of_a_pettingzoo_env_are_read_and_set(swarms):
    swarms.reset()
    assert swarms.get_attr("agents") == [["agent_0", "agent_1"]] * 2
    swarms.set_attr("difficulty", 3)
    assert swarms.get_attr("difficulty") == [3, 3]


class Reporting(Swarm):
    def step(self, actions):
        *results, infos = super().step(actions)
        return *results, {**infos, "common": {"won": True}}


def test_the_common_info_is_in_every_agents_row():
    with envloom.make(Reporting, 1, env_kwargs=SWARM, start_method="inline") as pool:
        pool.reset()
        action = pool.single_action_space.sample()
        batch = pool.step({(0, agent): action for agent in range(5)})
        assert [info["common"] for info in batch.infos] == [{"won": True}] * 5


def test_a_game_that_lists_no_agents_is_refused_in_words():
    from pettingzoo.test.example_envs.generated_agents_parallel_v0 import parallel_env

    with pytest.raises(envloom.EnvloomError, match="lists no possible_agents"):
        envloom.make(parallel_env, 1, start_method="inline")
