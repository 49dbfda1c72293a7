"""A pool that loads a checkpoint goes on as the one that saved it, and stays protected."""

import contextlib
import os

import numpy as np
import pytest

from envloom import Status
from envloom.diagnosis.replay.emit_test import emit_test
from envloom.diagnosis.replay.replay import replay
from envloom.shared.faults.reports import read_report
from tests.checkpoints import envs
from tests.checkpoints.playing import play_on, seen
from tests.recovery import stacks
from tests.recovery.disturbing import BOTH_PATHS, assert_same_rows, kill_worker, losses, make
from tests.recovery.test_stacks import STACKS, open_pool
from tests.server.capture import stacks as common
from tests.support import run_python

MODES = "same_step", "next_step", "disabled"
BY_SHARD = ("vector",)  # its random streams depend on the sharding
QUICK = [
    "cartpole", "cheetah", "lander", "breakout-sb3", "minigrid", "global-generators", "turn-based",
    "simultaneous", "vector", "weiss",
]  # fmt: skip
FULL = os.environ.get("ENVLOOM_CONFORMANCE") == "full"
CASES = [
    (name, mode)
    for k, name in enumerate(STACKS if FULL else QUICK)
    for mode in (["next_step"] if name == "vector" else MODES if FULL else [MODES[k % 3]])
]


@pytest.mark.parametrize(("name", "mode"), CASES)
@pytest.mark.thorough_cases("breakout-*")
def test_another_pool_goes_on_from_a_file_exactly_and_through_a_kill(name, mode, tmp_path):
    with (
        open_pool(name, num_envs=3, autoreset=mode) as first,
        open_pool(name, num_envs=3, autoreset=mode, num_workers=2, seed=9, standby=False) as second,
    ):
        _, batch = play_on(first, first.reset(), 47)
        first.save(tmp_path / "envs")
        with pytest.warns(match="num_workers=1") if name in BY_SHARD else contextlib.nullcontext():
            loaded = second.load(tmp_path / "envs")
        assert_same_rows([seen(loaded)], [seen(batch)])
        for steps in 3, 60:
            expected, batch = play_on(first, batch, steps)
            actual, loaded = play_on(second, loaded, steps)
            assert_same_rows(actual, expected)
            if steps == 3 and name != "torch":
                kill_worker(second)
        state = second.state_dict()
        expected, _ = play_on(second, loaded, 20)
        loaded = first.load_state_dict(state) if name not in BY_SHARD else first.reset(env_ids=[])
        kill_worker(first)
        assert_same_rows(play_on(first, loaded, 20)[0], expected)
        assert losses(first) == losses(second) == (0, 0)


@pytest.mark.parametrize("name", ["ant", "breakout-preprocessed", "minigrid"])
@pytest.mark.thorough_cases("breakout-*")
def test_one_state_makes_all_envs_follow_its_source(name):
    common.STACKS[name]().close()  # or it is skipped
    with make(common.STACKS[name], 3, num_workers=2, seeding="episode") as pool:
        _, batch = play_on(pool, pool.reset(), 33)
        state, space = pool.get_state([1]), pool.single_action_space
        actions = [np.stack([space.sample()] * 3) for _ in range(70)]
        expected = [pool.step(each).copy() for each in actions]
        start = pool.set_state(state * 3).copy()
        assert not start.valid.any() and set(start.episode_length) == {start.episode_length[1]}
        for each, then in zip(actions, expected, strict=True):
            batch = pool.step(each)
            for field in "rewards", "terminated", "truncated", "episode_return", "episode_seed":
                assert getattr(batch, field).tolist() == [getattr(then, field)[1]] * 3
            now, old = (x.obs["image"] if name == "minigrid" else x.obs for x in (batch, then))
            assert (now == old[1]).all()
        assert batch.episode_index[0] > start.episode_index[0]


def test_one_game_of_an_engine_takes_a_state_and_the_others_go_on():
    with open_pool("weiss", num_envs=3) as pool, open_pool("weiss", num_envs=3) as twin:
        for each in pool, twin:
            _, batch = play_on(each, each.reset(), 30)
        loaded = pool.set_state(pool.get_state([0]), [2])
        assert np.array_equal(loaded.obs, batch.obs[[0, 1, 0]])
        kill_worker(pool)
        for _ in range(20):
            actions = batch.masks.argmax(axis=1)
            batch = twin.step(actions)
            assert np.array_equal(pool.step(actions[[0, 1, 0]]).obs, batch.obs[[0, 1, 0]])


@BOTH_PATHS
def test_settings_travel_with_a_state_and_a_later_fault_replays(standby, tmp_path):
    options = {"wrappers": ["gymnasium.wrappers:NormalizeReward"], "standby": standby}
    with make(envs.Leveled, start_method="inline", state_by="capture", **options) as source:
        source.reset()
        source.call("raise_level", 10)
        for _ in range(12):
            source.step([0, 0])
        state = source.get_state([1])
    with make(envs.Leveled, seed=5, state_by="capture", **options) as pool:
        pool.set_attr("level", 99)
        pool.reset()
        pool.set_state(state, [0])
        pool.step([0, 0])
        pool.call("raise_level", 3, env_ids=[0])
        kill_worker(pool)
        assert pool.get_attr("level") == [13, 99]
        statuses = [pool.step([1, 1]).engine_status[0] for _ in range(4)]
        assert statuses == [0, 0, 0, Status.PANIC] and losses(pool) == (0, 0)
        report = read_report(pool.panics()[-1].report_path)
    assert report.episode.steps == 5 and replay(report).recurred
    if standby:
        (tmp_path / "emitted.py").write_text(emit_test(report)[0])
        emitted = run_python("import emitted; emitted.play()", cwd=tmp_path)
        assert "an unlucky level" in emitted.stderr


def test_a_random_rollout_goes_on_alike_after_a_checkpoint():
    def policy(batch, rng):
        return rng.integers(2, size=len(batch))

    options = {"start_method": "inline", "fingerprint_every": 7, "state_by": "capture"}
    with make(stacks.Walk, **options) as first, make(stacks.Walk, seed=4, **options) as second:
        first.reset()
        first.rollout(policy, 11)
        second.load_state_dict(first.state_dict())
        one, other = (pool.rollout(policy, 24) for pool in (first, second))
        assert np.array_equal(one.obs, other.obs) and seen(one.batch) == seen(other.batch)
        assert one.batch.state_fingerprint.all()
