"""Rewards that are vectors, as in MO-Gymnasium."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import envloom
from envloom import Status
from envloom.diagnosis.replay.emit_test import emit_test
from envloom.shared.faults.reports import read_report
from tests.checkpoints.playing import play_on
from tests.pool import objective_envs
from tests.recovery.disturbing import assert_same_rows, kill_worker, losses, make
from tests.support import run_python

mo = pytest.importorskip("mo_gymnasium")
TREASURE = "deep-sea-treasure-v0"
inline = partial(make, start_method="inline")


def first_action(batch, rng):
    return (batch.decision_id % 3 == 2) * 2 + 1  # down, down, right


@pytest.mark.parametrize("name", [TREASURE, "resource-gathering-v0", "mo-hopper-v5"])
def test_rows_equal_a_plain_loop_through_a_kill(name):
    envs = [mo.make(name) for _ in range(2)]
    totals = [0.0, 0.0]
    with make(name, standby=name != TREASURE) as pool:
        assert pool.reward_space == envs[0].unwrapped.reward_space
        assert pool.reset(seed=3).rewards.shape == (2, *pool.reward_space.shape)
        for i, env in enumerate(envs):
            env.reset(seed=3 + i), env.action_space.seed(i)
        for step in range(80):
            if step == 33:
                kill_worker(pool)
            actions = np.stack([env.action_space.sample() for env in envs])
            batch = pool.step(actions)
            for i, env in enumerate(envs):
                obs, reward, terminated, truncated, _ = env.step(actions[i])
                totals[i] = totals[i] + reward.astype(float)
                assert np.array_equal(batch.rewards[i], reward.astype(np.float32))
                assert np.array_equal(batch.episode_return[i], totals[i]) and batch.valid[i]
                if terminated or truncated:
                    obs, totals[i] = env.reset()[0], 0.0
                assert np.array_equal(batch.obs[i], obs)
        assert losses(pool) == (0, 0)


def test_stores_rollouts_and_evaluation_gain_the_axis(tmp_path):
    with inline(TREASURE) as pool:
        store, whole = envloom.TransitionStore(50), envloom.TransitionStore(50)
        store.add(batch := pool.reset(seed=0))
        for _ in range(9):
            store.add(batch := pool.step(actions := first_action(batch, None)), actions)
        pool.reset(seed=0)
        whole.add(rollout := pool.rollout(first_action, 9))
        assert rollout.rewards.shape == rollout.episode_return.shape == (9, 2, 2)
        whole.save(tmp_path / "store")
        loaded = envloom.TransitionStore.load(tmp_path / "store").export()
        assert loaded.rewards.shape == (18, 2)
        assert np.array_equal(loaded.rewards, store.export().rewards)
        result = pool.evaluate(first_action, 3)
        assert result.returns == pytest.approx(np.array([[0.7, -1]] * 3))
        assert result.mean == pytest.approx([0.7, -1])


def test_the_drop_in_equals_mo_gymnasiums_own_vector_env_and_so_does_a_batched_pool():
    from mo_gymnasium.wrappers.vector import MORecordEpisodeStatistics, MOSyncVectorEnv

    makers = [partial(mo.make, "fruit-tree-v0")] * 3
    ours = MORecordEpisodeStatistics(envloom.VectorEnv(makers, start_method="inline"))
    theirs = MORecordEpisodeStatistics(MOSyncVectorEnv(makers))
    with inline(lambda n: MOSyncVectorEnv(makers[:n]), 3, batched=True) as pool:
        for each in ours, theirs, pool:
            each.reset(seed=1)
        for actions in np.random.default_rng(0).integers(2, size=(13, 3)):
            one, other = ours.step(actions), theirs.step(actions)
            assert np.array_equal(one[1].astype(np.float32), other[1])
            assert np.array_equal(pool.step(actions).rewards, other[1])
        assert np.allclose(one[4]["episode"]["r"], other[4]["episode"]["r"])
    ours.close()


@pytest.mark.parametrize(
    "wrapper",
    [mo.wrappers.LinearReward, partial(gym.wrappers.TransformReward, func=sum)],
    ids=["linear", "any"],
)
def test_a_wrapper_that_weighs_the_objectives_gives_numbers(wrapper):
    with inline(TREASURE, wrappers=[wrapper]) as pool:
        pool.reset()
        batch = pool.step([3, 3])
        assert pool.reward_space is None and batch.rewards.shape == (2,) and batch.valid.all()


def test_envs_with_other_objectives_are_refused():
    with pytest.raises(envloom.SpecMismatch, match=r"rewards of shape \(3,\)"):
        inline([TREASURE, "minecart-v0"], pad=True)


@pytest.mark.parametrize("reward", [1.0, [1.0], [1.0, np.nan], [1e39, -1e39], [1.0, 2.0, 3.0]])
def test_a_bad_vector_is_a_fault(reward, tmp_path):
    with inline(objective_envs.Paying, fault_reward=-2) as pool:
        pool.reset()
        pool.step([0, 0])
        pool.set_attr("reward", reward, [1])
        batch = pool.step([0, 0])
        assert batch.engine_status.tolist() == [0, Status.BAD_OUTPUT]
        assert batch.rewards.tolist() == [[1, -1], [-2, -2]]
        assert batch.episode_return.tolist() == [[2, -2], [-1, -3]]
        report = read_report(pool.panics()[0].report_path)
    if reward == [1.0, 2.0, 3.0]:
        (tmp_path / "emitted.py").write_text(emit_test(report)[0])
        emitted = run_python("import emitted; emitted.play()", cwd=tmp_path)
        assert "expected rewards of (2,)" in emitted.stderr


def test_a_restore_that_differs_in_parts_with_the_same_sum_is_flagged():
    with make(objective_envs.PayingItsPid, standby=False) as pool:
        play_on(pool, pool.reset(), 3)
        kill_worker(pool)
        assert pool.step([0, 0]).engine_status.tolist() == [Status.COLLATERAL] * 2


def test_a_checkpoint_and_a_subset_keep_the_vectors():
    with (
        inline("four-room-v0", state_by="capture") as first,
        inline("four-room-v0", seed=4, state_by="capture") as second,
    ):
        _, batch = play_on(first, first.reset(), 30)
        held = first.step([1], [1])
        assert np.array_equal(held.episode_return[0], batch.episode_return[0])
        loaded = second.load_state_dict(first.state_dict())
        assert_same_rows(play_on(second, loaded, 250)[0], play_on(first, held, 250)[0])
