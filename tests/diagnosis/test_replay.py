import dataclasses
import json
import os
import shutil
import signal
import sys
import textwrap

import numpy as np
import pytest

import envloom
from envloom import Status
from envloom.client.learning.sampling import RandomPolicy
from envloom.diagnosis.replay.player import Difference
from envloom.diagnosis.replay.replay import replay
from envloom.shared.errors import Refused, SpecMismatch, StartError
from envloom.shared.faults.reports import read_report
from tests.diagnosis import envs
from tests.diagnosis.faulting import OPENING, first_report, lock_report
from tests.support import ROOT, run_cli, run_python, wait_until


def assert_recurs(report):
    result = replay(report.panic.report_path)
    assert result.recurred
    assert result.playback.panic.fingerprint == report.panic.fingerprint
    assert result.playback.panic.signature == report.panic.signature
    assert result.playback.difference is None


@pytest.mark.parametrize(
    ("how", "code"),
    [
        ("assert", Status.INVARIANT_VIOLATION),
        ("segfault", Status.CRASH),
        ("exit", Status.CRASH),
        ("hang", Status.TIMEOUT),
        ("nan", Status.BAD_OUTPUT),
    ],
)
def test_each_kind_of_fault_recurs(report_of, how, code):
    report = report_of(how)
    assert (report.panic.code, report.panic.env_id, report.panic.episode_index) == (code, 1, 2)
    assert_recurs(report)


@pytest.mark.parametrize(
    ("seeding", "autoreset"),
    [("episode", "same_step"), ("stream", "next_step"), ("stream", "disabled")],
)
def test_a_later_episode_recurs_in_every_mode(tmp_path, seeding, autoreset):
    report = lock_report(tmp_path, seeding=seeding, autoreset=autoreset, num_workers=2)
    assert report.panic.episode_index == 2
    assert_recurs(report)


@pytest.mark.parametrize(
    ("how", "code"), [("raise", Status.RESET_ERROR), ("segfault", Status.RESET_PANIC)]
)
def test_a_fault_in_reset_recurs(tmp_path, how, code):
    report = lock_report(tmp_path, episode=-1, env_kwargs={"how": how, "bad_roll": 3})
    assert (report.panic.code, report.episode.steps) == (code, 0)
    assert_recurs(report)


def test_an_illegal_action_recurs(tmp_path):
    with envloom.make(envs.Lock, 1, check_actions=True, report_dir=tmp_path) as pool:
        report = first_report(pool, lambda _, step: [step])
    assert report.panic.code == Status.ACTION_ERROR
    assert_recurs(report)


@pytest.mark.parametrize("moment", [(0, 3), (2, 9)], ids=["earlier episode", "last step"])
def test_what_the_learner_set_is_set_again(tmp_path, moment):
    def prepare(pool, batch):
        if (batch.episode_index[1], batch.decision_id[1]) == moment:
            pool.set_attr("armed", True)

    assert_recurs(lock_report(tmp_path, prepare=prepare, env_kwargs={"armed": False}))


def test_text_actions_recur(tmp_path):
    def act(_, step):
        return {"word": ["boom" if step == 53 else "hush"], "volume": [[0.5, 0.1]]}

    with envloom.make(envs.Parrot, 1, report_dir=tmp_path) as pool:
        assert_recurs(first_report(pool, act))


def test_a_turn_based_game_recurs(tmp_path):
    with envloom.make(envs.rigged_connect_four, 1, seed=1, report_dir=tmp_path) as pool:
        policy = RandomPolicy(pool.single_action_space, 0)

        def act(batch, step):
            if step == 60:
                pool.set_attr("column", 6)
            return policy(batch)

        report = first_report(pool, act)
    assert report.panic.episode_index > 0
    assert_recurs(report)


def test_a_game_whose_agents_die_recurs(tmp_path):
    with envloom.make(envs.Crowd, 2, num_workers=1, report_dir=tmp_path) as pool:
        report = first_report(pool, lambda _, step: [0, 0, 0, 1, 1, step > 10])
    assert (report.panic.env_id, report.panic.episode_index) == (1, 2)
    assert_recurs(report)


@pytest.mark.parametrize("how", ["raise", "segfault"])
def test_a_batched_shard_recurs(tmp_path, how):
    options = {"batched": True, "num_workers": 2, "env_kwargs": {"how": how}}
    with envloom.make(envs.brittle_vector, 4, report_dir=tmp_path, **options) as pool:
        report = first_report(pool, lambda _, step: [0, 1, 1, step == 70])
    assert report.panic.env_id == 2
    assert_recurs(report)


