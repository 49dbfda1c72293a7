"""A recovery repeats no effect and destroys nothing. An env for which it would have to is lost."""

import fcntl
import multiprocessing.util
import sqlite3

import gymnasium as gym
import numpy as np
import pytest

from envloom import Status
from tests.recovery.disturbing import (
    BOTH_PATHS,
    assert_same_rows,
    kill_worker,
    losses,
    make,
    play,
    standby_of,
    worker_stats,
)
from tests.recovery.envs import CRASH, PLAY, Fragile
from tests.recovery.touching import (
    Archiving,
    Ballast,
    Bouncing,
    Configured,
    Locking,
    Noting,
    Ordering,
    Planting,
    Simulated,
    Snapshotting,
    Unmasked,
    orders,
)
from tests.support import wait_until

OK, LOST = Status.OK, Status.COLLATERAL


def ordering(path, at=None, **options):
    """Only the first of three envs commits. The last will crash."""
    return make(
        Ordering, 3, env_kwargs=[{"path": path, "at": at}, *[{"path": None}] * 2], **options
    )


def crash_after(pool, steps):
    pool.reset()
    for _ in range(steps):
        pool.step([PLAY] * 3)
    return pool.step([PLAY, PLAY, CRASH]).engine_status.tolist()


@BOTH_PATHS
def test_an_env_with_effects_is_lost_alone_and_the_log_says_why(standby, tmp_path, caplog):
    with ordering(tmp_path / "orders.db", standby=standby) as pool:
        assert crash_after(pool, 20) == [LOST, OK, Status.CRASH]
        assert pool.step([PLAY] * 3).valid.all()
    assert orders(tmp_path / "orders.db")[:-1] == list(range(1, 22))
    assert "orders.db" in caplog.text and "repeatable=True" in caplog.text


def test_an_effect_of_the_step_in_flight_is_not_repeated(tmp_path):
    with ordering(tmp_path / "orders.db", at=[4]) as pool:
        assert crash_after(pool, 3) == [LOST, OK, Status.CRASH]
    assert orders(tmp_path / "orders.db") == [4]


def test_a_death_while_a_steps_outputs_are_read_repeats_no_later_envs_effect(tmp_path):
    with make([Unmasked, lambda: Ordering(tmp_path / "orders.db", at=[3])]) as pool:
        pool.reset()
        statuses = [pool.step([PLAY] * 2).engine_status.tolist() for _ in range(3)]
    assert statuses == [[OK, OK], [OK, OK], [Status.CRASH, LOST]]
    assert orders(tmp_path / "orders.db") == [3]


def test_a_write_after_a_long_calm_is_noticed_at_once(tmp_path):
    with make(lambda: Snapshotting(Fragile(), tmp_path, at=[4000, 4002]), 1) as pool:
        pool.reset()
        for _ in range(4000):
            pool.step([PLAY])
        kill_worker(pool)
        assert all(pool.step([PLAY]).valid[0] for _ in range(2))
    assert sorted(x.name for x in tmp_path.glob("snapshot-*")) == ["snapshot-1", "snapshot-2"]


def test_an_env_stays_exact_after_a_rare_effect(tmp_path):
    with ordering(tmp_path / "orders.db", at=[3]) as pool:
        assert crash_after(pool, 3) == [OK, OK, Status.CRASH]
    assert orders(tmp_path / "orders.db") == [3]


@BOTH_PATHS
def test_repeatable_steps_are_taken_again(standby, tmp_path):
    with ordering(tmp_path / "orders.db", standby=standby, repeatable=True) as pool:
        assert crash_after(pool, 3) == [OK, OK, Status.CRASH]
    assert orders(tmp_path / "orders.db").count(4) == 2


def test_an_env_that_reads_its_files_back_goes_on_by_replay(tmp_path):
    with make(Noting, env_kwargs={"folder": tmp_path}, state_by="replay") as pool:
        pool.reset()
        for step in range(12):
            batch = pool.step([PLAY, CRASH if step in (3, 8) else PLAY])
            assert (batch.valid[0], batch.rewards[0]) == (True, step % 6 + 1)


def test_without_rehearsals_only_known_envs_go_on(monkeypatch, caplog):
    monkeypatch.setenv("ENVLOOM_PORTABLE", "1")
    envs = [lambda: gym.make("CartPole-v1"), lambda: gym.Wrapper(gym.make("CartPole-v1"))]
    with make(envs) as pool:
        list(play(pool, 3))
        kill_worker(pool)
        assert pool.step([0, 0]).engine_status.tolist() == [OK, LOST]
    assert "a rehearsal needs Linux" in caplog.text


