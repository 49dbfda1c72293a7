import dataclasses
import json

import pytest
from click.testing import CliRunner

from envloom.bench.contestants import ENTRANTS
from envloom.bench.natives import NativeVersion
from envloom.bench.suite import Outcome, Result
from envloom.bench.timing import Score
from envloom.bench.workloads import WORKLOADS
from envloom.cli.bench import command


def bench(*arguments):
    return CliRunner().invoke(command, [str(argument) for argument in arguments])


@pytest.fixture
def canned(monkeypatch):
    """Stand in for the measuring, so that only the choosing and reporting run."""
    outcomes = {
        "envloom": Outcome("ok", "defaults", Score(91_000.0, 0.91, (0.88, 0.93))),
        "pufferlib": Outcome("missing", "pufferlib is not installed"),
        "sb3": Outcome("failed", "OSError: [/bold] a|b \x1b[2J"),
    }

    def run_workload(workload, names, rounds, on_round):
        skipped = Outcome("not run", "no reason")
        return Result(workload.name, 1e5, {name: outcomes.get(name, skipped) for name in names})

    monkeypatch.setattr("envloom.cli.bench.run_workload", run_workload)


def test_every_peer_can_be_asked_for(canned):
    for name in list(ENTRANTS)[2:]:
        done = bench("--workload", "cartpole-16", "--peer", name, "--json")
        assert list(json.loads(done.stdout)["results"][0]["outcomes"]) == ["envloom", name]


def test_a_real_run_prints_its_figures_as_json():
    done = bench("--workload", "cartpole-16", "--peer", "none", "--turns", 1, "--json")
    assert done.exit_code == 0, done.output
    report = json.loads(done.stdout)
    assert set(report) == {"machine", "turns", "turn_seconds", "results"}
    (result,) = report["results"]
    assert result["workload"] == "cartpole-16"
    assert list(result["outcomes"]) == ["envloom"]
    score = result["outcomes"]["envloom"]["score"]
    assert score["ratio"] == pytest.approx(
        score["steps_per_second"] / result["limit_steps_per_second"]
    )


def test_envloom_is_shown_over_the_baseline(tmp_path):
    table = tmp_path / "table.md"
    arguments = "--workload", "cartpole-4", "--peer", "polling", "--turns", 1, "--markdown", table
    done = bench(*arguments, "--json")
    assert done.exit_code == 0, done.output
    (result,) = json.loads(done.stdout)["results"]
    ours, baseline = (x["score"]["steps_per_second"] for x in result["outcomes"].values())
    ratio = result["over_baseline"]["ratio"]
    assert ratio == pytest.approx(ours / baseline)
    headers, _, cells = (line.split(" | ") for line in table.read_text().splitlines()[:3])
    assert cells[headers.index("envloom over the baseline")].startswith(f"{ratio:.2f} (")


def test_a_missing_peer_is_shown_as_missing_everywhere(canned, tmp_path):
    table, plot = tmp_path / "table.md", tmp_path / "plot.svg"
    done = bench(
        "--workload", "cartpole-64", "--peer", "pufferlib", "--markdown", table, "--plot", plot
    )
    assert done.exit_code == 0, done.output
    assert "missing" in done.stdout
    assert (
        "| `cartpole-64` | 100k/s | 0.91 (0.88 to 0.93)<br>91k/s | missing |" in table.read_text()
    )
    assert "missing" in plot.read_text()


def test_a_failed_peer_fails_the_command_and_its_message_is_inert(canned):
    done = bench("--workload", "cartpole-64", "--peer", "sb3")
    assert done.exit_code == 1
    assert "0.91" in done.stdout
    assert "[/bold]" in done.stdout
    assert "\x1b[2J" not in done.output


def test_a_workload_without_its_env_is_skipped_unless_asked_for(canned, monkeypatch):
    absent = dataclasses.replace(WORKLOADS["pong-16"], needs=("no_such_library", "atari"))
    monkeypatch.setitem(WORKLOADS, "pong-16", absent)
    done = bench("--peer", "none", "--json")
    ran = [result["workload"] for result in json.loads(done.stdout)["results"]]
    assert "cartpole-16" in ran
    assert "pong-16" not in ran
    asked = bench("--workload", "pong-16")
    assert asked.exit_code == 2
    assert "pip install 'envloom[atari]'" in asked.stderr


def test_a_users_env_is_tried_and_a_make_call_printed(monkeypatch):
    monkeypatch.setattr("envloom.cli.bench.plan", lambda num_envs, cores: [[{"num_workers": 1}]])
    monkeypatch.setattr("envloom.cli.bench.in_fresh_process", lambda work: [])
    done = bench("Pendulum-v1", "--num-envs", 2, "--env-kwargs", '{"g": 5}', "--turns", 1)
    assert done.exit_code == 0, done.output
    assert "failed" not in done.stdout
    assert "envloom.make('Pendulum-v1', num_envs=2, env_kwargs={'g': 5}" in done.stdout


def test_a_native_version_and_groups_are_tried_under_a_policy_that_waits(monkeypatch):
    monkeypatch.setattr("envloom.cli.bench.plan", lambda num_envs, cores: [])
    monkeypatch.setattr("envloom.cli.bench.in_fresh_process", lambda work: [NativeVersion(None)])
    done = bench("CartPole-v1", "--num-envs", 2, "--policy-ms", 20, "--turns", 1, "--json")
    assert done.exit_code == 0, done.output
    trials = json.loads(done.stdout)["trials"]
    assert [x["options"] for x in trials] == [{}, {}, {"groups": 2}]
    assert all(x["score"]["steps_per_second"] <= 2 / 0.02 for x in trials)


def test_an_unknown_env_is_a_plain_error():
    done = bench("CartPol-v1")
    assert done.exit_code == 1
    assert "could not run CartPol-v1" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--turns", "0"], "--turns"),
        (["--workload", "cartpole"], "cartpole-16"),
        (["--peer", "none", "--peer", "sb3"], "cannot be combined"),
        (["--num-envs", "4"], "needs ENV"),
        (["--policy-ms", "0"], "needs ENV"),
        (["CartPole-v1", "--policy-ms", "nan"], "milliseconds"),
        (["cartpole-64"], "--workload cartpole-64"),
        (["CartPole-v1", "--peer", "sb3"], "leave out ENV"),
        (["CartPole-v1", "--env-kwargs", "[1]"], "JSON object"),
        (["CartPole-v1", "--env-kwargs", "{g: 1}"], "JSON object"),
        (["--plot", "plot.txt"], ".png"),
        (["--markdown", "no/such/folder/table.md"], "cannot write"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, advice):
    done = bench(*arguments)
    assert done.exit_code == 2
    assert advice in done.stderr
