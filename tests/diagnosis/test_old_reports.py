"""Every release must open what release 0.1.0 stored in reports_v1. Never rewrite those files."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

from envloom.diagnosis.replay.replay import replay
from envloom.shared.faults.reports import read_report
from tests.support import run_python

REPORTS = Path(__file__).parent / "reports_v1"
NUMPY_1 = np.__version__.startswith("1.")  # which cannot load what NumPy 2 has pickled


@pytest.mark.parametrize("path", sorted(REPORTS.glob("*.json")), ids=lambda path: path.stem)
def test_a_version_1_report_replays_with_its_fingerprint_and_signature(path):
    report = read_report(path)
    if path.stem == "weiss":
        pytest.importorskip("weiss_sim")
    if path.stem == "script" and sys.version_info[:2] != (3, 11):
        pytest.skip("it holds Python 3.11's bytecode")
    if path.stem in ("arguments", "batched", "recorded_call") and NUMPY_1:
        pytest.skip("it holds NumPy 2's arrays")
    playback = replay(report).playback
    then, now = report.panic, playback.panic
    assert (now.fingerprint, now.signature) == (then.fingerprint, then.signature)
    assert now.message == then.message
    assert (playback.difference, playback.refused) == (None, [])


@pytest.mark.skipif(NUMPY_1, reason="they hold NumPy 2's arrays")
def test_objects_that_a_user_pickled_load_in_a_program_that_has_not_imported_envloom():
    code = f"""
        import pickle
        stored = pickle.load(open({str(REPORTS / "objects.pickle")!r}, "rb"))
        import envloom
        panic, moves = stored.pop("panic"), stored.pop("moves")
        assert type(panic) is envloom.Panic and panic.code is envloom.Status.PANIC
        assert panic.fingerprint == {read_report(REPORTS / "arguments.json").panic.fingerprint}
        assert stored.pop("statuses")[0] is envloom.Status.PANIC
        moves.submit(["bee"], [2])
        moves.update()
        assert type(moves) is envloom.ActionMap and dict(moves) == dict(ant=4, bee=2)
        assert [event.payloads for event in stored.pop("log").export()] == [("queen",)]
        assert stored == {{name: getattr(envloom, name) for name in stored}}
    """
    run = run_python(code)
    assert run.returncode == 0, run.stderr


def test_a_module_that_never_was_is_still_missing():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("envloom.shared.statuses")