def test_a_weiss_engine_fault_recurs(tmp_path):
    pytest.importorskip("weiss_sim")
    with envloom.make("weiss", 3, num_workers=1, seed=0, report_dir=tmp_path) as pool:
        policy = RandomPolicy(pool.single_action_space, 0)

        def act(batch, step):
            actions = policy(batch)
            if step == 30:
                actions[2] = np.argmin(batch.masks[2])
            return actions

        report = first_report(pool, act)
    assert (report.panic.env_id, report.episode.steps) == (2, 31)
    assert_recurs(report)


def test_the_command_exits_0_and_shows_the_fault_harmlessly(report_of):
    panic = report_of("raise").panic
    run = run_cli("replay", panic.report_path)
    assert run.returncode == 0, run.stderr
    assert f"same fingerprint ({panic.fingerprint:016x}" in run.stdout
    assert "in strike" in run.stdout and "[bold]" in run.stdout and "\x1b" not in run.stdout
    assert list(panic.report_path.parent.iterdir()) == [panic.report_path]


def test_the_command_exits_1_and_names_the_first_step_that_differs(report_of, monkeypatch):
    monkeypatch.setenv("BUG_IS_FIXED", "1")
    monkeypatch.setenv("ENV_HAS_CHANGED", "1")
    run = run_cli("replay", report_of("raise").panic.report_path, "--json")
    assert run.returncode == 1
    assert "first differ at step 2" in run.stderr
    result = json.loads(run.stdout)
    assert (result["recurred"], result["observed"], result["steps"]) == (False, None, len(OPENING))
    assert Difference(**result["first_difference"]) == Difference(1, 2, "obs")


def test_another_bug_with_the_same_fingerprint_is_not_the_same_fault(report_of):
    crashed = report_of("segfault")
    result = replay(dataclasses.replace(crashed, recipe=report_of("exit").recipe))
    assert result.playback.panic.fingerprint == crashed.panic.fingerprint
    assert not result.recurred


def test_an_outside_kill_is_said_to_be_one(report_of):
    report = report_of("raise")
    killed = dataclasses.replace(report.panic, signal=signal.SIGKILL, code=Status.CRASH)
    result = replay(dataclasses.replace(report, panic=killed))
    assert result.came_from_outside and not result.recurred


def test_a_death_with_no_env_to_blame_says_why_it_cannot_be_replayed(tmp_path):
    with envloom.make(envs.Lock, 1, report_dir=tmp_path) as pool:
        pool.reset()
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        (panic,) = wait_until(pool.panics)
    with pytest.raises(Refused, match=r"cannot be replayed: .*no env's step"):
        replay(panic.report_path)


def test_an_episode_longer_than_the_journal_says_so(tmp_path):
    report = lock_report(tmp_path, episode=0, journal_size=4)
    run = run_cli("replay", report.panic.report_path)
    assert run.returncode == 2
    assert "longer than the journal" in run.stderr


def test_actions_for_another_space_are_refused(report_of):
    report = report_of("raise")
    episode = dataclasses.replace(report.episode, actions=[np.zeros((10, 2), np.float32)])
    with pytest.raises(SpecMismatch, match=r"now Discrete\(4\)"):
        replay(dataclasses.replace(report, episode=episode))


def test_a_report_from_another_machine_replays_beside_the_envs_module(tmp_path, monkeypatch):
    there, here = tmp_path / "there", tmp_path / "here"
    there.mkdir()
    shutil.copy(ROOT / "tests/diagnosis/envs.py", there / "their_envs.py")
    script = """
        import envloom
        with envloom.make("their_envs:Lock", 1, report_dir="..") as pool:
            pool.reset()
            for action in 2, 1, 2:
                pool.step([action])
    """
    assert run_python(textwrap.dedent(script), cwd=there).returncode == 0
    there.rename(here)
    (path,) = tmp_path.glob("*.json")
    assert read_report(path).recipe.cwd == str(there)
    with pytest.raises(StartError, match=r"(?s)their_envs.*PYTHONPATH"):
        replay(path)
    monkeypatch.chdir(here)
    before = sys.path[:]
    assert replay(path).recurred
    assert sys.path == before
