"""A store gets the transitions of every shard kind, over every transport."""

import numpy as np

import envloom
from tests.conformance.table import cases
from tests.conformance.test_going_on import once_per_kind


@cases("game", where=lambda case: once_per_kind(case) and case.mode != "disabled")
def test_a_store_gets_the_same_returns_from_steps_and_from_rollouts(pools, case):
    def policy(batch, rng):
        return batch.decision_id % 3

    by_step, by_rollout = (envloom.TransitionStore(1000, n_step=3) for _ in range(2))
    with pools.lockstep(case, ()) as run:
        by_step.add(batch := run.pool.reset(seed=5))
        valid = 0
        for _ in range(10):
            by_step.add(batch := run.pool.step(policy(batch, None)))
            valid += batch.valid.sum()
        run.pool.reset(seed=5)
        for steps in 1, 4, 5:
            by_rollout.add(run.pool.rollout(policy, steps))
    assert len(by_step) == valid
    np.testing.assert_equal(vars(by_rollout.export()), vars(by_step.export()))
