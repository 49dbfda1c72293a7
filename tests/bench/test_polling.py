import dataclasses
import multiprocessing
import time
from contextlib import closing

import numpy as np
import psutil
import pytest
from gymnasium.vector import SyncVectorEnv

from envloom.bench.actions import draw_actions
from envloom.bench.contestants.polling import PollingBarrier
from envloom.bench.workloads import WORKLOADS

FULL_MINIGRID = dataclasses.replace(WORKLOADS["minigrid-64"], name="minigrid-dict", wrappers=())
SINGLE = [WORKLOADS[name] for name in ("cartpole-4", "hopper-16", "atari-16")]


@pytest.mark.parametrize("workload", [*SINGLE, FULL_MINIGRID], ids=lambda each: each.name)
def test_the_baseline_delivers_what_sync_vector_env_does(workload):
    if not workload.installed:
        pytest.skip("its env is not installed")
    sync = SyncVectorEnv([workload.make_env] * 3, autoreset_mode="SameStep")
    barrier = PollingBarrier(dataclasses.replace(workload, num_envs=3), workers=2)
    with closing(sync), closing(barrier):
        sync.reset(seed=0)
        for actions in draw_actions(sync.single_action_space, 3)[:60]:
            obs, rewards, terminated, truncated, _ = sync.step(actions)
            barrier.step(actions)
            np.testing.assert_equal(barrier.obs, obs)
            np.testing.assert_equal(barrier.rewards, rewards)
            np.testing.assert_equal(barrier.ended_at == barrier.steps, terminated | truncated)


@pytest.fixture
def stepped():
    """A barrier that has made one step, and its workers."""
    before = set(multiprocessing.active_children())
    with closing(PollingBarrier(WORKLOADS["cartpole-4"], workers=2)) as barrier:
        barrier.step(np.zeros(4, int))
        workers = set(multiprocessing.active_children()) - before
        assert len(workers) == 2
        yield barrier, [psutil.Process(worker.pid) for worker in workers]


def test_resting_workers_fall_asleep_and_wake_for_the_next_step(stepped):
    barrier, workers = stepped
    first = barrier.obs.copy()
    while any(worker.status() != psutil.STATUS_SLEEPING for worker in workers):
        time.sleep(0.01)
    barrier.step(np.zeros(4, int))
    assert (barrier.obs != first).any(axis=1).all()


def test_a_dead_worker_fails_the_step(stepped):
    barrier, workers = stepped
    workers[0].kill()
    with pytest.raises(ChildProcessError, match="died"):
        barrier.step(np.zeros(4, int))
