"""A dead worker's other envs carry on exactly, or say that they do not."""

import os
import signal

import numpy as np
import pytest

import envloom
from envloom import Status
from envloom.shared.faults.panic import NO_ENV
from tests.support import wait_until
from tests.support.fault_envs import (
    Gated,
    Scripted,
    Unrepeatable,
    act,
    flags,
    is_waiting,
    make,
    undisturbed,
)

FIELDS = (
    "obs", "rewards", "terminated", "truncated", "valid", "engine_status", "episode_index",
    "episode_seed", "episode_return", "episode_length", "decision_id",
)  # fmt: skip
LOST = Status.COLLATERAL


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("CartPole-v1", {}),
        ("CartPole-v1", {"seeding": "episode"}),
        ("CartPole-v1", {"autoreset": "next_step"}),
        ("CartPole-v1", {"autoreset": "disabled"}),
        ("HalfCheetah-v5", {}),
        ("ALE/Pong-v5", {}),
    ],
)
@pytest.mark.thorough_cases("ALE/*")
def test_shard_mates_survive_kill_9_bit_exactly_in_first_and_later_episodes(env, options):
    length = 30 if "Pong" in env else 12  # Pong's first steps ignore the actions
    kills = {length // 2, length, length + 1, 2 * length + length // 2, 3 * length - 1}
    options = {**options, "num_workers": 1, "env_kwargs": {"max_episode_steps": length}}
    with make(env, 2, **options) as pool, make(env, 2, **options) as reference:
        space = pool.single_action_space
        space.seed(0)
        batch, expected = pool.reset(), reference.reset()
        for step in range(4 * length):
            if step in kills:
                os.kill(pool.worker_pids[0], signal.SIGKILL)
            ended = np.flatnonzero(batch.terminated | batch.truncated)
            if options.get("autoreset") == "disabled" and len(ended):
                pool.reset(env_ids=ended), reference.reset(env_ids=ended)
            actions = np.array([space.sample(), space.sample()])
            batch, expected = pool.step(actions), reference.step(actions)
            for name in FIELDS:
                assert getattr(batch, name).tobytes() == getattr(expected, name).tobytes(), name
        assert batch.episode_index.min() >= 3
        assert [panic.env_id for panic in pool.panics()] == [NO_ENV] * len(kills)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"env": Unrepeatable}, "did not repeat itself"),
        ({"journal_size": 0}, "journal is off"),
        ({"journal_size": 2, "standby": False}, "longer than the journal"),
        ({"restore_timeout": 0}, "none is restored under restore_timeout=0"),
    ],
)
def test_an_env_that_cannot_be_restored_is_collateral(options, why, caplog):
    with make(fault_reward=-3.0, **options) as pool:
        pool.reset()
        for _ in range(3):
            before = pool.step(act(pool))
        batch = pool.step(act(pool, e1="segfault"))
        assert batch.engine_status.tolist() == [LOST, Status.CRASH, 0, 0]
        assert batch.rewards.tolist() == [0, -3, 1, 1]
        assert flags(batch, 0) == {"truncated"}
        assert np.array_equal(batch.final_obs[0], before.obs[0])
        assert (batch.episode_index[0], batch.obs[0, 0]) == (1, 0)
        assert batch.episode_seed[0] != before.episode_seed[0]
        assert why in caplog.text
        assert (len(pool.panics()), pool.stats()["collateral"]) == (1, 1)
        assert pool.step(act(pool)).valid.all()


def test_an_episode_lost_through_two_deaths_in_one_step_is_counted_once():
    with make(Unrepeatable, 2, num_workers=1) as pool:
        pool.reset()
        for deaths in (1, 2):
            os.kill(pool.worker_pids[0], signal.SIGKILL)
            wait_until(lambda deaths=deaths: len(pool.panics()) == deaths)
            pool.get_attr("difficulty")  # the new worker is ready
        assert pool.step(act(pool)).engine_status.tolist() == [LOST, LOST]
        assert pool.stats()["collateral"] == 2


