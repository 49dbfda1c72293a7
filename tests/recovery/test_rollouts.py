"""A rollout is the same policy stepped, whatever dies, and a policy's failure is its own."""

import ctypes
import os
import pickle
import signal
import threading
import time

import numpy as np
import pytest

import envloom
from envloom import Status
from envloom.client.pool import core_of
from envloom.diagnosis.replay.replay import replay
from envloom.shared.memory.control import NEXT_COMMAND
from tests.diagnosis.envs import Lock
from tests.diagnosis.faulting import OPENING
from tests.recovery import policies, stacks
from tests.recovery.disturbing import BOTH_PATHS, kill_worker, losses, make, shown
from tests.server.capture.stacks import cartpole
from tests.support import serving, wait_until
from tests.support.rollouts import assert_rollout_is, stepped

KILLS = {(0, 0), (0, 5), (1, 2)}


@BOTH_PATHS
@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_it_equals_stepping_through_kills(mode, standby, tmp_path):
    options = {"num_workers": 2, "autoreset": mode, "env_kwargs": {"max_episode_steps": 20}}
    options["wrappers"] = ["gymnasium.wrappers:NormalizeReward"]
    with (
        make("CartPole-v1", 5, start_method="inline", **options) as twin,
        make("CartPole-v1", 5, standby=standby, **options) as pool,
    ):
        pool.reset()
        batch = twin.reset()
        for steps in 50, 1, 7:
            rollout = pool.rollout(policies.killing(policies.leaning, tmp_path, KILLS), steps)
            entries, batch = stepped(twin, batch, policies.leaning, steps)
            assert_rollout_is(rollout, entries)
            assert shown(rollout.batch) == shown(batch)
            batch = twin.step([1] * 5)
            assert shown(pool.step([1] * 5)) == shown(batch)
            kill_worker(pool)
        assert pool.stats()["restarts"] == 2 * len(KILLS) + 3 and losses(pool) == (0, 0)


def test_a_random_policy_repeats_through_kills_and_leaves_the_envs_generators_alone(tmp_path):
    with (
        make(stacks.GlobalWalk, 4, num_workers=2) as pool,
        make(stacks.GlobalWalk, 4, num_workers=2, start_method="inline") as calm,
        make(stacks.GlobalWalk, 4, num_workers=2, start_method="inline") as given,
    ):
        for each in pool, calm, given:
            each.reset()
        rollout = pool.rollout(policies.killing(policies.drawing, tmp_path, KILLS), 30)
        halves = [calm.rollout(policies.drawing, 15).copy() for _ in range(2)]
        noise = rollout.extras["noise"]
        assert np.array_equal(noise, np.concatenate([x.extras["noise"] for x in halves]))
        assert len(np.unique(noise)) == noise.size and losses(pool) == (0, 0)
        assert np.array_equal(rollout.obs, given.rollout(rollout.actions, 30).obs)


@pytest.mark.parametrize("how", ["raise", "segfault"])
def test_a_fault_is_contained_and_replays(how):
    actions = np.zeros((25, 2), np.int64)
    actions[12:22, 1] = OPENING
    with make(Lock, env_kwargs={"length": 12, "how": how}) as pool:
        pool.reset()
        rollout = pool.rollout(actions, 25)
        assert np.argwhere(rollout.engine_status).tolist() == [[21, 1]]
        assert np.array_equal(rollout.valid, rollout.engine_status == Status.OK)
        assert losses(pool) == (0, 0) and replay(pool.panics()[0].report_path).recurred


def failing(how):
    def policy(batch, rng):
        if batch.env_id[0] == 0 and batch.decision_id[0] == 3:
            return how()
        return np.zeros(len(batch), np.int64)

    return policy


def test_a_policys_failure_reaches_the_learner_and_blames_no_env():
    with make(stacks.Walk, 4, num_workers=2, env_kwargs={"length": 10**9}) as pool:
        for how, kind, words in (
            (lambda: 1 / 0, ZeroDivisionError, "in policy"),
            (lambda: np.zeros(7, int), ValueError, "actions: expected"),
            (lambda: (np.zeros(2, int), {"new": np.ones(2)}), ValueError, "at every step"),
            (lambda: ctypes.string_at(0), envloom.EnvloomError, "SIGSEGV"),
            (lambda: os.kill(os.getpid(), signal.SIGKILL), envloom.EnvloomError, "SIGKILL"),
        ):
            pool.reset()
            with pytest.raises(kind) as raised:
                pool.rollout(failing(how), 10**6)
            assert words in str(raised.value.__cause__)
            batch = pool.step([0] * 4)
            assert batch.valid.all() and batch.episode_length[0] == 4
            assert batch.episode_length[2] < 10**6
        assert {panic.stage for panic in pool.panics()} == {"policy"} and losses(pool) == (0, 0)


