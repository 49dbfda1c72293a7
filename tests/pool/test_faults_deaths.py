"""Deaths that no env's step caused: of workers, the template, the coordinator and the disk."""

import os
import resource
import signal
import time

import numpy as np
import psutil
import pytest

import envloom
from envloom import Status
from envloom.client.pool import core_of
from envloom.shared import system
from envloom.shared.faults.panic import NO_ENV
from tests.support import alive, descendants, wait_until
from tests.support.fault_envs import Gated, Tripwire, act, is_waiting, make, undisturbed


def assert_undisturbed(batch, steps):
    assert batch.valid.all()
    assert not batch.engine_status.any()
    assert np.array_equal(batch.obs, [undisturbed(env, steps) for env in range(len(batch))])


def test_workers_that_all_die_while_idle_are_noticed_with_no_step_and_reported_once():
    with make() as pool:
        pool.reset()
        held = pool.step(act(pool))
        for pid in pool.worker_pids:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: len(pool.panics()) == 2)
        assert_undisturbed(pool.step(act(pool)), 2)
        assert_undisturbed(held, 1)
        panics = pool.panics()
        assert [(x.env_id, x.signal) for x in panics] == [(NO_ENV, signal.SIGKILL)] * 2
        assert panics[0].fingerprint != panics[1].fingerprint


def test_a_worker_that_dies_before_the_first_reset_is_replaced():
    with make() as pool:
        os.kill(pool.worker_pids[1], signal.SIGKILL)
        pool.reset()
        assert_undisturbed(pool.step(act(pool)), 1)


def test_a_worker_that_dies_while_it_writes_its_outputs_shows_no_torn_row(tmp_path):
    gate = tmp_path / "gate"
    with make(Tripwire, env_kwargs={"gate": gate}) as pool:
        pool.reset()
        pool.step(act(pool))
        victim = pool.worker_pids[0]
        gate.touch()
        pool.send(act(pool))
        wait_until(lambda: is_waiting(gate, victim))
        os.kill(victim, signal.SIGKILL)
        gate.unlink()
        batch = pool.recv()
        assert_undisturbed(batch, 2)
        assert batch.episode_return.tolist() == [2] * 4
        assert list(batch.infos) == [{"steps": 2, "wire": 0}] * 4
        assert [(panic.env_id, panic.stage) for panic in pool.panics()] == [(NO_ENV, "idle")]


def test_a_death_that_recurs_outside_any_env_does_not_stall_the_step():
    with make() as pool:
        pool.reset()
        pool.send(act(pool, e1="landmine"))
        batch = pool.recv(20)
        assert batch.engine_status[1] != Status.OK
        assert not batch.valid[1]
        assert np.array_equal(batch.obs[2], undisturbed(2, 1))
        assert "__reduce__" in pool.panics()[0].traceback
        assert pool.step(act(pool)).valid.all()


@pytest.mark.parametrize("own_session", [False, True])
def test_a_dead_workers_simulator_ends_too(own_session):
    if own_session and not system.LINUX:
        pytest.skip("only Linux finds a process that has left its group")
    with make() as pool:
        pool.reset()
        doomed, spared = pool.call("start_simulator", own_session, env_ids=[0, 2])
        pool.step(act(pool, e1="segfault"))
        wait_until(lambda: not alive(doomed), 5, "the simulator's end")
        assert alive(spared)


def test_a_killed_template_is_replaced_and_no_episode_is_lost(caplog):
    with make() as pool:
        pool.reset()
        pool.step(act(pool))
        workers = pool.worker_pids
        psutil.Process(workers[0]).parent().kill()
        wait_until(lambda: not any(map(alive, workers)))
        assert_undisturbed(pool.step(act(pool)), 2)
        assert "template died" in caplog.text
        assert pool.step(act(pool, e0="abort")).engine_status.tolist() == [Status.CRASH, 0, 0, 0]
        assert len(pool.panics()) == 1


@pytest.mark.parametrize("standby", [True, False])
def test_a_worker_that_was_just_ready_is_not_blamed_for_its_template(tmp_path, standby):
    gate = tmp_path / "gate"
    with make(Gated, env_kwargs={"gate": gate}, standby=standby, repeatable=True) as pool:
        pool.reset()
        pool.step(act(pool))
        words, old = core_of(pool).transport.control, psutil.Process(pool.worker_pids[0])
        coordinator, template, done = psutil.Process(pool.server_pid), old.parent(), words.done(0)
        gate.touch()
        old.kill()
        wait_until(lambda: (pid := pool.worker_pids[0]) != old.pid and is_waiting(gate, pid))
        workers = pool.worker_pids
        pool.send(act(pool))
        coordinator.suspend()  # so that it hears the worker only after the template has died
        try:
            wait_until(lambda: system.is_stopped(coordinator.pid))
            gate.unlink()
            wait_until(lambda: words.done(0) > done)
            template.kill()
            wait_until(lambda: not any(map(alive, workers)))
        finally:
            coordinator.resume()
        assert_undisturbed(pool.recv(), 2)
        assert_undisturbed(pool.step(act(pool)), 3)
        assert len(pool.panics()) == 1


@pytest.mark.parametrize("mid_step", [False, True])
def test_a_killed_coordinator_gives_server_gone_and_its_workers_exit(tmp_path, mid_step):
    gate = tmp_path / "gate"
    with make(Gated, env_kwargs={"gate": gate}) as pool:
        pool.reset()
        others = descendants(pool.server_pid)
        gate.touch()  # no step can end, so only the death can wake the learner
        if mid_step:
            pool.send(act(pool))
            wait_until(lambda: all(is_waiting(gate, pid) for pid in pool.worker_pids))
        os.kill(pool.server_pid, signal.SIGKILL)
        began = time.monotonic()
        with pytest.raises(envloom.ServerGone):
            pool.recv() if mid_step else pool.step(act(pool))
        assert time.monotonic() - began < 1
        wait_until(lambda: not any(map(alive, others)), 5, "the workers' exit")
        for call in (pool.panics, pool.reset):
            with pytest.raises(envloom.ServerGone):
                call()


def test_an_unwritable_report_folder_does_not_stop_the_pool(tmp_path, caplog):
    (tmp_path / "file").touch()  # permissions would not stop root
    with make(report_dir=tmp_path / "file" / "reports") as pool:
        pool.reset()
        assert pool.step(act(pool, e0="segfault")).engine_status[0] == Status.CRASH
        assert pool.panics()[0].report_path is None
        assert "cannot write panic reports" in caplog.text
        assert pool.step(act(pool)).valid.all()


def test_a_disk_that_fills_mid_report_leaves_no_part_of_it_and_does_not_stop_the_pool(
    tmp_path, caplog
):
    with make(report_dir=tmp_path) as pool:
        pool.reset()
        # As on a full disk, the file can be made and a write then fails part of the way.
        limits = resource.prlimit(pool.server_pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pool.server_pid, resource.RLIMIT_FSIZE, (100, limits[1]))
        assert pool.step(act(pool, e0="segfault")).engine_status[0] == Status.CRASH
        assert list(tmp_path.iterdir()) == []
        assert "cannot write panic reports" in caplog.text
        resource.prlimit(pool.server_pid, resource.RLIMIT_FSIZE, limits)
        pool.step(act(pool, e0="segfault"))
        assert [x.report_path for x in pool.panics()] == [None, *tmp_path.iterdir()]
