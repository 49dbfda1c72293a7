import copy
import dataclasses
import json
import resource
import stat

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envloom import Status
from envloom.shared.errors import Refused
from envloom.shared.faults import reports
from envloom.shared.faults.episode import Episode, RecordedCall
from envloom.shared.faults.reports import read_report, write_report
from tests.support import ROOT

SAMPLE = ROOT / "tests/diagnosis/reports_v1/later_episode.json"
DOCUMENT = json.loads(SAMPLE.read_text())


def places(value, path=()):
    parts = enumerate(value) if isinstance(value, list) else ()
    for key, part in value.items() if isinstance(value, dict) else parts:
        yield (*path, key)
        yield from places(part, (*path, key))


def read_changed(folder, place, value):
    document = holder = copy.deepcopy(DOCUMENT)
    for key in place[:-1]:
        holder = holder[key]
    if value is ...:
        del holder[place[-1]]
    else:
        holder[place[-1]] = value
    (folder / "changed.json").write_text(json.dumps(document))
    return read_report(folder / "changed.json")


def test_a_version_1_report_opens():
    report = read_report(SAMPLE)
    panic = report.panic
    assert (panic.code, panic.env_id, panic.episode_index) == (Status.PANIC, 1, 2)
    assert (panic.decision_id, panic.last_action, panic.report_path) == (9, 2, SAMPLE)
    assert report.episode.actions[0].tolist() == [0, 1, 2, 0, 1, 1, 0, 2, 1, 2]
    assert [(x.episode, x.step, x.kind) for x in report.episode.calls] == [
        (0, 3, "set"),
        (2, 6, "call"),
    ]


def test_it_is_written_again_byte_for_byte_and_for_its_owner_alone(tmp_path):
    path = tmp_path / "new" / "report.json"
    write_report(read_report(SAMPLE), path)
    assert path.read_bytes() == SAMPLE.read_bytes().replace(b'"version": 1', b'"version": 3')
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_odd_values_survive(tmp_path):
    report = read_report(SAMPLE)
    panic = dataclasses.replace(
        report.panic,
        message="\ud800 \0 é",
        episode_seed=2**64 - 1,
        last_action={"$bytes": "not base64", "\udcff": [-(2**63)]},
    )
    actions = [np.array([[np.nan], [-0.0]], ">f2"), [b"", b"\xff"], np.zeros((2, 0), bool)]
    episode = Episode(b"", 2, actions, [], [RecordedCall(-1, 0, "set", "x", b"\0", True)])
    recipe = dataclasses.replace(report.recipe, cwd="\udcff", registrations={"\udcff": b"\0"})
    write_report(
        dataclasses.replace(report, panic=panic, recipe=recipe, episode=episode),
        tmp_path / "r.json",
    )
    again = read_report(tmp_path / "r.json")
    assert (again.panic.message, again.panic.last_action) == (panic.message, panic.last_action)
    assert (again.panic.episode_seed, again.recipe) == (2**64 - 1, recipe)
    assert repr(again.episode) == repr(episode)


def test_a_write_that_runs_out_of_room_leaves_the_folder_as_it_was(tmp_path):
    report, path = read_report(SAMPLE), tmp_path / "report.json"
    path.write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_report(report, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]


def test_the_size_limit_holds_both_ways(tmp_path, monkeypatch):
    report = read_report(SAMPLE)
    monkeypatch.setattr(reports, "MAX_REPORT", 1000)
    with pytest.raises(OSError, match="at most 1,000 bytes"):
        write_report(report, tmp_path / "report.json")
    with pytest.raises(Refused, match="larger than 1,000 bytes"):
        read_report(SAMPLE)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_copy_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "report.json"
    path.write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert repr(read_report(path).episode) == repr(read_report(SAMPLE).episode)


@pytest.mark.parametrize(
    "content", [b"", SAMPLE.read_bytes()[:-3], b"\x80\x04K\x01.", b"[" * 100_000, b'{"a": 1}']
)
def test_a_cut_off_or_foreign_file_is_refused_by_name(tmp_path, content):
    (tmp_path / "odd.json").write_bytes(content)
    with pytest.raises(Refused, match=r"odd\.json.* not an envloom panic report"):
        read_report(tmp_path / "odd.json")


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (["version"], 4, "expected a report version from 1 to 3 but received 4. A newer"),
        (["version"], True, "expected a report version from 1 to 3 but received True"),
        (["panic", "episode_seed"], 1, "fingerprint does not match"),
        (["panic", "fingerprint"], 1.6e19, "panic.fingerprint: expected int"),
        (["panic", "time"], 1e300, "panic.time: expected seconds"),
        (["panic", "stage"], "Step", "panic.stage: expected one of step, reset"),
        (["episode", "steps"], 11, "an entry for each of 11 steps but received 10"),
        (["episode", "actions", 0, "shape"], [-1], "numbers that fill its shape"),
        (["episode", "actions", 0, "dtype"], "O", "numbers that fill its shape"),
        (["episode", "anchor", "$bytes"], "a b", "episode.anchor: expected base64"),
        (["episode"], None, "cannot_replay: expected str"),
        (["recipe", "cwd"], ..., "recipe: Object missing required field `cwd`"),
        (["episode", "notes", 1, 5], 1, r"episode.notes\[1\]\[5\]: Expected `bool`"),
        (["episode", "digests", 0, "shape"], [], r"episode.digests\[0\]: Expected .*ndarray"),
        (["episode", "actions", 0], [1], r"episode.actions\[0\]: expected an array"),
        (["recipe", "wrappers"], "gAVdlC4=", "recipe.wrappers: Expected `bytes`"),
        (["panic", "code"], 99, "panic.code: Invalid enum value 99"),
    ],
)
def test_a_damaged_field_is_named(tmp_path, place, value, message):
    with pytest.raises(Refused, match=message):
        read_changed(tmp_path, place, value)


def test_keys_that_a_later_release_adds_are_ignored(tmp_path):
    for part in "panic", "recipe", "episode":
        assert read_changed(tmp_path, [part, "added"], 1).episode.steps == 10


@given(
    st.sampled_from([x for x in places(DOCUMENT) if x[0] != "options"]),
    st.sampled_from([..., None, -1, 2**70, 0.5, "", "\0", "\ud800", [], [[]], {}, True]),
)
def test_any_damage_is_refused_or_leaves_the_fault_as_it_was(tmp_path_factory, place, value):
    try:
        report = read_changed(tmp_path_factory.getbasetemp(), place, value)
    except Refused as error:
        assert "changed.json" in str(error)
    else:
        assert report.panic.fingerprint == DOCUMENT["panic"]["fingerprint"]
