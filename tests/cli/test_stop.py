import json
import subprocess

import pytest

import envloom
from envloom.shared.protocol.endpoints import runtime_folder
from tests.support import ROOT, alive, cli_command, descendants, serving, wait_until
from tests.support.watched import ENV, PASS, WAIT, closed_envs, frozen, invoke, serving_in


def test_stop_returns_once_every_process_has_gone(tmp_path):
    with serving_in(tmp_path) as server:
        processes = [server.pid, *descendants(server.pid)]
        assert invoke("stop", "test").exit_code == 0
        assert not any(map(alive, processes))
        assert (server.wait(), closed_envs(tmp_path)) == (0, 4)
        assert not list(runtime_folder().iterdir())


def test_stopping_twice_does_not_cut_the_step_in_flight(tmp_path):
    with serving_in(tmp_path) as server, envloom.connect("test") as pool:
        pool.reset()
        pool.send([WAIT, PASS, PASS, PASS])
        wait_until((tmp_path / "waiting").exists)
        for _ in range(2):
            result = invoke("stop", "test", "--timeout", 2)
            assert result.exit_code == 1 and f"kill -9 {server.pid}" in result.stderr
        (tmp_path / "go").touch()
        assert pool.recv().valid.all()
        assert server.wait(30) == 0


def test_a_frozen_server_is_reported_and_stops_when_it_thaws():
    with serving(ENV, "-n", 1) as server:
        with frozen(server.pid):
            result = invoke("stop", "test", "--timeout", 0.2)
        assert result.exit_code == 1 and "still there" in result.stderr
        assert server.wait(30) == 0


def test_a_server_that_is_still_starting_can_be_stopped(tmp_path):
    kwargs = json.dumps({"folder": str(tmp_path), "slow_start": True})
    command = cli_command("serve", ENV, "-n", 1, "--env-kwargs", kwargs)
    with subprocess.Popen(command, cwd=ROOT) as server:
        try:
            wait_until((tmp_path / "waiting").exists)
            assert invoke("stop", "default").exit_code == 0
            assert server.wait(30) == 0
        finally:
            server.kill()


def test_the_learner_of_a_stopped_private_pool_is_told():
    with envloom.make(ENV, 1) as pool:
        pool.reset()
        assert invoke("stop", f"private-{pool.server_pid}").exit_code == 0
        with pytest.raises(envloom.ServerGone, match="stopped"):
            pool.step([PASS])


def test_a_dead_server_is_cleared_away_and_an_unknown_one_is_an_error():
    with serving(ENV, "-n", 1) as server:
        server.kill()
        server.wait()
        result = invoke("stop", "test")
    assert result.exit_code == 0 and "had died" in result.stdout
    result = invoke("stop", "test")
    assert result.exit_code == 2 and "no server is named 'test'" in result.stderr
