"""`pad=True`: unlike tasks and agents match a plain loop, and their faults replay."""

import importlib

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import envloom
from envloom import Status
from envloom.client.pool import core_of
from envloom.diagnosis.replay.debugger import built_here
from envloom.diagnosis.replay.replay import replay
from envloom.diagnosis.replay.shrink import shrink
from envloom.shared.faults.reports import read_report
from tests.diagnosis.faulting import first_report
from tests.diagnosis.test_emitting import assert_fails_until_fixed, emitted, run_python_file
from tests.pool.unlike_envs import Dial, limited
from tests.support.comparing import assert_same, kill_worker

INLINE = {"start_method": "inline", "num_workers": 2, "seed": 0}
SIZES = [{"size": 2}, {"size": 4}]


def assert_padded(row, own):
    assert_same(row, np.pad(own, (0, len(row) - len(own))))


def test_hopper_and_walker_match_a_plain_loop_also_across_a_worker_built_anew():
    pytest.importorskip("mujoco")
    ids, rng, ends = ["Hopper-v5", "Walker2d-v5"], np.random.default_rng(0), np.zeros(2)
    envs = list(map(gymnasium.make, ids))
    with envloom.make(ids, pad=True, num_workers=2, seed=0, standby=False) as pool:
        assert pool.observation_spaces == tuple(env.observation_space for env in envs)
        assert pool.action_spaces == tuple(env.action_space for env in envs)
        assert pool.single_action_space == envs[1].action_space
        batch = pool.reset()
        for i, env in enumerate(envs):
            assert_padded(batch.obs[i], env.reset(seed=i)[0])
        for step, actions in enumerate(rng.uniform(-1, 1, (80, 2, 6)).astype(np.float32)):
            if step == 40:
                kill_worker(pool, 0)
            batch = pool.step(actions)
            assert batch.valid.all() and batch.masks is None
            for i, env in enumerate(envs):
                obs, reward, ended, _, info = env.step(actions[i, : env.action_space.shape[0]])
                assert (batch.rewards[i], batch.terminated[i]) == (np.float32(reward), ended)
                if ended:
                    assert_padded(batch.final_obs[i], obs)
                    obs, info = env.reset()
                assert_padded(batch.obs[i], obs)
                assert_same(batch.infos[i], info)
                ends[i] += ended
        assert ends.min() >= 2 and pool.stats()["restarts"] == 1


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("name", ["simple_adversary_v3", "simple_speaker_listener_v4"])
def test_an_mpe_game_matches_a_plain_loop(name, continuous):
    pytest.importorskip("mpe2")
    make, rng = importlib.import_module(f"mpe2.{name}").parallel_env, np.random.default_rng(0)
    kwargs = {"max_cycles": 7, "continuous_actions": continuous}
    games = [make(**kwargs) for _ in range(2)]
    with envloom.make(make, 2, pad=True, env_kwargs=kwargs, **INLINE) as pool:
        rows = [(game, agent) for game in games for agent in game.possible_agents]
        assert pool.observation_spaces == tuple(game.observation_space(x) for game, x in rows)
        assert pool.action_spaces == tuple(game.action_space(x) for game, x in rows)
        batch = pool.reset()
        seen = {game: game.reset(seed=seed)[0] for seed, game in enumerate(games)}
        for _ in range(20):
            actions, chosen = envloom.sample_legal(batch, rng=rng), {game: {} for game in games}
            for row, (game, agent) in enumerate(rows):
                assert_padded(batch.obs[row], seen[game][agent])
                space = game.action_space(agent)
                chosen[game][agent] = actions[row][: space.shape[0]] if continuous else actions[row]
                if "speaker" in name and not continuous:
                    assert batch.masks[row].tolist() == [k < space.n for k in range(5)]
            batch, results = pool.step(actions), {x: x.step(chosen[x]) for x in games}
            assert batch.valid.all()
            for row, (game, agent) in enumerate(rows):
                obs, reward, _, truncated, _ = (part[agent] for part in results[game])
                assert (batch.rewards[row], batch.truncated[row]) == (np.float32(reward), truncated)
                if truncated:
                    assert_padded(batch.final_obs[row], obs)
            seen = {x: results[x][0] if x.agents else x.reset()[0] for x in games}
        assert batch.episode_index.min() == 2


