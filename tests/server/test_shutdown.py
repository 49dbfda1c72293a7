import os
import signal

import pytest

import envloom
from envloom.shared.protocol.endpoints import runtime_folder
from tests.support import alive, descendants, wait_until
from tests.support.watched import PASS, WAIT, closed_envs, serving_in


def start_a_long_step(pool, folder):
    pool.reset()
    pool.send([WAIT, PASS, PASS, PASS])
    wait_until((folder / "waiting").exists)


def await_log(server, text):
    assert any(text in line for line in server.stderr)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_step_closes_each_env_and_exits_0(tmp_path, number):
    with serving_in(tmp_path) as server, envloom.connect("test") as pool:
        children = descendants(server.pid)
        start_a_long_step(pool, tmp_path)
        server.send_signal(number)
        await_log(server, "stopping")
        wait_until(lambda: closed_envs(tmp_path) == 2)  # the idle worker's
        assert server.poll() is None

        (tmp_path / "go").touch()
        assert server.wait(30) == 0
        batch = pool.recv()
        assert batch.valid.all() and batch.obs.ravel().tolist() == [1] * 4
        with pytest.raises(envloom.ServerGone, match="stopped"):
            pool.step([PASS] * 4)
        assert "Traceback" not in server.stderr.read()
    assert closed_envs(tmp_path) == 4
    assert not any(map(alive, children)) and not list(runtime_folder().iterdir())


def test_a_learner_that_keeps_stepping_does_not_keep_the_server_alive(tmp_path):
    with serving_in(tmp_path) as server, envloom.connect("test") as pool:
        pool.reset()
        server.terminate()
        with pytest.raises(envloom.ServerGone):
            wait_until(lambda: not pool.step([PASS] * 4).valid.all())
        assert (server.wait(30), closed_envs(tmp_path)) == (0, 4)


def test_a_second_signal_does_not_wait_for_the_step(tmp_path):
    with serving_in(tmp_path) as server, envloom.connect("test") as pool:
        children = descendants(server.pid)
        start_a_long_step(pool, tmp_path)
        server.terminate()
        await_log(server, "stopping")
        server.terminate()
        assert server.wait(30) == 0 and not any(map(alive, children))
        with pytest.raises(envloom.ServerGone):
            pool.recv()


def test_a_hung_step_delays_the_stop_only_until_its_timeout(tmp_path):
    with serving_in(tmp_path, "--step-timeout", 1) as server, envloom.connect("test") as pool:
        start_a_long_step(pool, tmp_path)
        server.terminate()
        assert server.wait(30) == 0


def test_a_service_manager_may_signal_every_process(tmp_path):
    with serving_in(tmp_path) as server, envloom.connect("test") as pool:
        start_a_long_step(pool, tmp_path)
        for pid in [*descendants(server.pid), server.pid]:
            os.kill(pid, signal.SIGTERM)
        await_log(server, "stopping")
        (tmp_path / "go").touch()
        assert server.wait(30) == 0
        assert pool.recv().valid.all() and closed_envs(tmp_path) == 4
