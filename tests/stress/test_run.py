"""Short stress runs pass, and a hang, a leak or a report that does not recur fails one."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

import envloom
from envloom.client.core.connection import Connection
from envloom.stress.leaks import Leaks
from envloom.stress.run import Outcome, Plan, replay_reports, run_stress
from envloom.stress.signaller import Signaller
from tests.support import run_cli
from tests.support.fault_envs import Scripted, act, make


def plan(tmp_path, faults, **pool):
    pool = {"num_envs": 7, "num_workers": 3, "seed": 1, "report_dir": tmp_path, **pool}
    return Plan(faults, pool, signal_interval=0.05, replay=False)


@pytest.mark.parametrize(
    "pool",
    [
        {},
        {"autoreset": "next_step", "seeding": "episode"},
        {"autoreset": "disabled"},
        {"batch_size": 2},
    ],
    ids=str,
)
def test_a_short_run_passes(tmp_path, pool):
    outcome = run_stress(plan(tmp_path, 70, **pool))
    assert outcome.problems == []
    assert outcome.faults >= 70
    assert outcome.worker_deaths >= outcome.signals_sent > 0
    assert len(outcome.by_kind) >= 5


def test_the_command_replays_its_reports():
    result = run_cli("stress", "--faults", 3, "--num-envs", 2, "--seed", 0, "--json")
    assert result.returncode == 0, result.stdout + result.stderr
    outcome = json.loads(result.stdout)
    assert outcome["passed"]
    assert outcome["recurred"] == outcome["replayed"] > 0


def test_the_command_refuses_a_bad_option():
    result = run_cli("stress", "--autoreset", "sometimes")
    assert result.returncode == 2
    assert "autoreset: expected one of" in result.stderr


def test_a_pool_whose_data_is_wrong_fails_the_run(tmp_path):
    outcome = run_stress(plan(tmp_path, 500, wrappers=["gymnasium.wrappers:NormalizeReward"]))
    [problem] = outcome.problems
    assert "expected" in problem


def test_a_pool_that_hangs_fails_the_run_and_is_ended(tmp_path):
    def freeze_the_coordinator(*_):
        for child in set(psutil.Process().children()) - earlier:
            child.suspend()

    earlier = set(psutil.Process().children())
    impatient = Plan(500, plan(tmp_path, 0).pool, 0.1, None, False, patience=0.5)
    outcome = run_stress(impatient, freeze_the_coordinator)
    assert outcome.problems[0].startswith("the pool hung")


def test_a_report_that_does_not_recur_fails_the_run():
    with make(Scripted) as pool:
        pool.reset()
        pool.step(act(pool, e0="exception"))
        [panic] = pool.panics()
    document = json.loads(panic.report_path.read_text())
    document["episode"]["actions"][0]["$array"]["$bytes"] = "AAAAAAAAAAA="  # a harmless action
    panic.report_path.write_text(json.dumps(document))
    outcome = Outcome(0)
    replay_reports([panic], outcome, lambda *_: None)
    assert (outcome.replayed, outcome.recurred) == (1, 0)
    assert "did not recur" in outcome.problems[0]


def test_processes_descriptors_and_segments_that_are_left_are_found():
    leaks = Leaks()
    with envloom.make("CartPole-v1", 1) as pool:
        leaks.opened(pool.server_pid)
        assert leaks.in_server() == []
        with Connection.to_named(pool.stats()["name"], "watcher"):
            assert "descriptors" in leaks.in_server()[0]
        left = "\n".join(leaks.after_close())
        for pid in (pool.server_pid, *pool.worker_pids):
            assert f"process {pid} was left" in left
        assert "a descriptor was left: socket" in left
        view = pool.reset().obs
    assert [problem[:18] for problem in leaks.after_close()] == ["a segment was left"]
    del view
    assert leaks.after_close() == []


def test_the_signaller_signals_only_its_own_pools_workers():
    command = [sys.executable, "-S", "-c", "import sys; sys.stdin.read()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as bystander, make() as pool:

        class Outdated:
            """As if a dead worker's pid had gone to another process."""

            server_pid = pool.server_pid
            worker_pids = (bystander.pid, pool.worker_pids[1])

        with Signaller(Outdated, 0, 3600, 3600) as signaller:
            assert not signaller._strike(0, signal.SIGKILL)
            assert signaller._strike(1, signal.SIGKILL)
        assert bystander.poll() is None
