"""Short stress runs pass, and a hang, a leak or a report that does not recur fails one."""

import json
import signal
import subprocess
import sys

import gymnasium
import psutil
import pytest

import envloom
from envloom.client.core.connection import Connection
from envloom.client.pool import core_of
from envloom.server.envs.faulty import single
from envloom.stress import outside_player, setups
from envloom.stress.leaks import Leaks, template_of
from envloom.stress.run import Outcome, Plan, replay_reports, run_stress
from envloom.stress.signaller import Signaller
from tests.support import run_cli
from tests.support.fault_envs import Scripted, act, make


def plan(tmp_path, faults, kind="single", interval=0.05, **pool):
    pool = {"num_envs": 7, "num_workers": 3, "seed": 1, "report_dir": tmp_path, **pool}
    return Plan(faults, pool, signal_interval=interval, replay=False, kind=kind)


@pytest.fixture(autouse=True)
def one_pool(monkeypatch):
    monkeypatch.setattr(setups, "_MOST_POOLS", 1)


@pytest.mark.parametrize(
    ("kind", "autoreset", "standby", "batch_size"),
    [
        ("single", "same_step", True, None),
        ("single", "next_step", False, 2),
        ("vector", "disabled", False, None),
        ("turns", "disabled", True, 2),
        ("parallel", "same_step", False, None),
        ("weiss", "next_step", True, None),
        ("outside", "same_step", True, None),
        ("outside", "next_step", False, None),
    ],
)
@pytest.mark.thorough_cases("weiss-*", "parallel-*")
def test_a_short_run_passes(tmp_path, kind, autoreset, standby, batch_size):
    pytest.importorskip(setups.KINDS[kind].needs)
    pool = {"autoreset": autoreset, "standby": standby, "batch_size": batch_size}
    pool["env_kwargs"] = {"step_faults": 0.15, "reset_faults": 0.2}
    faults = {"vector": 20, "outside": 10, "weiss": 5}.get(kind, 60)
    outcome = run_stress(plan(tmp_path, faults, kind, 0.2, **pool))
    assert outcome.problems == []
    assert outcome.faults >= faults
    assert outcome.rows > faults


def test_a_run_has_subsets_rollouts_and_states(tmp_path):
    pool = {"autoreset": "next_step", "batch_size": None, "standby": True}
    outcome = run_stress(plan(tmp_path, 300, "single", None, **pool))
    assert outcome.problems == [] and outcome.subsets and outcome.rollouts
    assert outcome.saves and outcome.loads and outcome.branches


@pytest.mark.parametrize("kind", ["single", "outside"])
def test_a_load_that_does_nothing_fails_the_run(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(envloom.Pool, "load_state_dict", lambda pool, _: pool.reset(env_ids=[]))
    monkeypatch.setattr(outside_player, "_FAULTS", 0)
    [problem] = run_stress(
        plan(tmp_path, 1000, kind, None, autoreset="same_step", batch_size=None)
    ).problems
    assert "expected" in problem or "did not load" in problem


def test_a_pool_that_takes_steps_again_in_the_world_fails_the_run(tmp_path):
    [problem] = run_stress(plan(tmp_path, 100, "outside", None, repeatable=True)).problems
    assert "took effect twice" in problem


@pytest.mark.parametrize(
    ("kind", "standby"), [("single", False), ("vector", False), ("single", True)]
)
def test_an_env_whose_resets_keep_failing_is_left_for_the_next_step(tmp_path, kind, standby):
    pool = {"autoreset": "same_step", "standby": standby, "env_kwargs": {"reset_faults": 0.93}}
    outcome = run_stress(plan(tmp_path, 100, kind, None, **pool))
    assert outcome.problems == []
    assert outcome.worker_deaths > 0


def test_a_long_run_mixes_every_setup_and_flags_pick_one(monkeypatch):
    monkeypatch.undo()
    given = {"num_envs": 16, "seed": 5}
    mixed = setups.mix(100_000, None, given)
    seen = {(x.kind, x.pool["autoreset"], x.pool["standby"], x.pool["batch_size"]) for x in mixed}
    assert len(seen) == (len(setups.kinds_for(None, {})) - 1) * 3 * 2 * 2 + 2 * 2
    assert sum(x.faults for x in mixed) >= 100_000
    picked = setups.mix(100_000, "vector", {**given, "standby": False})
    assert {(x.kind, x.pool["standby"]) for x in picked} == {("vector", False)}


def test_a_lost_wrapper_statistic_fails_the_run(tmp_path):
    class Forgetful(gymnasium.Wrapper):
        """As if a crashed env's wrappers had been built anew with its core."""

        def reset(self, **keywords):
            if self.unwrapped.age == 0:
                self.env.tally = 0
            return self.env.reset(**keywords)

    outcome = run_stress(plan(tmp_path, 500, interval=None, standby=True, wrappers=[Forgetful]))
    [problem] = outcome.problems
    assert outcome.worker_deaths > 0
    assert "obs: expected" in problem


def test_the_command_replays_its_reports():
    result = run_cli(
        "stress", "--faults", 3, "--num-envs", 2, "--seed", 0, "--signal-interval", 0, "--json"
    )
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
        view = core_of(pool).transport.buffers["memory"]
    assert [problem[:18] for problem in leaks.after_close()] == ["a segment was left"]
    del view
    assert leaks.after_close() == []


def test_a_standby_that_is_left_is_found():
    leaks = Leaks()
    with envloom.make(single, 1, env_kwargs={"armed": False}) as pool:
        leaks.opened(pool.server_pid)
        standby = pool.stats()["workers"][0]["standby_pid"]
        assert f"process {standby} was left" in leaks.after_close()


def test_the_signaller_signals_only_its_own_pools_processes():
    command = [sys.executable, "-S", "-c", "import sys; sys.stdin.read()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as bystander, make() as pool:
        own = {
            "standby": pool.stats()["workers"][0]["standby_pid"],
            "worker": pool.worker_pids[1],
            "template": template_of(pool.server_pid),
        }
        with Signaller(pool.server_pid, None, 0, 3600, 3600) as signaller:
            for target, pid in own.items():
                # As if a dead one's pid had gone to another process.
                assert not signaller.strike(target, 0, bystander.pid, signal.SIGKILL, "any")
                assert signaller.strike(target, 0, pid, signal.SIGKILL, "any")
        assert bystander.poll() is None