def test_settings_calls_and_reset_options_survive_a_death():
    def play(pool, last):
        pool.set_attr("difficulty", 1.0)
        pool.reset(options={"start": 50.0})
        pool.step(act(pool))
        pool.call("raise_difficulty", 2.0)
        pool.step(act(pool))
        pool.call("raise_difficulty", 4.0, env_ids=[0, 1])
        return pool.step(act(pool, e1=last))

    with make() as pool, make() as reference:
        batch, expected = play(pool, "segfault"), play(reference, "play")
        assert batch.engine_status.tolist() == [0, Status.CRASH, 0, 0]
        assert np.array_equal(batch.obs[0], expected.obs[0])
        assert batch.obs[:, 2].tolist() == [7, 7, 3, 3]
        # In later episodes, and with no call applied twice.
        pool.step(act(pool, e0="win", e1="win"))
        for _ in range(2):
            batch = pool.step(act(pool, e0="abort"))
            assert batch.engine_status.tolist() == [Status.CRASH, 0, 0, 0]
        assert pool.get_attr("difficulty") == [7, 7, 3, 3]


def test_a_worker_that_is_killed_while_it_restores_is_replaced_in_turn(tmp_path):
    gate = tmp_path / "gate"
    with make(Gated, env_kwargs={"gate": gate}, repeatable=True) as pool:
        pool.reset()
        pool.step(act(pool))
        gate.touch()
        for _ in range(3):
            victim = pool.worker_pids[0]
            os.kill(victim, signal.SIGKILL)
            wait_until(lambda old=victim: (x := pool.worker_pids[0]) != old and is_waiting(gate, x))
        gate.unlink()
        batch = pool.step(act(pool))
        assert batch.valid.all()
        assert np.array_equal(batch.obs, [undisturbed(env, 2) for env in range(4)])
        assert [panic.stage for panic in pool.panics()] == ["idle", "restore", "restore"]


def test_an_env_that_hangs_in_its_replay_is_given_up(tmp_path):
    gate = tmp_path / "gate"
    kwargs = [{"gate": gate}, {"gate": tmp_path / "open"}]
    options = {"env_kwargs": kwargs, "restore_timeout": 1, "repeatable": True}
    with make(Gated, 2, num_workers=1, **options) as pool:
        pool.reset()
        pool.step(act(pool))
        gate.touch()
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        batch = pool.step(act(pool))
        assert batch.engine_status.tolist() == [LOST, 0]
        assert np.array_equal(batch.obs[1], undisturbed(1, 2))
        assert [(x.code, x.stage) for x in pool.panics()][1:] == [(Status.TIMEOUT, "restore")]


@pytest.mark.parametrize("kind", ["exception", "segfault", "sleep"])
@pytest.mark.thorough_cases("sleep")
def test_a_constructor_that_fails_once_in_a_recovery_costs_only_its_own_episode(tmp_path, kind):
    fuse = tmp_path / "fuse"
    with make(env_kwargs=[{"fuse": fuse}, {}, {}, {}], start_timeout=4, standby=False) as pool:
        pool.reset()
        pool.set_attr("difficulty", 2.0)
        pool.step(act(pool))
        fuse.write_text(f"{kind} once")
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        batch = pool.step(act(pool))
        assert batch.engine_status.tolist() == [LOST, 0, 0, 0]
        assert batch.obs[:, 0].tolist() == [0, 2, 2, 2]
        assert batch.obs[:, 2].tolist() == [2] * 4
        assert pool.step(act(pool)).valid.all()


@pytest.mark.parametrize("kind", ["exception", "abort"])
def test_a_constructor_that_never_works_again_spends_the_budget(tmp_path, kind):
    fuse = tmp_path / "fuse"
    with make(env_kwargs=[{"fuse": fuse}, {}, {}, {}], fault_budget=2) as pool:
        pool.reset()
        fuse.write_text(kind)
        with pytest.raises(envloom.FaultBudgetError, match=f"in _{kind}"):
            pool.step(act(pool, e0="segfault"))
        batch = pool.step(act(pool))
        assert batch.engine_status.tolist() == [Status.RETIRED, 0, 0, 0]
        assert np.array_equal(batch.obs[1], undisturbed(1, 2))


def test_a_mask_is_still_read_from_an_env_that_was_rebuilt_late(tmp_path):
    class Masked(Scripted):
        def action_masks(self):
            return np.arange(self.action_space.n) != self.steps

    fuse = tmp_path / "fuse"
    with make(Masked, 1, num_workers=1, env_kwargs={"fuse": fuse}) as pool:
        pool.reset()
        pool.step(act(pool))
        fuse.write_text("exception once")
        batch = pool.step(act(pool, e0="segfault"))
        for steps in range(3):
            assert np.flatnonzero(~batch.masks[0]).tolist() == [steps]
            batch = pool.step(act(pool))
