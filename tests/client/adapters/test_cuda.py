"""Batches and rollouts reach a real GPU from pinned memory, and keep their values there."""

import multiprocessing
import os
import signal

import numpy as np
import pytest

import envloom
from envloom.client.keeping.views import reused_behind
from tests.client.keeping.screens import Screen, roll, show, shown

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:CUDA could not pin"),
]


@pytest.fixture
def pool():
    with envloom.make(Screen, 4, num_workers=2) as pool:
        pool.reset()
        yield pool


def is_pinned(array):
    return torch.from_numpy(reused_behind(array)).is_pinned()


def values(tensors):
    return [tensor.unique().tolist() for tensor in tensors]


def test_tensors_keep_their_values_through_steps_writes_and_a_death(pool):
    tensors, busy = [], torch.ones(4096, 4096, device="cuda")
    for value in range(1, 30):
        if value == 10:
            os.kill(pool.worker_pids[0], signal.SIGKILL)
        batch = show(pool, value)
        _ = busy @ busy  # behind which the copy has to queue
        tensors.append(batch.torch("cuda").obs[2:])
        assert is_pinned(batch.obs)
        batch.obs[...] = 0
    assert values(tensors) == [[value] for value in range(1, 30)]


def test_a_view_that_was_kept_is_copied_from_where_it_is_now(pool):
    batch = show(pool, 1)
    obs = batch.obs
    show(pool, 2).torch("cuda").obs, show(pool, 3).torch("cuda").obs
    assert values([batch.torch("cuda").obs]) == [shown(obs)] == [[1]]


@pytest.mark.parametrize("where", ["workers", "learner"])
def test_rollouts_come_from_pinned_memory_also_as_they_grow(pool, where):
    tensors = []
    for value, steps in enumerate([2, 2, 2, 9, 9, 9, 9]):
        rollout = pool.rollout(lambda x, _, k=value: np.full(len(x), k), steps, where=where)
        tensors.append(rollout.torch("cuda").next_obs)
    assert is_pinned(rollout.next_obs)
    assert values(tensors) == [[value] for value in range(7)]


def test_a_policy_on_the_gpu_answers_each_group_from_pinned_memory():
    def policy(batch, _):
        obs = batch.torch("cuda").obs
        assert is_pinned(batch.obs) or not obs.any()  # the first batch is a copy
        return obs[:, 0, 0].long() + 1, {"seen": obs[:, -1, -1]}

    with envloom.make(Screen, 4, groups=2) as pool:
        pool.reset()
        rollout = pool.rollout(policy, 5, where="learner")
    assert rollout.extras["seen"].T.tolist() == [[0, 1, 2, 3, 4]] * 4
    assert rollout.rewards.T.tolist() == [[1, 2, 3, 4, 5]] * 4


@pytest.mark.parametrize("where", ["workers", "learner"])
def test_a_fork_sees_what_was_held_and_the_gpu_what_comes_after(pool, where):
    def rolled(value):
        return pool.rollout(lambda x, _: np.full(len(x), value), 2, where=where)

    for _ in range(3):
        (held := rolled(1)).torch("cuda").next_obs  # noqa: B018
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.recv() and theirs.send(shown(held.next_obs)))
    child.start()
    held = None
    assert values(rolled(k).torch("cuda").next_obs for k in (2, 3, 4)) == [[2], [3], [4]]
    ours.send(True)
    assert ours.recv() == [1]
    child.join()


def test_pool_after_pool_is_pinned_and_let_go():
    for value in range(1, 5):
        with envloom.make(Screen, 2, start_method="inline") as pool:
            pool.reset()
            tensors = show(pool, value).torch("cuda").obs, roll(pool, value).torch("cuda").next_obs
        assert values(tensors) == [[value]] * 2
