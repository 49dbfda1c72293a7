"""The env that crashed gets a new core, and keeps all else."""

import json
import os

import pytest

import envloom
from envloom import Status
from tests.recovery.disturbing import BOTH_PATHS, kill_worker, losses, make
from tests.recovery.envs import CRASH, CRASH_IN_RESET, HANG, PLAY, Fragile, Saving, Tally


def strike(pool, how):
    """Env 0 fails. Returns how many steps it finished meanwhile."""
    if how == "call":
        with pytest.raises(envloom.EnvloomError, match="CRASH"):
            pool.call("crash", env_ids=[0])
    action = {"step": CRASH, "hang": HANG, "reset": CRASH_IN_RESET, "call": PLAY}[how]
    first, mate = pool.step([action, PLAY]).engine_status
    assert first != Status.OK == mate
    return int(how == "reset")


@BOTH_PATHS
@pytest.mark.parametrize("wrapped", [True, False], ids=["wrapped", "bare"])
def test_it_keeps_its_wrappers_and_what_calls_did(standby, wrapped):
    with make(Fragile, wrappers=[Tally] * wrapped, standby=standby, step_timeout=0.5) as pool:
        pool.reset()
        rounds = steps = 0
        for how in ("step", "reset", "call", "hang", "step"):
            for _ in range(70):
                rounds += 1
                pool.call("promote"), pool.call("add_goal")
                if wrapped:
                    pool.call("raise_bonus"), pool.call("double_gravity")
                pool.set_attr("length", 3 + rounds % 2)
                assert not pool.step([PLAY, PLAY]).engine_status.any()
            steps += 70 + strike(pool, how)
            expected = {"level": rounds, "goals": {"near": rounds}, "length": 3 + rounds % 2}
            if wrapped:
                expected |= {"bonus": rounds, "gravity": 2**rounds, "tally": steps}
            assert {name: pool.get_attr(name)[0] for name in expected} == expected, how
            assert pool.get_attr("built_in")[0] == pool.worker_pids[0], how
            assert pool.get_attr("level")[1] == rounds
        assert losses(pool) == (0, 0)


@BOTH_PATHS
def test_it_keeps_its_snapshot(standby):
    with make(Saving, standby=standby) as pool:
        pool.reset()
        for how in ("step", "call", "reset"):
            for _ in range(10):
                pool.step([PLAY, PLAY])
            episodes = pool.get_attr("episodes")[0]
            strike(pool, how)
            # The reset that crashed may count.
            assert pool.get_attr("episodes")[0] - episodes in ((1, 2) if how == "reset" else (1,))


@BOTH_PATHS
def test_a_crash_in_a_call_still_shows_after_the_env_was_held_and_its_worker_died(standby):
    with make(Fragile, standby=standby) as pool:
        pool.reset()
        with pytest.raises(envloom.EnvloomError, match="CRASH"):
            pool.call("crash", env_ids=[0])
        pool.step([PLAY], [1])
        kill_worker(pool)
        assert pool.step([PLAY, PLAY]).engine_status.tolist() == [Status.CRASH, Status.OK]
        assert pool.step([PLAY, PLAY]).valid.all()


@BOTH_PATHS
def test_a_state_that_was_taken_after_a_crash_gets_its_new_core_through_a_death(standby):
    options = {"autoreset": "next_step", "state_by": "capture", "standby": standby}
    with make(Fragile, wrappers=[Tally], **options) as pool:
        pool.reset()
        pool.step([CRASH, PLAY])
        pool.set_state(pool.get_state([0]), [1])
        kill_worker(pool)
        pool.step([PLAY, PLAY])
        assert pool.get_attr("built_in") == pool.worker_pids * 2


def test_a_crash_in_a_call_leaves_the_report_of_the_same_crash_in_a_step(tmp_path):
    class Exits(Fragile):
        def step(self, action):
            self.leave()

        def leave(self):
            os._exit(7)

    with make(Exits, 1, autoreset="next_step", report_dir=tmp_path) as pool:
        pool.reset()
        pool.step([PLAY])
        with pytest.raises(envloom.EnvloomError):
            pool.call("leave")
        first, second = pool.panics()
    assert (first.signature, first.fingerprint) == (second.signature, second.fingerprint)
    stages = [json.loads(x.report_path.read_text())["panic"]["stage"] for x in (first, second)]
    assert stages == ["step", "call"]
