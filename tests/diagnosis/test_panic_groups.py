import dataclasses
import json
import os
import pickle

from click.testing import CliRunner

import envloom
from envloom.cli import main
from envloom.shared.faults.panic_log import reports_folder
from envloom.shared.faults.reports import write_report
from tests.support import serving


def panics(*arguments):
    return CliRunner().invoke(main, ["panics", *map(str, arguments)])


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_reports_are_grouped_from_every_depth_of_the_users_folder(report_of):
    assert panics().stdout.startswith("0 report(s)")
    for name, how in {"a/1": "segfault", "a/2": "raise", "b/c/3": "raise"}.items():
        write_report(report_of(how), reports_folder() / f"{name}.json")
    listing = json.loads(panics("--json").stdout)
    found = [(bug["count"], bug["status"], bug["env_ids"]) for bug in listing["signatures"]]
    assert found == [(2, "PANIC", [1]), (1, "CRASH", [1])]
    assert listing["signatures"][1]["replay"] == f"envloom replay {reports_folder()}/a/1.json"


def test_a_bad_file_is_named_and_the_rest_are_listed(report_of, tmp_path):
    write_report(report_of("raise"), tmp_path / "good.json")
    (tmp_path / "cut.json").write_text((tmp_path / "good.json").read_text()[:500])
    (tmp_path / "foreign.json").write_text("[]")
    os.mkfifo(tmp_path / "pipe.json")
    run = panics(tmp_path)
    assert run.exit_code == 0 and "1 x PANIC" in run.stdout
    assert all(f"{name}.json" in run.stderr for name in ("cut", "foreign", "pipe"))
    alone = panics(tmp_path / "cut.json")
    assert alone.exit_code == 2 and "cut off" in alone.stderr


def test_listing_runs_no_code_and_prints_no_escapes(report_of, tmp_path):
    report, trace = report_of("raise"), tmp_path / "trace"
    data = pickle.dumps(MakesFolder(trace))
    recipe = dataclasses.replace(report.recipe, makers=[data], kwargs=[data], wrappers=data)
    episode = dataclasses.replace(report.episode, anchor=data)
    panic = dataclasses.replace(report.panic, message="\x1b[2Jred", traceback="\x1b[2Jstack")
    changed = dataclasses.replace(report, panic=panic, recipe=recipe, episode=episode)
    write_report(changed, tmp_path / "report.json")
    run = panics(tmp_path / "report.json", "--traceback")
    assert "\\x1b[2Jred" in run.stdout and "\\x1b[2Jstack" in run.stdout
    assert not trace.exists()


def test_a_report_with_no_episode_gets_its_reason_and_no_command(report_of, tmp_path):
    report = dataclasses.replace(report_of("raise"), episode=None, cannot_replay="too long")
    write_report(report, tmp_path / "report.json")
    shown = panics(tmp_path).stdout
    assert "cannot be replayed: too long" in shown and "envloom replay" not in shown


def test_a_live_server_counts_past_its_reports():
    with serving("tests.diagnosis.envs:Lock", "-n", 2, "-w", 1), envloom.connect("test") as pool:
        pool.reset()
        for action in [2, 1, 2] * 7:
            pool.step([action, action])
        (bug,) = json.loads(panics("test", "--json").stdout)["signatures"]
        assert (bug["count"], bug["env_ids"], len(bug["reports"])) == (14, [0, 1], 10)
        assert bug["replay"].endswith(bug["reports"][-1])
        misspelt = panics("tset")
        assert misspelt.exit_code == 2 and "Did you mean 'test'" in misspelt.stderr
