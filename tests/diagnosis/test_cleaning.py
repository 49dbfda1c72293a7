import logging
import os
import shutil
import time

import pytest
from click.testing import CliRunner

import envloom
from envloom.cli import main
from tests.diagnosis.envs import Lock
from tests.diagnosis.faulting import first_report
from tests.diagnosis.test_old_reports import REPORTS

NAME = "ab-0123456789abcdef.json"
NO_PID = 99_999_999


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "envloom" / "reports"


def run_of(root, days, pid=NO_PID):
    folder = root / f"202501{days:02}-000000-{pid}"
    folder.mkdir(parents=True)
    shutil.copy(REPORTS / "text.json", folder / NAME)
    os.utime(folder / NAME, (time.time() - days * 86_400,) * 2)
    return folder


def clean(*flags):
    result = CliRunner().invoke(main, ["clean", *map(str, flags)])
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ([], 10),
        (["--keep", 2], 2),
        (["--older-than", 3.5], 3),
        (["--older-than", 3.5, "--keep", 5], 5),
        (["--keep", 0, "--dry-run"], 12),
    ],
)
def test_the_oldest_runs_go(root, flags, left):
    assert "0 run(s)" in clean()
    runs = [run_of(root, days) for days in range(1, 13)]
    clean(*flags)
    assert sorted(root.iterdir()) == runs[:left]


def test_only_reports_go_and_no_link_is_followed(root, tmp_path):
    outside, mixed = run_of(tmp_path / "outside", 1), run_of(root, 2)
    (root / outside.name).symlink_to(outside)
    (mixed / f"link{NAME}").symlink_to(outside / NAME)
    (mixed / f"notes{NAME}").write_text("{}")
    os.mkfifo(mixed / f"pipe{NAME}")
    shutil.copytree(outside, root / "mine")
    assert "Removed 1 run(s)" in clean("--keep", 0)
    assert sorted(x.name for x in mixed.iterdir()) == [x + NAME for x in ("link", "notes", "pipe")]
    assert (outside / NAME).exists() and (root / "mine" / NAME).exists()


def test_a_live_server_keeps_its_folder_and_a_large_one_is_named_once(root, caplog):
    unlocked, reused = run_of(root, 0, os.getpid()), run_of(root, 30, os.getpid())
    os.truncate(reused / NAME, 2**30 + 1)
    os.utime(reused / NAME, (1, 1))
    with caplog.at_level(logging.WARNING, "envloom"), envloom.make(Lock, 1) as pool:
        for _ in range(2):
            path = first_report(pool, lambda _, step: [2 - step % 2]).panic.report_path
        for each in path.parent.iterdir():
            os.utime(each, (1, 1))  # from before its process, so that only the lock tells
        clean("--keep", 0)
        assert path.exists() and unlocked.exists() and not reused.exists()
    assert caplog.text.count("over 1 GiB: `envloom clean`") == 1
