"""What a shard's deaths leave for its next worker to know, with no process."""

from envloom.server.recovery.plan import OUTSIDE_KILLS, UNEXPLAINED_DEATHS, Place, RecoveryPlan
from envloom.shared.faults.status import Status
from envloom.shared.memory.control import WHOLE_SHARD, Stage
from envloom.shared.memory.fields import Phase
from envloom.shared.protocol.messages import PendingFault

RUNNING = ([Place(Phase.RUNNING)] * 3).__getitem__


def abandoned(plan):
    return {i for i, env in plan.envs.items() if env.is_abandoned}


def test_faults_are_pending_until_the_next_commit():
    plan = RecoveryPlan(3)
    plan.move_on(4, RUNNING, 0)
    plan.note_fault(1, fault := PendingFault(Status.CRASH, Stage.STEP), RUNNING(1), 1)
    plan.died_restoring(2, outside=False)
    plan.move_on(4, RUNNING, 0)
    assert (plan.pending, abandoned(plan)) == ({1: fault}, {2})
    plan.move_on(5, RUNNING, 0)
    assert (plan.pending, abandoned(plan)) == ({}, set())


def test_the_faults_of_an_engines_rows_stay_apart_from_its_own():
    plan, illegal = RecoveryPlan(1), PendingFault(Status.ACTION_ERROR, Stage.STEP)
    faults = {0: illegal, 2: illegal, WHOLE_SHARD: PendingFault(Status.CRASH, Stage.STEP)}
    for index, fault in faults.items():
        plan.note_fault(index, fault, RUNNING(0), 1)
    assert plan.pending == faults
    assert {i: env.crashes for i, env in plan.envs.items()} == {0: 1}


def test_a_crash_counts_until_the_env_has_begun_an_episode():
    plan = RecoveryPlan(3)
    plan[0].crashes = plan[1].crashes = 2
    plan.move_on(1, [Place(Phase.BROKEN), Place(Phase.FRESH)].__getitem__, 0)
    assert (plan[0].crashes, plan[1].crashes) == (2, 0)


def test_how_far_a_command_got_is_forgotten_with_that_command():
    plan = RecoveryPlan(3)
    plan.move_on(0, RUNNING, 7)
    plan.reached = 2
    plan.move_on(0, RUNNING, 7)
    assert plan.reached == 2
    plan.move_on(0, RUNNING, 0)
    assert plan.reached == -1


def test_an_env_is_abandoned_after_one_death_of_its_own_or_several_from_outside():
    plan = RecoveryPlan(3)
    plan.died_restoring(WHOLE_SHARD, outside=False)
    for _ in range(OUTSIDE_KILLS - 1):
        plan.died_restoring(1, outside=True)
        plan.died_restoring(2, outside=True)
    assert abandoned(plan) == {0}
    plan.died_restoring(2, outside=True)
    assert abandoned(plan) == {0, 2}


def test_deaths_that_recur_with_no_env_to_blame_end_the_shards_episodes():
    plan = RecoveryPlan(3)
    for _ in range(UNEXPLAINED_DEATHS):
        assert (abandoned(plan), plan.distrusts_standby) == (set(), False)
        plan.died_unexplained()
    assert (abandoned(plan), plan.distrusts_standby) == ({0, 1, 2}, True)
