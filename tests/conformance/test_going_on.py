"""Checkpoints and rollouts. The calls of `run` before and after are compared with the reference."""

import numpy as np

from tests.checkpoints.playing import seen
from tests.conformance.table import cases, is_asked_for, is_sampled
from tests.support.rollouts import assert_rollout_is, stepped


def once_per_kind(case):
    return is_asked_for(case) or (is_sampled(case) and case.mode == usual_mode(case))


def usual_mode(case):
    return case.mode if case.kind.variant or case.transport.costly else "next_step"


@cases("game", scripted=False, where=once_per_kind)
def test_a_checkpoint_takes_the_pool_back_and_a_kill_after_it_costs_nothing(pools, case):
    with pools.lockstep(case, ("obs", "rewards", "episode_return", "masks", "valid")) as run:
        run.play(7)
        state, then = run.pool.state_dict(), seen(run.batch)
        run.pool.reset(seed=99)
        run.batch = run.pool.load_state_dict(state)
        assert seen(run.batch) == then
        if case.transport.has_workers:
            run.kill_worker()
        run.play(12)


@cases("game", where=lambda case: once_per_kind(case) and case.mode != "disabled")
def test_a_rollout_equals_its_steps(pools, case):
    def policy(batch, rng):
        return np.where(batch.decision_id % 3 == 2, 3, batch.decision_id % 3)  # "win" comes third

    with pools.lockstep(case, ()) as run:
        entries, _ = stepped(run.pool, run.pool.reset(seed=5), policy, 14)
        run.pool.reset(seed=5)
        rollout = run.pool.rollout(policy, 14)
        assert_rollout_is(rollout, entries)
        assert rollout.terminated.any()


@cases("game", where=lambda case: once_per_kind(case) and case.mode != "disabled")
def test_a_recurrent_rollout_equals_its_steps_wherever_it_runs(pools, case):
    def policy(batch, rng, steps):
        steps = np.where(batch.is_first, 0, steps + 1)
        return np.where(steps % 3 == 2, 3, steps % 3), {}, steps

    def plain(batch, rng):
        actions, _, state[:] = policy(batch, rng, state)
        return actions

    with pools.lockstep(case, ()) as run:
        state = np.zeros(len(run.batch), int)
        entries, _ = stepped(run.pool, run.pool.reset(seed=5), plain, 14)
        run.pool.reset(seed=5)
        first = run.pool.start_rollout(policy, 7, state=np.zeros_like(state)).result()
        if case.transport.has_workers:
            run.kill_worker()
        second = run.pool.rollout(policy, 7, state=first.state, where="learner")
        assert_rollout_is(first, entries[:7])
        assert_rollout_is(second, entries[7:])
        assert second.state.tolist() == state.tolist()


@cases("plain", where=lambda case: case.kind.name == "single" and case.mode == "same_step")
def test_a_chunk_equals_its_steps(pools, case):
    with pools.lockstep(case, ()) as run:
        actions = np.tile([0, 1, 3, 0], (len(run.batch), 1))  # "win" comes third
        run.pool.reset(seed=5)
        steps = [run.pool.step(column) for column in actions.T[:3]]
        run.pool.reset(seed=5)
        batch = run.pool.step_chunk(actions)
        assert batch.terminated.all() and batch.valid.all() and (batch.steps_taken == 3).all()
        np.testing.assert_equal(batch.final_obs, steps[-1].final_obs)
        np.testing.assert_equal(batch.rewards, sum(x.rewards for x in steps))
        np.testing.assert_equal(list(batch.final_infos), list(steps[-1].final_infos))
