"""Faults and losses. Every call of `run` is compared with the reference loop."""

import pytest

import envloom
from envloom.diagnosis.replay.replay import replay
from tests.conformance.envs import FAULTS, FORBIDDEN
from tests.conformance.lockstep import CORE
from tests.conformance.table import cases

each_fault = pytest.mark.parametrize("fault", FAULTS)


@cases("game", where=lambda case: case.kind.variant and not case.transport.has_nodes)
def test_a_fault_replays(pools, case):
    with pools.lockstep(case) as run:
        run.play(12)
        run.begin_ended()
        run.step()
        run.step(e1="assertion")
        result = replay(run.pool.panics()[-1].report_path)
        assert result.recurred and result.playback.digests and not result.playback.difference


@each_fault
@cases("game")
def test_a_fault_in_step(pools, case, fault):
    with pools.lockstep(case) as run:
        run.step()
        run.step(e1=fault, e2="win")
        run.play(8)


@cases("plain")
def test_faults_in_the_first_step_of_an_episode(pools, case):
    with pools.lockstep(case) as run:
        run.step("win")
        for fault in "exception", "bad_output", "assertion":
            run.begin_ended()
            run.step(e0=fault)
        run.play(4)


@each_fault
@cases("game")
def test_a_fault_in_the_reset_after_an_episode(pools, case, fault):
    with pools.lockstep(case) as run:
        run.step(e1=f"{fault}_in_reset")
        run.step(e1="win")
        if case.mode == "disabled":
            run.reset(env_ids=list(case.failing_with(1)))
        run.play(8)
        assert len(run.reference.panics) == 1


@each_fault
@cases("plain")
def test_a_fault_in_a_reset_of_all_envs(pools, case, fault):
    with pools.lockstep(case) as run:
        run.step(e1=f"{fault}_in_reset")
        run.reset(options={"level": 2})
        run.play(8)


@pytest.mark.parametrize("fault", ["exception", "crash"])
@cases("game", where=lambda case: case.mode == "disabled")
def test_after_a_fault_a_step_is_refused_until_each_env_is_reset(pools, case, fault):
    with pools.lockstep(case) as run:
        run.step()
        run.step(e1=fault)
        for env in run.ended:
            with pytest.raises(envloom.EnvloomError, match="ended"):
                run.send([0] * case.num_envs)
            run.reset(env_ids=[env])
        run.play(4)


@pytest.mark.parametrize("fault", FAULTS[:3])
@cases("game", where=lambda case: "events" not in case.kind.lacks)
def test_the_events_of_a_faulted_step_show_on_no_later_row(pools, case, fault):
    with pools.lockstep(case, ["events"]) as run:
        run.step(e1=fault)
        run.play(3)
        run.begin_ended()
        run.step(e1=fault)
        run.reset()
        run.step()


@cases(
    "strict", where=lambda case: "check_actions" in case.options and "masks" not in case.kind.lacks
)
def test_a_masked_action_is_a_fault_only_while_its_mask_lasts(pools, case):
    with pools.lockstep(case) as run:
        run.step("offer")
        run.step("mute", e1=FORBIDDEN)
        run.begin_ended()
        run.step(FORBIDDEN)
        assert run.reference.panics == [(1, envloom.Status.ACTION_ERROR)]


@cases("strict")
def test_an_env_past_its_fault_budget_is_retired_until_the_next_reset(pools, case):
    with pools.lockstep(case, spoils=True) as run:
        for _ in range(2):  # a clean episode wipes the count
            run.step("win")
            run.begin_ended()
            for _ in range(case.options["fault_budget"]):
                run.step(e3="exception")
                run.begin_ended()
        run.step(e3="exception", over_budget=True)
        run.play(4)
        run.reset()
        run.play(4)


@cases("retiring")
def test_a_retired_env_stays_retired(pools, case):
    with pools.lockstep(case, spoils=True) as run:
        run.step()
        run.step(e1="exception")
        run.play(6)
        run.reset()
        run.play(3)


@cases("game", scripted=False)
def test_rows_are_exact_after_a_killed_worker(pools, case):
    with pools.lockstep(case, (*CORE, "masks", "actor", "events")) as run:
        run.play(9)
        run.play_until(lambda: run.envs[0].row["terminated"] or run.envs[0].row["truncated"])
        run.kill_worker()
        run.play(12)


@cases("game", scripted=False, where=lambda case: case.mode == "disabled")
def test_rows_are_exact_after_a_worker_is_killed_just_after_a_partial_reset(pools, case):
    with pools.lockstep(case) as run:
        run.play(2)
        run.reset(env_ids=[1])
        run.kill_worker()
        run.play(5)


@cases("game", scripted=False, where=lambda case: case.transport.has_nodes)
def test_a_lost_nodes_rows_are_collateral_and_then_begin_new_episodes(pools, case):
    with pools.lockstep(case) as run:
        run.play(8)
        run.play_until(lambda: not run.ended)
        run.lose_node()
        run.play(10)
