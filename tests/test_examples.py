"""Short runs of the examples."""

import contextlib
import functools
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

import envloom
from tests.support import ROOT
from tests.support.learner_envs import flaky


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Run an example in this process, which has torch loaded already, and return its curve."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        try:
            runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        finally:
            folder = tmp_path / "runs" / name
            run.curve = np.loadtxt(folder / "curve.csv", delimiter=",", skiprows=1)[:, 2]
        assert (folder / "curve.png").read_bytes().startswith(b"\x89PNG")

    return run


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("name", "needs", "steps", "gain", "shows"),
    [
        ("ppo", "torch", 12_000, 15, r"rows left out [1-9]"),
        ("sb3_ppo", "stable_baselines3", 8_000, 15, r"rows left out [1-9]"),
        ("dqn", "torch", 10_000, 10, r"stored 9,9\d\d"),
        ("self_play", "torch", 21_000, 0.5, r"seat 0 sees: deal \w+, redacted"),
        ("swarm", None, 3_000, 1, r"ate [1-9]\d*  born [1-9]"),
    ],
    ids=["ppo", "sb3_ppo", "dqn", "self_play", "swarm"],
)
@pytest.mark.thorough_cases("dqn", "self_play", "sb3_ppo", "swarm")
def test_an_example_learns_but_not_from_rows_that_faulted(
    run, monkeypatch, capsys, caplog, name, needs, steps, gain, shows
):
    if needs:
        pytest.importorskip(needs)
    opener = "VecEnv" if name == "sb3_ppo" else "make"
    real, curves = getattr(envloom, opener), []
    for fault_reward in (0.0, 1000.0):
        faulty = functools.partial(real, wrappers=[flaky], fault_reward=fault_reward)
        monkeypatch.setattr(envloom, opener, faulty)
        with contextlib.suppress(SystemExit):  # PPO's way to say that the run was too short
            run(name, "--steps", steps)
        curves.append(run.curve.tolist())
    assert "planted" in caplog.text
    assert curves[0] == curves[1]
    assert curves[0][-1] > curves[0][0] + gain
    assert re.search(shows, capsys.readouterr().out)


def test_ppo_reaches_its_target_while_workers_are_killed(run, capsys):
    pytest.importorskip("torch")
    with pytest.raises(SystemExit) as ended:
        run("ppo", "--target", 80, "--steps", 60_000, "--kill-every", 1)
    assert not ended.value.code and run.curve[-1] >= 80
    assert re.search(r"kills [1-9]", capsys.readouterr().out)


@pytest.mark.thorough
def test_ppo_on_rollouts_learns_and_resumes_after_a_kill_to_the_same_weights(tmp_path):
    pytest.importorskip("torch")
    command = [sys.executable, ROOT / "examples/rollout_ppo.py", "--target", "60"]
    whole = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    command += ["--checkpoint", tmp_path / "ppo.pt"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as stopped:
        stopped.stdout.readline(), stopped.stdout.readline()
        stopped.kill()
    rest = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert rest[-1] == whole[-1] and 1 < len(rest) < len(whole)


def test_planning_keeps_the_pole_up(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["plan", "--steps", "120"])
    runpy.run_path(str(ROOT / "examples/plan.py"), run_name="__main__")
    assert "stood for 120 steps" in capsys.readouterr().out


def test_recurrent_ppo_solves_its_task_and_resumes_to_the_same_run(monkeypatch, capsys, tmp_path):
    pytest.importorskip("torch")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["recurrent_ppo", *map(str, arguments)])
        with pytest.raises(SystemExit):
            runpy.run_path(str(ROOT / "examples/recurrent_ppo.py"), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    first = run("--checkpoint", tmp_path / "gru.pt", "--steps", 4096)
    assert first[:-1] + run("--checkpoint", tmp_path / "gru.pt") == (whole := run())
    assert (first[-1], whole[-1]) == ("Not solved.", "Solved.")


def test_a_chunked_policy_is_scored_by_task(monkeypatch, capsys):
    pytest.importorskip("mujoco")
    monkeypatch.setattr(sys, "argv", ["chunks", "--episodes", "1", "--length", "20"])
    runpy.run_path(str(ROOT / "examples/chunks.py"), run_name="__main__")
    assert re.search(r"Swimmer-v5 +\S+ +20.0 +3.0 +0", capsys.readouterr().out)