def slow(batch, rng):
    time.sleep(0.001 * (1 + batch.env_id[0]))
    return np.zeros(len(batch), np.int64)


def test_ctrl_c_ends_a_served_rollout_and_leases_keep_their_arrays_apart():
    with (
        serving("CartPole-v1", "--num-envs", 6, "--num-workers", 3),
        envloom.connect("test", 2) as other,
        envloom.connect("test", 4) as pool,
    ):
        other.reset()
        kept = other.rollout(policies.leaning, 20)
        copy = kept.copy()
        pool.reset()

        def interrupt():
            wait_until(lambda: core_of(pool).transport.control.done(1) > 20 * NEXT_COMMAND)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            pool.rollout(slow, 10**6)
        current = pool.reset(env_ids=[]).obs.copy()
        assert np.array_equal(pool.rollout(policies.leaning, 5).obs[0], current)
        assert pool.step([0] * 4).valid.all() and np.array_equal(kept.obs, copy.obs)


def test_a_module_gets_new_weights_and_keeps_nothing_of_the_rollout_before():
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.shift, self.calls = torch.nn.Linear(4, 2), 0.0, 0

        def forward(self, batch, rng):
            self.calls += 1
            logits = self.layer(batch.torch().obs) + self.shift
            extras = {"logits": logits, "calls": np.full(len(batch), self.calls)}
            return torch.distributions.Categorical(logits=logits).sample(), extras

    net, taken = Net(), []
    with make(cartpole, 3) as pool:
        pool.reset()
        for shift in 0.0, 0.0, 1.0:
            net.shift, net.layer.weight.data = shift, torch.randn(2, 4)
            tensors = pool.rollout(net, 8).torch()
            torch.testing.assert_close(tensors.extras["logits"], net.layer(tensors.obs) + shift)
            assert tensors.extras["calls"].max() == 8
        for _ in range(2):
            pool.reset(seed=1)
            taken.append(pool.rollout(net, 30).actions.copy())
            kill_worker(pool)
        assert np.array_equal(*taken) and 0 < taken[0].mean() < 1


def test_bad_requests_are_refused_and_the_last_rollout_lasts_until_the_next():
    with make("CartPole-v1", start_method="inline") as pool:
        with pytest.raises(envloom.EnvloomError, match="reset"):
            pool.rollout(policies.leaning, 3)
        pool.reset()
        first = pool.rollout(policies.leaning, 3)
        with pytest.raises(MemoryError, match=r"needs [\d,]+ bytes \([\d,.]+ GiB\)"):
            pool.rollout(policies.leaning, 10**11)
        for policy, steps in (np.zeros((4, 2), int), 3), (policies.leaning, 0):
            with pytest.raises(ValueError, match="expected"):
                pool.rollout(policy, steps)
        for policy in None, threading.Lock().acquire:
            with pytest.raises(TypeError, match="policy"):
                pool.rollout(policy, 3)
        copy = pickle.loads(pickle.dumps(first))
        pool.rollout(policies.leaning, 3)
        for kept in first, copy:
            assert kept.episode_length[:, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_a_store_takes_a_rollout_as_it_takes_its_steps(mode):
    pytest.importorskip("pettingzoo")

    def first_legal(batch, rng):
        return batch.masks.argmax(axis=1)

    whole, by_step = envloom.TransitionStore(50), envloom.TransitionStore(50)
    with make(stacks.connect_four, start_method="inline", autoreset=mode) as pool:
        by_step.add(batch := pool.reset(seed=0))
        for _ in range(41):
            actions = first_legal(batch, None)
            by_step.add(batch := pool.step(actions), actions)
        pool.reset(seed=0)
        whole.add(rollout := pool.rollout(first_legal, 40))
        actions = first_legal(rollout.batch, None)
        whole.add(pool.step(actions), actions)
    np.testing.assert_equal(vars(whole.export()), vars(by_step.export()))
