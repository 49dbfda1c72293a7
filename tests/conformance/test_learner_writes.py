"""What a learner writes into a batch never changes what the server believes.

Each batch is compared with the reference loop, and then overwritten.
"""

import pytest

import envloom
from tests.conformance.envs import FORBIDDEN
from tests.conformance.lockstep import CORE
from tests.conformance.table import cases, is_sampled

ARRAYS = {
    "obs": ("obs", "final_obs"),
    "masks": ("masks", "final_masks"),
    "rewards": ("rewards",),
    "flags": ("terminated", "truncated", "valid"),
}
USUAL = [name for names in ARRAYS.values() for name in names]
BOOKS = (
    "engine_status", "episode_index", "episode_seed", "episode_return", "episode_length",
    "decision_id", "decision_kind", "actor", "last_actor", "env_id",
)  # fmt: skip


@cases("game", scripted=False, where=is_sampled)
def test_later_rows(pools, case):
    with pools.lockstep(case, overwrites=USUAL) as run:
        run.play(20)


@cases("game", where=is_sampled)
def test_a_faults_last_good_observation(pools, case):
    with pools.lockstep(case, overwrites=USUAL) as run:
        run.step()
        run.step(e1="exception")
        run.play(3)


@pytest.mark.parametrize("arrays", ARRAYS)
@cases("game", scripted=False, where=is_sampled)
def test_rows_held_by_a_partial_reset(pools, case, arrays):
    with pools.lockstep(case, ARRAYS[arrays], ARRAYS[arrays]) as run:
        run.play(2)
        run.reset(env_ids=[1])
        run.reset(env_ids=[2])


@cases("game", scripted=False, where=is_sampled)
def test_a_restore_after_a_kill(pools, case):
    with pools.lockstep(case, ("engine_status", "valid", "episode_return"), USUAL) as run:
        run.play(3)
        run.play_until(lambda: not run.ended)
        run.kill_worker()
        run.play(3)


@cases("game", scripted=False, where=is_sampled)
def test_obs_fingerprints(pools, case):
    with pools.lockstep(case, ["obs_fingerprints"], USUAL) as run:
        run.play(1)
        rows = map(run.promised, range(len(run.batch)))
        expected = [envloom.hash_bytes(row["obs"].tobytes()) for row in rows]
        run.expect("obs_fingerprints", run.pool.obs_fingerprints().tolist(), expected, "the pool")


@cases(
    "strict", where=lambda case: "check_actions" in case.options and "masks" not in case.kind.lacks
)
def test_check_actions(pools, case):
    with pools.lockstep(case, ["engine_status"], ["masks"], spoils=True) as run:
        run.step("offer")
        run.step(e1=FORBIDDEN)


@cases("plain", scripted=False, where=is_sampled)
def test_counters_seeds_and_seats(pools, case):
    with pools.lockstep(case, (*CORE, "last_actor"), BOOKS, spoils=True) as run:
        run.play(20)