def test_a_lost_env_keeps_its_settings_and_gets_no_effect_of_a_call_again(tmp_path):
    with ordering(tmp_path / "orders.db") as pool:
        pool.reset()
        for _ in range(20):  # after which its worker has stopped forking for each effect
            pool.step([PLAY] * 3)
        pool.call("promote"), pool.call("order", env_ids=[0]), pool.set_attr("gravity", 5)
        before = orders(tmp_path / "orders.db")
        kill_worker(pool)
        assert (pool.get_attr("level"), pool.get_attr("gravity")) == ([1] * 3, [5] * 3)
    assert orders(tmp_path / "orders.db") == before


@BOTH_PATHS
def test_a_counter_of_episodes_never_goes_back(standby, tmp_path):
    def files():
        return {x.name: x.read_bytes() for x in tmp_path.glob("episode-*")}

    with make(lambda: Archiving(Fragile(2), tmp_path), 1, standby=standby) as pool:
        pool.reset()
        for steps in (41, 6):
            for _ in range(steps):
                pool.step([PLAY])
            before = files()
            kill_worker(pool)
            for _ in range(4):
                pool.step([PLAY])
            assert before.items() < files().items()


@BOTH_PATHS
@pytest.mark.parametrize("death", ["kill", "crash"])
def test_a_constructor_empties_no_mapped_file(standby, death, tmp_path):
    with make(Planting, 1, env_kwargs={"path": tmp_path / "field"}, standby=standby) as pool:
        pool.reset()
        for _ in range(3):
            pool.step([PLAY])
        if death == "kill":
            kill_worker(pool)
        assert not pool.step([CRASH if death == "crash" else PLAY]).valid[0]
        assert pool.step([PLAY]).valid[0]
    assert np.fromfile(tmp_path / "field", np.int64)[0] == 4


def test_a_constructor_that_runs_again_writes_its_settings_and_spares_its_log(tmp_path):
    with make(Configured, 1, env_kwargs={"folder": tmp_path}, standby=False) as pool:
        pool.reset()
        for _ in range(2):
            pool.step([PLAY])
            kill_worker(pool)
            assert pool.step([PLAY]).valid[0]
            assert int((tmp_path / "settings").read_text()) == pool.worker_pids[0]
    assert (tmp_path / "log").read_text().split() == ["header", *["step"] * 4]


def test_no_constructor_runs_again_for_envs_that_connect_only_later(tmp_path):
    with make(Simulated, 1, env_kwargs={"folder": tmp_path}) as pool:
        pool.reset()
        for _ in range(2):
            pool.step([PLAY])
            assert "connection" in worker_stats(pool)["no_standby"]
            kill_worker(pool)
            assert pool.step([PLAY]).valid[0]
    assert (tmp_path / "log").read_text().split() == ["step"] * 4
    assert (tmp_path / "headed").read_text() == "header\n"


def test_a_database_that_an_env_has_open_keeps_what_others_commit(tmp_path):
    def connected():
        env = gym.Wrapper(Fragile())
        env.database = sqlite3.connect(tmp_path / "orders.db")
        return env

    with make(connected, 1) as pool:
        pool.reset()
        Ordering(tmp_path / "orders.db").order()
        kill_worker(pool)
        pool.step([PLAY])
        assert "read and written" in worker_stats(pool)["no_standby"]
    assert orders(tmp_path / "orders.db") == [0]


def test_a_lock_lasts_through_a_takeover_and_ends_when_its_file_is_closed(tmp_path):
    with make(Locking, 1, env_kwargs={"path": tmp_path / "lock"}) as pool:
        pool.reset()
        kill_worker(pool)
        assert standby_of(pool)
        with open(tmp_path / "lock") as file:
            with pytest.raises(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            pool.call("let_go")
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_finalizers_run_after_a_takeover(tmp_path):
    def finalized():
        multiprocessing.util.Finalize(None, (tmp_path / "ran").touch, exitpriority=0)
        return Fragile()

    with make(finalized, 1) as pool:
        kill_worker(pool)
        pool.reset()
    assert (tmp_path / "ran").exists()


def test_stats_count_the_memory_of_a_standby():
    with make(Ballast, 1) as pool:
        pool.reset()

        def is_counted():
            pool.step([PLAY])
            return (stats := worker_stats(pool))["standby_memory_bytes"] > 30 << 20 and stats

        assert wait_until(is_counted)["memory_bytes"] > 62 << 20


def test_pybullet_goes_on_exactly_through_deaths():
    pytest.importorskip("pybullet")
    env = [lambda: gym.wrappers.TimeLimit(Bouncing(), 7)] * 2
    with make(env) as pool, make(env) as reference:
        rows = play(pool, 30, lambda step: step in (3, 19) and kill_worker(pool))
        assert_same_rows(rows, play(reference, 30))
        assert losses(pool) == (0, 0)
