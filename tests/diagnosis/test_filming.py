import json

import pytest
from click.testing import CliRunner

import envloom
from envloom.cli import main
from envloom.diagnosis.replay.anchors import Loading
from envloom.diagnosis.replay.filming import film
from envloom.shared.errors import Refused
from tests.diagnosis.faulting import first_report
from tests.support import ROOT
from tests.support.evaluation_envs import Dice, brightness

pytest.importorskip("imageio_ffmpeg")


def replay(*arguments):
    return CliRunner().invoke(main, ["replay", *map(str, arguments)])


def report_of_dice(env, **options):
    with envloom.make(env, 1, seed=0, **options) as pool:
        return first_report(pool, lambda *_: [0])


def test_a_crash_of_a_run_with_no_render_mode_is_shown(tmp_path):
    report = report_of_dice(Dice, env_kwargs={"faults": {(0, 4): "segfault"}})
    ran = replay(report.panic.report_path, "--video", path := tmp_path / "crash.mp4", "--json")
    assert ran.exit_code == 0 and json.loads(ran.stdout)["video"] == str(path)
    assert brightness(path) == [0, 1, 2, 3]
    assert "exists already" in replay(report.panic.report_path, "--video", path).stderr


def test_a_hang_of_a_callable_without_arguments_is_shown(tmp_path):
    report = report_of_dice(lambda: Dice({(0, 3): "sleep"}), step_timeout=0.3)
    playback = film(report, tmp_path / "hang.gif", Loading.CHANGED)
    assert playback.panic is playback.difference is None
    assert brightness(tmp_path / "hang.gif") == [0, 1, 2]


def test_what_cannot_be_shown_is_refused_with_its_reason(report_of, tmp_path):
    reports = ROOT / "tests" / "diagnosis" / "reports_v1"
    for name, file, reason in ("batched", "a.mp4", "single env"), ("text", "a.txt", ".mp4"):
        ran = replay(reports / f"{name}.json", "--video", tmp_path / file)
        assert ran.exit_code == 2 and reason in ran.stderr
    with pytest.raises(Refused, match="does not render"):
        film(report_of("assert"), tmp_path / "a.mp4", Loading.CHANGED)
    assert not list(tmp_path.iterdir())
