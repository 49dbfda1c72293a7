import json

import pytest

from envloom.client.make import describe_launch
from envloom.diagnosis.check.check import check
from tests.diagnosis import envs
from tests.support import ROOT, run_cli


def checkup_of(env, steps=8, **options):
    return check(describe_launch(env, 2, {"seed": 0, **options}), steps)


def flawed(flaw, env=envs.Flawed):
    return checkup_of(env, env_kwargs={"flaw": flaw})


def answers(checkup):
    return [finding.ok for finding in checkup.findings.values()]


@pytest.mark.parametrize(
    ("env", "options"),
    [
        (envs.Parrot, {"seeding": "episode"}),
        (envs.rigged_connect_four, {}),
        ("envloom/Swarm-v0", {}),
        ("CartPole-v1", {"batched": True}),
    ],
    ids=["text", "turns", "agents", "batched"],
)
def test_sound_envs_pass(env, options):
    checkup = checkup_of(env, 60, **options)
    assert checkup.ok and not checkup.warnings, checkup
    assert (checkup.recovery.way, checkup.recovery.exact) == ("standby", True)
    assert checkup.outside.is_harmless and checkup.states.given.ok and not checkup.options


@pytest.mark.parametrize(
    ("flaw", "step", "field", "advice"),
    [
        ("global", 3, "obs['position']", "global np.random"),
        ("unseeded", 0, "obs['position']", "does not seed np_random"),
        ("hidden", 3, "state_fingerprint", "unseeded generator"),
        ("event", 3, "events_fingerprint", "the clock"),
        ("shared", 3, "rewards", "share in a class"),
    ],
)
def test_it_names_the_first_env_step_and_field_that_differ(flaw, step, field, advice):
    checkup = flawed(flaw)
    assert answers(checkup) == [True, True, False, False]
    finding = checkup.findings["deterministic"]
    found = finding.divergence
    assert (found.env_id, found.step, found.field) == (0, step, field)
    assert advice in finding.advice
    assert checkup.options.get("isolate", False) == (flaw == "shared")
    if flaw in ("global", "shared"):  # a standby has those too
        assert checkup.recovery.exact


def test_state_that_cannot_be_captured_needs_a_snapshot():
    checkup = flawed("curriculum")
    assert answers(checkup) == [True, True, True, False]
    finding = checkup.findings["replayable"]
    assert (finding.divergence.step, finding.divergence.field) == (3, "rewards")
    assert "snapshot()" in finding.advice
    assert flawed("curriculum", envs.Saved).ok
    assert checkup.recovery.exact and list(checkup.recovery.left_out) == ["Flawed.levels"]


def test_an_env_that_starts_a_thread_recovers_from_captured_state_once_it_is_vouched_for():
    doubted = flawed("thread")
    assert answers(doubted) == [True, True, True, None] and "feeder" in doubted.outside.unknown
    assert (doubted.states.given.ok, doubted.states.replay.ok) == (False, False)
    checkup = checkup_of(envs.Flawed, env_kwargs={"flaw": "thread"}, repeatable=True)
    recovery = checkup.recovery
    assert checkup.ok and (recovery.way, recovery.exact) == ("captured state", True)
    assert "thread (feeder)" in recovery.why and recovery.left_out == {}


@pytest.mark.parametrize(
    ("flaw", "detail"), [("bounds", "env 0, step 3, field obs['position']"), ("nan", "holds NaN")]
)
def test_an_observation_outside_its_space_is_named(flaw, detail):
    checkup = flawed(flaw)
    assert answers(checkup) == [True, False, True, True]
    assert detail in checkup.findings["spaces"].detail


def test_a_crash_is_shown_with_its_replay_command():
    checkup = flawed("segfault")
    assert answers(checkup) == [False, True, True, None]
    assert "envloom replay" in checkup.findings["runs"].detail


def test_the_command_passes_on_gymnasiums_warnings_in_clean_json():
    env = ["tests.diagnosis.envs:Flawed", "--env-kwargs", '{"flaw": "dtype"}']
    run = run_cli("check", *env, "--steps", 8, "--json", cwd=ROOT)
    result = json.loads(run.stdout)
    assert (run.returncode, result["ok"], result["deterministic"]) == (0, True, True)
    assert "float64" in result["warnings"][0] and "\x1b" not in result["warnings"][0]


def test_it_says_what_an_env_touches_and_prints_the_options_that_save_it(tmp_path):
    kwargs = json.dumps({"folder": str(tmp_path)})
    run = run_cli(
        "check", "tests.diagnosis.envs:Scribbler", "--env-kwargs", kwargs, "--steps", 8, cwd=ROOT
    )
    assert run.returncode == 0, run.stdout + run.stderr
    for words in (
        f"its process: YES\n    it wrote to {tmp_path}",
        "its state is whole: NO",
        'state_by="replay" is exact: yes',
        'options to use: state_by="replay"\n    on the command line: --state-by replay',
        "only if it does no harm",
        "Otherwise pass isolate=True",
    ):
        assert words in run.stdout


def test_the_command_exits_1_for_no_and_2_for_an_error():
    run = run_cli("check", "CartPole-v1", "--steps", 8, "--journal-size", 0)
    assert run.returncode == 1
    assert "replayable: NO" in run.stdout and "journal is off" in run.stdout
    assert "recovers from: captured state" in run.stdout and "COLLATERAL" in run.stdout
    run = run_cli("check", "CartPol-v1")
    assert run.returncode == 2 and "Did you mean 'CartPole-v1'" in run.stderr


def test_an_isolated_env_with_snapshots_is_told_what_fits_it(tmp_path):
    kwargs = json.dumps({"folder": str(tmp_path)})
    flags = "--env-kwargs", kwargs, "--steps", 8, "--isolate"
    printed = run_cli("check", "tests.diagnosis.envs:SavedScribbler", *flags, cwd=ROOT).stdout
    assert "state_by='capture' if its snapshot() covers" in printed
    assert 'pass state_by="capture"' in printed and "only its own env's episode" in printed
    for words in ("give the class", "Give it snapshot", "standby=False", "repeatable=True"):
        assert words not in printed


def test_an_env_that_is_saved_by_replay_recovers_by_one():
    recovery = checkup_of("CartPole-v1", state_by="replay", standby=False).recovery
    assert (recovery.way, recovery.exact) == ("replay", True)


def test_a_crash_leaves_the_options_unchecked():
    printed = run_cli("check", "envloom/Demo-v0", "--seed", 3, "--steps", 8, "--isolate").stdout
    assert "options to use: not checked\n    Mend the fault above" in printed
