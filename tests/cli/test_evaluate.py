import json

import pytest
from click.testing import CliRunner

from envloom.cli import main
from tests.support import ROOT, run_cli
from tests.support.evaluation_envs import brightness, dice_by_obs
from tests.support.inline_pools import closing_inline_pools  # noqa: F401

HOME = "tests.support.evaluation_envs"


def evaluate(*arguments):
    return CliRunner().invoke(main, ["evaluate", "--start-method", "inline", *map(str, arguments)])


def test_a_named_policy_gives_json_and_videos(tmp_path):
    pytest.importorskip("imageio_ffmpeg")
    flags = "--policy", f"{HOME}:by_obs", "--episodes", 2, "--seed", 4, "--video", tmp_path
    ran = run_cli("evaluate", f"{HOME}:Dice", *flags, "--json", cwd=ROOT)
    assert ran.returncode == 0, ran.stderr
    result = json.loads(ran.stdout)
    assert (result["returns"], result["lengths"]) == dice_by_obs(2, 4)
    assert result["interval"][0] < result["mean"] < result["interval"][1]
    assert brightness(result["videos"][1]) == list(range(result["lengths"][1]))


@pytest.mark.parametrize("env", ["CartPole-v1", "envloom/Leduc-v0"])
def test_random_actions_give_the_same_summary_on_any_number_of_envs(env):
    one, many = (evaluate(env, "--episodes", 12, "-n", n, "--check-actions") for n in (1, 5))
    assert one.exit_code == 0 and "12 whole, 0 faulted" in one.stdout
    assert "95% interval" in one.stdout and one.stdout == many.stdout


def test_one_episode_has_no_interval_in_json():
    result = json.loads(evaluate("CartPole-v1", "--episodes", 1, "--json").stdout)
    assert result["interval"] == [None, None] and result["mean"] == result["returns"][0]


@pytest.mark.parametrize("policy", ["no_such_module:act", f"{HOME}:missing", "math:pi"])
def test_a_bad_policy_is_named(policy):
    result = evaluate("CartPole-v1", "--policy", policy)
    assert result.exit_code == 2 and "--policy" in result.stderr


def test_success_is_summed_up_by_task():
    tasks = f"{HOME}:Scenes", "tests.client.learning.test_evaluation:Scenes", "--episodes", 20
    report = json.loads(evaluate(*tasks, "--success", "success", "--json").stdout)
    rates = [sum(length > 4 for length in report["lengths"][k::2]) / 10 for k in (0, 1)]
    assert [each["mean"] for each in report["success"].values()] == rates
    head, *rows = evaluate(*tasks, "--success", "success").stdout.splitlines()[-3:]
    assert head.split()[-3] == "success" and [float(row.split()[-4]) for row in rows] == rates
    refused = evaluate(*tasks, "--success", "won")
    assert refused.exit_code == 2 and "--success" in refused.stderr and "scene" in refused.stderr


def test_a_game_is_summed_up_for_each_seat():
    lines = evaluate("envloom/Leduc-v0", "--episodes", 9).stdout.splitlines()
    first, second = (float(x.split()[3].rstrip(",")) for x in lines if x.startswith("seat "))
    assert first == -second != 0