def test_the_layer_masks_refuses_and_passes_calls_on():
    with envloom.make(Dial, 2, env_kwargs=SIZES, pad=True, **INLINE) as pool:
        assert pool.single_observation_space == Box(np.float32([1, 1, 0, 0]), 2)
        assert pool.reset().masks.tolist() == [[0, 1, 0, 0], [0, 1, 1, 1]]
        batch = pool.step([3, 3])
        assert batch.engine_status.tolist() == [Status.ACTION_ERROR, Status.OK]
        assert "Discrete(2) but received 3" in pool.panics()[0].message
        assert pool.get_attr("turns") == [0, 1]
        pool.set_attr("shown", 4, env_ids=[1])
        core_of(pool).call_each("set_outer", "turns", 2, None)
        assert pool.step([1, 1]).valid.all() and pool.get_attr("turns") == [3, 3]
        pool.set_attr("shown", 4)  # which fits the pool's space, but not the first env's own
        with pytest.raises(envloom.FaultBudgetError):
            pool.step([1, 1])
        faults = {(x.env_id, x.stage, x.code) for x in pool.panics()[1:]}
        assert faults == {(0, "step", Status.BAD_OUTPUT), (0, "reset", Status.BAD_OUTPUT)}


@pytest.mark.parametrize(
    ("env", "pad", "text"),
    [
        (["CartPole-v1", "Acrobot-v1"], False, r"Discrete\(3\).*Discrete\(2\). Pass pad=True"),
        (["CartPole-v1", "Pendulum-v1"], False, "pad=True cannot join them either"),
        (["CartPole-v1", "Pendulum-v1"], True, r"cannot join.* Discrete\(2\) and Box\(-2.0"),
        (["CartPole-v1", "envloom/Leduc-v0"], True, "same spaces, agents and seats"),
        (["tests.conformance.games:UnlikeTogether"], False, r"\(5,\).*\(3,\).* Pass pad=True"),
    ],
)
def test_a_refusal_names_both_spaces(env, pad, text):
    kwargs = {"seats": 0} if len(env) == 1 else None
    with pytest.raises(envloom.SpecMismatch, match=f"(?s){text}"):
        envloom.make(env, pad=pad, env_kwargs=kwargs, **INLINE)


def test_a_pool_without_pad_and_a_lease_tell_their_rows_spaces():
    with envloom.make("envloom/Swarm-v0", 2, **INLINE) as pool:
        assert pool.action_spaces == (pool.single_action_space,) * 2 * len(pool.agents)
    with envloom.make(Dial, 4, env_kwargs=SIZES * 2, pad=True, **INLINE) as pool:
        own = core_of(pool).layout.spec.own_spaces(range(1, 3))
        assert [row.action_space for row in own] == [Discrete(4), Discrete(2)]


@pytest.mark.parametrize(
    ("limits", "size"), [((5, 70, 9), 70), ((5, None, 9), 32_768), ((None, 50_000, 9), 50_000)]
)
def test_the_journal_fits_the_longest_task(limits, size):
    with envloom.make(limited, 3, env_kwargs=[{"steps": x} for x in limits], **INLINE) as pool:
        assert core_of(pool).layout.journal_size == size


def test_a_narrow_tasks_report_replays_alone_in_the_pools_spaces(tmp_path):
    kwargs = [{"size": 4}, {"size": 2, "worn": True}]
    with envloom.make(Dial, 2, env_kwargs=kwargs, pad=True, **INLINE) as pool:
        report = first_report(pool, lambda batch, step: [3, step % 2])
    result = replay(report)
    assert result.recurred and result.playback.digests and not result.playback.difference
    assert shrink(report, result.playback, seconds=0).actions == [0, 1]
    with built_here(report, "--pdb") as (_, handle):
        assert handle.env.action_space == Discrete(4)
    path = emitted(report, tmp_path)
    assert "def recorded" in path.read_text()
    assert_fails_until_fixed(path, "worn out")


@pytest.mark.parametrize("game", ["UnlikeTurns", "UnlikeTogether"])
def test_an_emitted_test_gives_each_agent_its_own_action(tmp_path, game):
    env = f"tests.conformance.games:{game}"
    with envloom.make(env, 1, env_kwargs={"seats": 0}, pad=True, **INLINE) as pool:
        pool.reset()
        for action in 0, 0, 6:  # the last raises
            pool.step([action, 15] if pool.agents else [action])
        report = read_report(pool.panics()[0].report_path)
    assert "planted" in run_python_file(emitted(report, tmp_path), fixed=False).stderr
