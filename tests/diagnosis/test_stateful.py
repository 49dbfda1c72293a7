"""Reports of faults that depend on what outlives an episode."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

import envloom
from envloom.diagnosis.replay.anchors import Loading, recordings_in
from envloom.diagnosis.replay.emit_test import emit_test
from envloom.diagnosis.replay.replay import replay
from envloom.diagnosis.replay.shrink import shrink
from envloom.shared.faults.reports import read_report
from envloom.shared.state.recording import Reset, Stretch, pack
from tests.diagnosis import stateful
from tests.diagnosis.faulting import first_report
from tests.diagnosis.test_debugging import debug
from tests.diagnosis.test_emitting import assert_fails_until_fixed, emitted, run_python_file
from tests.support import run_cli


def report_from(env, folder, prepare=None, **options):
    with envloom.make(env, 2, num_workers=1, seed=3, report_dir=folder, **options) as pool:
        space, rng = pool.single_action_space, np.random.default_rng(0)

        def act(batch, step):
            if prepare:
                prepare(pool, step)
            return rng.uniform(-1, 1, (2, 2)) if space.shape else rng.integers(2, size=len(batch))

        return first_report(pool, act)


def assert_exact(report):
    result = replay(report)
    then, now = report.panic, result.playback.panic
    assert result.recurred and result.loading is Loading.CHANGED
    assert (now.message, now.signature) == (then.message, then.signature)
    assert (result.playback.difference, result.playback.refused) == (None, [])
    return result


@pytest.mark.parametrize(
    ("stage", "seeding", "autoreset"),
    [
        ("step", "stream", "next_step"),
        ("step", "episode", "same_step"),
        ("step", "stream", "disabled"),
        ("reset", "stream", "same_step"),
        ("reset", "episode", "next_step"),
        ("reset", "episode", "disabled"),
    ],
)
def test_statistics_and_a_curriculum_come_back_in_every_mode(tmp_path, stage, seeding, autoreset):
    def prepare(pool, step):
        if step == 3:
            pool.call("age", 5)
            pool.set_attr("limit", 41)

    options = {"seeding": seeding, "autoreset": autoreset, "env_kwargs": {"stage": stage}}
    report = report_from(stateful.cartpole, tmp_path, prepare, **options)
    assert report.panic.stage == stage and report.panic.episode_index >= 4
    assert_exact(report)


@pytest.mark.parametrize(
    ("env", "needs"),
    [
        (stateful.lander, "Box2D"),
        (stateful.breakout, "ale_py"),
        (stateful.dm_control, "dm_control"),
        (stateful.saving, "gymnasium"),
        (stateful.crowd, "pettingzoo"),
        (stateful.turns, "pygame"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
@pytest.mark.thorough_cases("dm_control-*", "breakout-*")
def test_a_stack_replays_and_so_does_its_test(tmp_path, env, needs):
    pytest.importorskip(needs)
    report = report_from(env, tmp_path)
    assert report.panic.episode_index > 0
    assert_exact(report)
    path = emitted(report, tmp_path)
    assert "def recorded" in path.read_text()
    run = run_python_file(path, "-X", "importtime", fixed=False)
    assert report.panic.message in run.stderr
    assert "envloom.server" not in run.stderr  # the test envs themselves import `EventLog`


def test_shrinking_debugging_and_a_test_start_from_the_state(tmp_path):
    report = report_from(stateful.cartpole, tmp_path, env_kwargs={"how": "segfault"})
    result = replay(report)
    shrunk = shrink(report, result.playback, seconds=0.3)
    assert result.recurred and shrunk.report.episode.steps == 6  # 24 more are in the state
    assert "(30, True)" in debug(report, "up", "p self.worn, self.total > 0")
    path = emitted(report, tmp_path)
    assert_fails_until_fixed(path, "Segmentation fault", "-X", "faulthandler")


def test_a_test_has_no_state_that_it_does_not_need(report_of):
    report = report_of("raise")
    assert recordings_in(report.episode.anchor)[0].state
    assert "def plan(" not in emit_test(report)[0]


def test_a_long_lead_in_is_no_hang(tmp_path, monkeypatch):
    report = report_from(stateful.Slow, tmp_path)
    (recording,) = recordings_in(report.episode.anchor)
    earlier = [Stretch(Reset(None), 2, [np.zeros(2, int)])] * 14
    longest = pack([recording.but(state=None, stretches=[*earlier, recording.stretches[-1]])])
    episode = dataclasses.replace(report.episode, anchor=longest)
    monkeypatch.setenv("IS_SLOW", "1")
    assert replay(dataclasses.replace(report, episode=episode), timeout=1).recurred


@pytest.mark.parametrize("last", [10, 40], ids=["in the state", "after the last step"])
def test_a_batched_shards_calls_are_made_once(tmp_path, last):
    def prepare(pool, step):
        if step in (5, last):
            pool.call("age", 480)

    assert_exact(report_from(stateful.WearingVector, tmp_path, prepare, batched=True))


def test_a_fix_in_the_constructor_holds(tmp_path, monkeypatch):
    report = report_from(stateful.Brittle, tmp_path)
    path = emitted(report, tmp_path)
    monkeypatch.setenv("CONSTRUCTOR_IS_FIXED", "1")
    assert replay(report).playback.panic is None
    assert run_python_file(path, fixed=False).returncode == 0


def test_a_constructor_that_draws_at_random_is_overruled_and_that_is_said(tmp_path):
    report = report_from(stateful.Drawn, tmp_path, lambda pool, _: pool.call("age", 0))
    run = run_cli("replay", report.panic.report_path)
    assert run.returncode == 0 and "draws at random" in run.stdout
    assert report.panic.message in run.stdout.partition("Traceback")[2]


def test_a_state_that_no_longer_fits_is_passed_over(tmp_path, monkeypatch):
    report = report_from(stateful.restacked, tmp_path)
    monkeypatch.setenv("IS_RESTACKED", "1")
    result = replay(report)
    assert result.recurred and "ClipReward in this env" in result.misfit


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_report_of_each_later_version_replays(version):
    """Every later release must open these files. Never rewrite them."""
    report = read_report(Path(__file__).parent / f"reports_v{version}" / "normalized.json")
    (recording,) = recordings_in(report.episode.anchor)
    assert not recording.state.losses() and len(recording.stretches) > 1
    assert_exact(report)
