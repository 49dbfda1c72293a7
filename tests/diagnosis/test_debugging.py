import pytest

from tests.diagnosis.faulting import lock_report
from tests.support import run_cli


def debug(report, *commands):
    run = run_cli("replay", report.panic.report_path, "--pdb", input="\n".join([*commands, "q\n"]))
    assert run.returncode == 0, run.stderr
    return run.stdout.partition("\n> ")[2]


@pytest.mark.parametrize(
    ("how", "line"),
    [("raise", "raise KeyError"), ("segfault", "ctypes.string_at(0)"), ("hang", "hang")],
)
def test_the_debugger_stops_in_the_failing_frame(report_of, how, line):
    session = debug(report_of(how), "p how * 2", "up", "p secret.upper(), self.taken[-4:]")
    assert "strike()" in session.splitlines()[0]
    assert line in session and how * 2 in session
    assert "('THE FAILING FRAME', [0, 2, 1, 2])" in session


def test_it_stops_where_a_bad_output_is_returned(report_of):
    assert "[nan, nan]" in debug(report_of("nan"), "retval").partition("(Pdb)")[2]


def test_it_passes_over_the_reset_that_only_prepares_a_later_episode(tmp_path):
    report = lock_report(tmp_path, episode=-1, env_kwargs={"how": "shape", "bad_roll": 3})
    assert "(None, (3,))" in debug(report, "p seed, __return__[0].shape")
