"""`memory_limit` frees a leak, and changes nothing else."""

import functools

import gymnasium as gym
import pytest

from envloom import Status
from tests.recovery import stacks
from tests.recovery.disturbing import assert_same_rows, losses, make, play, worker_stats
from tests.recovery.envs import Leak, VectorLeak

STEPS = 200  # which leak 200 MB


def limit_above(reference):
    """What a worker starts with depends on the envs that other tests have registered."""
    return worker_stats(reference)["memory_bytes"] + 50_000_000


def assert_recycled_exactly(pool, reference, limit):
    memory = []
    rows = play(pool, STEPS, lambda _: memory.append(worker_stats(pool)["memory_bytes"]))
    assert_same_rows(rows, play(reference, STEPS))
    assert pool.stats()["recycles"] >= 2
    assert losses(pool) == (0, 0)
    assert max(memory) < 1.15 * limit


def normalized(length=9):
    return gym.wrappers.NormalizeReward(stacks.Counting(length))


@pytest.mark.parametrize(
    ("env", "where", "options"),
    [
        *((normalized, where, {}) for where in ("core", "wrapper", "global", "malloc")),
        (stacks.GlobalWalk, "global", {}),
        (functools.partial(stacks.lander, 12), "global", {}),
        (functools.partial(normalized, 500), "malloc", {"journal_size": 8}),
        (functools.partial(normalized, 500), "malloc", {}),
    ],
    ids=["core", "wrapper", "global", "malloc", "generators", "box2d", "past-journal", "long"],
)
def test_recycling_is_exact_and_frees_the_leak(env, where, options):
    if getattr(env, "func", None) is stacks.lander:
        pytest.importorskip("Box2D")
    leak = functools.partial(Leak, where=where)
    with (
        make(env, **options) as reference,
        make(
            env, wrappers=[leak], memory_limit=(limit := limit_above(reference)), **options
        ) as pool,
    ):
        assert_recycled_exactly(pool, reference, limit)


def test_a_vector_env_is_recycled_exactly():
    with (
        make(stacks.vector, batched=True) as reference,
        make(
            lambda num_envs: VectorLeak(stacks.vector(num_envs)),
            batched=True,
            memory_limit=(limit := limit_above(reference)),
        ) as pool,
    ):
        assert_recycled_exactly(pool, reference, limit)


def test_a_box2d_episode_that_has_outgrown_the_journal_is_lost_and_says_so(caplog):
    pytest.importorskip("Box2D")
    leak = functools.partial(Leak, where="global")
    with make(stacks.lander) as reference:
        limit = limit_above(reference) - 25_000_000  # well before a lander comes down
    with make(
        stacks.lander,
        env_kwargs={"length": 500},
        wrappers=[leak],
        memory_limit=limit,
        journal_size=8,
    ) as pool:
        pool.reset()
        while not (statuses := pool.step([0, 0]).engine_status).any():
            assert pool.stats()["recycles"] <= 1
        assert statuses.tolist() == [Status.COLLATERAL] * 2
    assert "longer than the journal" in caplog.text
