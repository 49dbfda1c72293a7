"""A lease has its own seeds and statistics, whoever was before it and whoever is beside it."""

import os
import signal

import pytest
from rich.console import Console

import envloom
from envloom.cli.common.dashboard import dashboard
from envloom.client.core.watcher import Watcher
from envloom.shared.faults.panic_log import REPORTS_PER_SIGNATURE
from tests.support import serving

OWN = (
    *("env_steps", "episodes", "mean_return", "recent_return", "tasks"),
    *("panics", "panics_by_status", "signatures", "restarts", "restored"),
)


def story(pool, steps, seed=None):
    pool.reset(seed=seed)
    rollout = pool.rollout(lambda batch, rng: rng.integers(2, size=len(batch)), steps)
    stats = pool.stats()
    return rollout.obs.tolist(), rollout.actions.tolist(), [stats[x] for x in OWN], pool.panics()


def spoil(pool):
    """A death, and more faults of one signature than get a report."""
    os.kill(pool.worker_pids[0], signal.SIGKILL)
    for _ in range(REPORTS_PER_SIGNATURE):
        pool.step([2, 2])


@pytest.mark.parametrize(("seeding", "steps"), [("stream", 1500), ("episode", 100)])
def test_a_lease_plays_and_counts_as_a_pool_with_its_seed_would(seeding, steps):
    with envloom.make("CartPole-v1", 2, seeding=seeding, seed=42, num_workers=1) as alone:
        expected = story(alone, steps)
    flags = "-n", 4, "-w", 2, "--seed", 40, "--seeding", seeding, "--fault-budget", 15
    with serving("CartPole-v1", *flags), envloom.connect("test", 2) as neighbour:
        with envloom.connect("test", 2) as pool:
            assert (pool.stats()["seed"], story(pool, steps)) == (42, expected)
            spoil(pool)
        with envloom.connect("test", 2) as pool:
            assert (pool.stats()["recent_return"], pool.panics()) == (None, [])
            assert story(pool, steps, 42) == story(neighbour, steps, 42) == expected
            spoil(pool)
            assert pool.stats()["signatures"][-1]["replay"]
            assert (neighbour.stats()["restarts"], pool.stats()["restarts"]) == (0, 1)
            with Watcher("test", 30) as watcher:
                view = watcher.watch(0)
    rows = [(x["learner"], x["first_env_id"], x["env_steps"], x["panics"]) for x in view["leases"]]
    assert rows == [(os.getpid(), 0, 2 * steps, 0), (os.getpid(), 2, 2 * steps + 20, 21)]
    assert (view["env_steps"], view["restarts"]) == (6 * steps + 40, 2)
    with (console := Console(width=100)).capture() as drawn:
        console.print(dashboard(view))
    assert [str(os.getpid()), "2-3"] in [line.split()[:2] for line in drawn.get().splitlines()]


def test_faults_in_a_row_are_not_handed_on():
    with serving("CartPole-v1", "-n", 1, "--fault-budget", 2):
        for _ in range(2):
            with envloom.connect("test") as pool:
                pool.reset()
                assert not pool.step([2]).valid[0] and not pool.step([2]).valid[0]
