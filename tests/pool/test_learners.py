"""What learners rely on: bootstrapping, ready-first stepping, leases and episode statistics."""

import collections
import functools
import os
import signal
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

import envloom
from envloom import Status
from tests.support import serving, wait_until
from tests.support.learner_envs import Counter, Masked, assert_same

GO, RAISE, CRASH, WAIT = range(4)
COUNTER = "tests.support.learner_envs:Counter"


def go(pool, batch):
    pool.send(np.full(len(batch), GO), batch.env_id)
    return pool.recv(60)


def test_a_time_limit_leaves_the_true_last_observation_and_mask():
    limit = functools.partial(gymnasium.wrappers.TimeLimit, max_episode_steps=2)
    with envloom.make(Masked, 4, seed=0, wrappers=[limit]) as pool:
        first = pool.reset().obs.copy()
        batch = pool.step(pool.step(first).obs)
        assert batch.truncated.all() and batch.valid.all() and not batch.terminated.any()
        assert batch.final_obs.tolist() == ((first + 2) % 5).tolist() != batch.obs.tolist()
        assert batch.final_masks.argmax(1).tolist() == batch.final_obs.tolist()
        assert batch.masks.argmax(1).tolist() == batch.obs.tolist()


def test_set_attr_reaches_an_inner_wrapper_and_a_bad_get_attr_fails_alone():
    limit = functools.partial(gymnasium.wrappers.TimeLimit, max_episode_steps=99)
    with envloom.make(Masked, 2, wrappers=[limit, gymnasium.Wrapper]) as pool:
        pool.reset()
        pool.set_attr("_max_episode_steps", 1, env_ids=[1])
        with pytest.raises(AttributeError, match="missing"):
            pool.get_attr("missing")
        with pytest.raises(TypeError, match="cannot be pickled"):
            pool.get_attr("handle")
        batch = pool.step([0, 0])
        assert batch.truncated.tolist() == [False, True] and batch.valid.all()
        assert pool.panics() == []


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_episode_statistics_need_no_wrapper_and_leave_out_faults(autoreset):
    kwargs = [{"length": 2}, {"length": 3}, {"length": 50}]
    with envloom.make(Counter, 3, env_kwargs=kwargs, autoreset=autoreset) as pool:
        pool.reset()
        assert pool.stats()["mean_return"] is None
        episodes = []
        for step in range(12):
            batch = pool.step([GO, GO, RAISE if step == 4 else GO])
            ended = (batch.terminated | batch.truncated) & batch.valid
            episodes += zip(batch.episode_return[ended], batch.episode_length[ended], strict=True)
            if step == 4:
                assert batch.truncated[2] and not batch.valid[2]
        counts = (6, 4) if autoreset == "same_step" else (4, 3)
        assert collections.Counter(episodes) == {(1 + 2, 2): counts[0], (1 + 2 + 3, 3): counts[1]}
        stats = pool.stats()
        assert stats["episodes"] == len(episodes)
        means = [stats["mean_return"], stats["mean_length"]]
        assert means == pytest.approx(np.mean(episodes, axis=0))


def test_a_training_pool_and_an_evaluation_pool_are_independent():
    with envloom.make(Counter, 2) as training:
        training.reset()
        with envloom.make(Counter, 1) as evaluation:
            evaluation.reset()
            training.send([GO, GO])
            assert evaluation.step([CRASH]).engine_status[0] == Status.CRASH
            held = training.recv()
            for _ in range(3):
                evaluation.step([GO])
        assert held.obs.tolist() == [[1], [1]]
        assert training.step([GO, GO]).obs.tolist() == [[2], [2]] and training.panics() == []


def test_ready_first_gives_each_env_its_own_trajectory():
    envs = [gymnasium.make("CartPole-v1") for _ in range(6)]
    expected = [env.reset(seed=i)[0] for i, env in enumerate(envs)]
    with envloom.make("CartPole-v1", 6, seed=0, num_workers=3, batch_size=2) as pool:
        batch, rng = pool.reset(), np.random.default_rng(0)
        for _ in range(200):
            actions = rng.integers(2, size=len(batch))
            for i, obs, action in zip(batch.env_id, batch.obs, actions, strict=True):
                assert_same(obs, expected[i])
                expected[i], _, ended, *_ = envs[i].step(action)
                if ended:
                    expected[i] = envs[i].reset()[0]
            pool.send(actions, batch.env_id)
            batch = pool.recv()
            assert len(batch) == 2


