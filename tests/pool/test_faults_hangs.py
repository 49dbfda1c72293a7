"""A hang is a TIMEOUT with its stack, and nothing else is."""

import os
import signal
import time

import numpy as np
import pytest

import envloom
from envloom import Status
from envloom.shared.faults.panic import NO_ENV
from tests.support import alive, descendants, wait_until
from tests.support.fault_envs import (
    Gated,
    Scripted,
    act,
    bad_resets,
    flags,
    is_waiting,
    make,
    undisturbed,
)

LIMIT = 0.7  # long enough that a busy machine does not starve a worker for it


def test_a_step_that_sleeps_or_spins_in_python_or_in_c_times_out_with_its_stack():
    with make(num_envs=6, num_workers=3, step_timeout=LIMIT) as pool:
        pool.reset()
        hung = pool.worker_pids
        began = time.monotonic()
        batch = pool.step(act(pool, e1="sleep", e2="spin", e5="spin_in_c"))
        assert time.monotonic() - began >= LIMIT
        assert np.flatnonzero(batch.engine_status == Status.TIMEOUT).tolist() == [1, 2, 5]
        panics = sorted(pool.panics(), key=lambda panic: panic.env_id)
        for panic, name in zip(panics, ("sleep", "spin", "spin_in_c"), strict=True):
            assert f"in _{name}\n" in panic.traceback
            assert "step_timeout" in panic.message
        assert not any(map(alive, hung))
        batch = pool.step(act(pool))
        assert batch.valid.all()
        for env in (0, 3, 4):
            assert np.array_equal(batch.obs[env], undisturbed(env, 2))


def test_a_reset_or_a_call_that_hangs_times_out():
    with make(reset_timeout=LIMIT, **bad_resets(1, e1="spin_in_c")) as pool:
        pool.reset()
        batch = pool.step(act(pool, e1="win"))
        assert batch.engine_status.tolist() == [0, Status.TIMEOUT, 0, 0]
        assert (batch.rewards[1], flags(batch, 1)) == (10, {"terminated", "valid"})
        with pytest.raises(envloom.EnvloomError, match="TIMEOUT in 'strike'"):
            pool.call("strike", "sleep", env_ids=[2])
        assert pool.step(act(pool)).engine_status.tolist() == [0, 0, Status.TIMEOUT, 0]
        assert [(x.env_id, x.stage) for x in pool.panics()] == [(1, "reset"), (2, "call")]


def test_a_constructor_that_hangs_at_the_start_is_an_error_with_its_stack(tmp_path):
    (tmp_path / "fuse").write_text("sleep")
    kwargs = [{}, {}, {}, {"fuse": tmp_path / "fuse"}]
    with pytest.raises(envloom.EnvloomError, match=r"(?s)env 3.*in _sleep.*start_timeout"):
        make(env_kwargs=kwargs, start_timeout=3)


def test_slow_envs_do_not_add_up_to_a_timeout():
    class Slow(Scripted):
        def step(self, action):
            time.sleep(LIMIT / 10)
            return super().step(action)

    with make(Slow, 15, num_workers=1, step_timeout=LIMIT) as pool:
        pool.reset()
        assert pool.step(act(pool)).valid.all()


def test_a_learner_that_pauses_causes_no_timeout():
    with make(step_timeout=LIMIT, reset_timeout=LIMIT) as pool:
        pool.reset()
        time.sleep(1.5 * LIMIT)  # the pause itself, with nothing in flight
        pool.send(act(pool))
        time.sleep(1.5 * LIMIT)  # and with a step not yet received
        assert pool.recv().valid.all()
        assert pool.panics() == []


def test_a_job_that_is_suspended_mid_step_and_resumed_causes_no_timeout(tmp_path):
    gate = tmp_path / "gate"
    with make(Gated, env_kwargs={"gate": gate}, step_timeout=2 * LIMIT) as pool:
        pool.reset()
        job = [pool.server_pid, *descendants(pool.server_pid)]
        gate.touch()
        pool.send(act(pool))
        wait_until(lambda: all(is_waiting(gate, pid) for pid in pool.worker_pids))
        try:
            for pid in job:
                os.kill(pid, signal.SIGSTOP)
            time.sleep(3 * LIMIT)  # the suspension itself
        finally:
            for pid in job:
                os.kill(pid, signal.SIGCONT)
        pool.stats()  # the coordinator has woken, and found the workers where they were
        gate.unlink()
        assert pool.recv().valid.all()
        assert pool.panics() == []


def test_a_worker_that_is_stopped_while_idle_is_replaced_and_no_env_is_blamed():
    with make(step_timeout=LIMIT) as pool:
        pool.reset()
        stopped = pool.worker_pids[0]
        os.kill(stopped, signal.SIGSTOP)
        batch = pool.step(act(pool))
        assert batch.valid.all()
        assert np.array_equal(batch.obs[1], undisturbed(1, 1))
        [panic] = pool.panics()
        assert (panic.env_id, panic.code, panic.signal) == (NO_ENV, Status.TIMEOUT, signal.SIGSTOP)
        assert not alive(stopped)


def test_in_ready_first_mode_other_workers_step_on_through_a_hang():
    with make(batch_size=2, step_timeout=2 * LIMIT) as pool:
        pool.reset()
        pool.send(act(pool, e0="sleep"))
        others = 0
        while (batch := pool.recv(60)).env_id.tolist() == [2, 3]:
            assert batch.valid.all()
            others += 1
            pool.send([0, 0])
        assert others > 1
        assert batch.engine_status.tolist() == [Status.TIMEOUT, 0]
        assert np.array_equal(batch.obs[1], undisturbed(1, 1))
