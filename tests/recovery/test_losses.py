"""Envs that cannot have a standby, and envs that do not repeat themselves."""

import gymnasium as gym
import pytest

from envloom import Status
from tests.recovery.disturbing import (
    BOTH_PATHS,
    assert_same_rows,
    kill_worker,
    losses,
    make,
    play,
    worker_stats,
)
from tests.recovery.envs import Fickle, Holding, Scheduled
from tests.recovery.stacks import Walk


@pytest.fixture(scope="module")
def walked():
    with make(Walk) as pool:
        return list(play(pool, 40))


@pytest.mark.parametrize(
    ("what", "when"),
    [("thread", "build"), ("thread", "step"), ("process", "reset"), ("connection", "step")],
)
def test_an_env_that_holds_something_goes_on_from_captured_state(what, when, walked):
    with make(
        Holding, env_kwargs={"what": what, "when": when}, repeatable=what != "connection"
    ) as pool:
        rows = play(pool, 40, lambda step: step in (14, 30) and kill_worker(pool))
        assert_same_rows(rows, walked)
        assert losses(pool) == (0, 0)
        assert what in worker_stats(pool)["no_standby"]
        assert worker_stats(pool)["standby_pid"] is None


FICKLE = {  # where it shows, and what the log calls that
    "reward": "rewards",
    "sum": "rewards",
    "mask": "masks",
    "column": "columns",
    "state": "state_bytes()",
    "last reward": "rewards",
    "flag": "flags",
    "final obs": "obs",
    "nowhere": None,
}


def play_and_kill(pool):
    pool.reset()
    for _ in range(5):  # a whole episode
        pool.step([0] * pool.num_envs)
    kill_worker(pool)
    return pool.step([0] * pool.num_envs).engine_status.tolist()


@BOTH_PATHS
def test_an_env_that_does_not_repeat_itself_is_caught(standby, tmp_path, caplog):
    kwargs = [{"where": where, "home": tmp_path / "home"} for where in FICKLE]
    options = {"columns": {"gold": "int32"}, "autoreset": "next_step", "standby": standby}
    with make(Fickle, len(FICKLE), env_kwargs=kwargs, **options) as pool:
        statuses = dict(zip(FICKLE, play_and_kill(pool), strict=True))
        assert statuses == {x: Status.COLLATERAL if FICKLE[x] else Status.OK for x in FICKLE}
        assert (pool.stats()["restored"], losses(pool)) == (1, (8, 8))
    assert all(cause in caplog.text for cause in FICKLE.values() if cause)


def test_a_standby_catches_it_in_an_episode_that_has_been_reset_since(tmp_path):
    kwargs = [{"where": where, "home": tmp_path / "home"} for where in FICKLE]
    with make(Fickle, len(FICKLE), env_kwargs=kwargs, columns={"gold": "int32"}) as pool:
        assert play_and_kill(pool) == [Status.COLLATERAL] * 8 + [Status.OK]


@BOTH_PATHS
@pytest.mark.parametrize("where", ["sum", "last reward", "nowhere"])
def test_so_is_a_vector_env(where, standby, tmp_path):
    def build(num_envs):
        return gym.vector.SyncVectorEnv([lambda: Fickle(where, tmp_path / "home")] * num_envs)

    with make(build, batched=True, columns={"gold": "int32"}, standby=standby) as pool:
        assert play_and_kill(pool) == [Status.COLLATERAL if FICKLE[where] else Status.OK] * 2


def test_a_wrapper_that_cannot_be_captured_needs_a_standby(caplog):
    for standby, status in ((True, Status.OK), (False, Status.COLLATERAL)):
        with make(Walk, wrappers=[Scheduled], standby=standby) as pool:
            assert play_and_kill(pool) == [status] * 2
    assert "Scheduled.levels" in caplog.text