def test_no_ready_env_starves():
    with envloom.make(Counter, 4, num_workers=4, batch_size=1) as pool:
        batch, order = pool.reset(), []
        for _ in range(20):
            pool.send(np.full(len(batch), GO), batch.env_id)
            pool.get_attr("count")  # returns once all are ready, so only fairness decides
            batch = pool.recv()
            order += batch.env_id.tolist()
        assert all(sorted(order[k : k + 4]) == [0, 1, 2, 3] for k in range(0, 20, 4))


def test_other_workers_keep_stepping_while_one_env_resets(tmp_path):
    kwargs = [{"gate": tmp_path / "gate", "length": 1}, {}, {}]
    with envloom.make(Counter, 3, env_kwargs=kwargs, num_workers=3, batch_size=1) as pool:
        batch = pool.reset()
        pool.set_attr("gated_reset", True, env_ids=[0])
        for _ in range(50):
            batch = go(pool, batch)
            assert batch.env_id[0] != 0
        (tmp_path / "gate").touch()
        while batch.env_id[0] != 0:
            batch = go(pool, batch)
        assert batch.terminated[0] and (batch.final_obs[0, 0], batch.obs[0, 0]) == (1, 0)


@pytest.mark.parametrize(("action", "status"), [(RAISE, Status.PANIC), (CRASH, Status.CRASH)])
def test_faults_work_the_same_in_ready_first_mode(action, status):
    with envloom.make(Counter, 4, num_workers=2, batch_size=2) as pool:
        pool.reset()
        pool.send([GO, GO, GO, GO])
        pool.recv(), pool.recv()
        pool.send([GO, action, GO, GO], [0, 1, 2, 3])
        hit, other = sorted((pool.recv(), pool.recv()), key=lambda batch: batch.env_id[0])
        assert hit.engine_status.tolist() == [Status.OK, status]
        assert hit.valid.tolist() == [True, False] and hit.truncated.tolist() == [False, True]
        assert hit.obs.tolist() == [[2], [0]] and other.obs.tolist() == [[2], [2]]
        assert [panic.env_id for panic in pool.panics()] == [1]
        assert go(pool, hit).obs.tolist() == [[3], [1]]


_OTHER_LEARNER = """
import envloom
pool = envloom.connect("test", num_envs=2)
pool.reset()
pool.step([2, 0])  # crashes its own worker
print(*pool.env_ids, flush=True)
while True:
    pool.step([0, 0])
"""


def test_a_learner_that_crashes_envs_stalls_and_dies_disturbs_no_other_and_frees_its_lease():
    def lease():
        try:
            return envloom.connect("test", num_envs=2)
        except ValueError:
            return None

    with serving(COUNTER, "--num-envs", 4, "--num-workers", 2), lease() as ours:
        ours.reset()
        counts = iter(range(1, 1000))

        def step_undisturbed():
            for _ in range(50):
                batch = ours.step([GO, GO])
                assert batch.obs.tolist() == [[next(counts)]] * 2 and batch.valid.all()

        command = [sys.executable, "-c", _OTHER_LEARNER]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as other:
            try:
                assert other.stdout.readline().split() == ["2", "3"]
                assert lease() is None
                step_undisturbed()
                os.kill(other.pid, signal.SIGSTOP)
                step_undisturbed()
            finally:
                other.kill()
        step_undisturbed()
        assert ours.stats()["panics"] == 0

        with wait_until(lease, what="the dead learner's lease").as_gymnasium() as envs:
            assert envs.pool.env_ids == range(2, 4)
            envs.reset(seed=10)
            assert envs.np_random_seed == (10, 11)
            envs.set_attr("count", [5, 7])
            obs, *_, infos = envs.step([GO, RAISE])
            assert obs.tolist() == [[6], [0]] and infos["envloom_fault"]["panic"][1].env_id == 3
        step_undisturbed()
