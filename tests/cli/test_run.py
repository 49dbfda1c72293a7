"""``envloom run`` steps an env with random actions and sums up."""

import json
import re
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from envloom.cli import main
from tests.cli.test_config import VERSION_1
from tests.support import ROOT, alive, cli_command, descendants, run_cli


def run(*arguments):
    return CliRunner().invoke(main, ["run", *map(str, arguments)], catch_exceptions=False)


def summary_of(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_run_pool_with_no_arguments_shows_progress_and_a_summary():
    done = subprocess.run([sys.executable, ROOT / "run_pool.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.search(r"\d+% +[\d,]+ steps, [\d,]+ per second", done.stderr)
    assert re.search(r"steps +[1-9][\d,]* in [\d.]+ s", done.stdout)
    assert re.search(r"faults +1 contained, 1 worker restarts, 0 other", done.stdout)
    assert "envloom replay " in done.stdout


def test_a_seed_gives_the_same_run_on_any_number_of_workers():
    common = ("CartPole-v1", "-n", 5, "--seed", 3, "--steps", 100)
    one, two = (summary_of(*common, "-w", workers) for workers in (1, 2))
    assert (one["env_steps"], one["num_workers"], two["num_workers"]) == (500, 1, 2)
    assert one["episodes"] == two["episodes"] > 10
    assert one["mean_return"] == two["mean_return"]


def test_a_config_file_drives_the_run_and_the_actions_are_legal():
    summary = summary_of("--config", VERSION_1)
    assert (summary["env"], summary["seed"], summary["env_steps"]) == ("envloom/Leduc-v0", 7, 60)
    assert summary["mean_length"] <= 3
    assert summary["panics"] == 0


def test_with_autoreset_disabled_it_resets_the_envs_itself():
    summary = summary_of("envloom/Swarm-v0", "-n", 2, "--autoreset", "disabled", "--steps", 210)
    assert (summary["env_steps"], summary["panics"]) == (420, 0)
    assert summary["episodes"] >= 4


def test_an_env_in_the_working_folder_is_found_and_its_prints_stay_out_of_the_json(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import gymnasium\ndef build():\n    print('banner')\n    return gymnasium.make('Taxi')"
    )
    command = [sys.executable, ROOT / "run_pool.py", "run", "mine:build", "--steps=2", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert json.loads(done.stdout)["env_steps"] == 32
    assert "banner" in done.stderr


def test_ctrl_c_ends_the_run_with_its_summary():
    with subprocess.Popen(
        cli_command("run", "CartPole-v1", "-n", 2, "--seconds", 600),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert "per second" in process.stderr.readline()
            server = descendants(process.pid)
            process.send_signal(signal.SIGINT)
            out, err = process.communicate(timeout=30)
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in err) == (0, False)
    assert "mean return" in out
    assert not any(map(alive, server))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Cartpole-v1"], "Did you mean 'CartPole-v1'?"),
        (["CartPole-v1", "--env-kwargs", '{"colour": 1}'], "unexpected keyword argument 'colour'"),
        (["CartPole-v1", "--env-kwargs", "colour=1"], "expected json but received 'colour=1'"),
        (["CartPole-v1", "--num-env", "4"], "--num-envs"),
        (["CartPole-v1", "-n", "many"], "expected integer but received 'many'"),
        (["CartPole-v1", "-n", "0"], "num_envs: expected an integer from 1"),
        (["CartPole-v1", "--layout", "minmal"], "Did you mean 'minimal'?"),
        (["CartPole-v1", "--wrapper", "TimeLimit"], "'module:name'"),
        (["CartPole-v1", "--seconds", "nan"], "seconds"),
        (["--config", "missing.toml"], "cannot read missing.toml"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(arguments, message):
    result = run(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_misspelt_command_is_suggested():
    done = run_cli("rnu")
    assert done.returncode == 2
    assert "Did you mean 'run'?" in done.stderr


@pytest.mark.parametrize("text", ["", "num_envs = 4"])
def test_a_config_file_without_an_env_says_so(text, tmp_path):
    (tmp_path / "run.toml").write_text(text)
    result = run("--config", tmp_path / "run.toml")
    assert result.exit_code == 2 and "run.toml names no env" in result.stderr
