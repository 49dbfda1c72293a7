import json
import math

from hypothesis import given
from hypothesis import strategies as st

from envloom.diagnosis.replay.replay import replay
from envloom.diagnosis.replay.shrink import reduce, shrink
from tests.diagnosis.envs import Grudge
from tests.diagnosis.faulting import OPENING, lock_report
from tests.support import run_cli


@given(st.sets(st.integers(0, 59), min_size=1, max_size=6))
def test_the_search_keeps_just_the_items_that_the_failure_needs(needed):
    def fails(kept):
        return kept.index(max(needed)) + 1 if needed <= set(kept) else None

    assert reduce(list(range(60)), fails, math.inf) == (sorted(needed), True)


def test_a_crash_shrinks_to_a_report_that_replays(report_of, tmp_path):
    report, output = report_of("segfault"), tmp_path / "short.json"
    run = run_cli("replay", report.panic.report_path, "--shrink", "--json", "-o", output)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout)["shrunk"] == {"steps": 3, "actions": [2, 1, 2], "finished": True}
    result = replay(output)
    assert result.recurred and result.playback.difference is None
    assert (result.playback.steps, result.playback.panic.signature) == (3, report.panic.signature)

    again = run_cli("replay", report.panic.report_path, "--shrink", "-o", report.panic.report_path)
    assert again.returncode == 2 and "exists already" in again.stderr


def test_a_call_made_mid_episode_is_kept(tmp_path):
    def prepare(pool, batch):
        if (batch.episode_index[1], batch.decision_id[1]) == (2, 6):
            pool.call("arm")

    report = lock_report(tmp_path, prepare=prepare, env_kwargs={"armed": False})
    assert shrink(report, replay(report).playback, seconds=100).actions == [2, 1, 2]


def test_what_an_env_remembers_of_earlier_runs_does_not_count(tmp_path):
    with_grudge = lock_report(tmp_path, env=Grudge, episode=0)
    shrunk = shrink(with_grudge, replay(with_grudge).playback, seconds=3)
    assert shrunk.actions[-3:] == [2, 1, 2]
    assert replay(shrunk.report).recurred


def test_the_search_stops_when_its_time_is_up(report_of):
    report = report_of("raise")
    shrunk = shrink(report, replay(report).playback, seconds=0)
    assert (shrunk.report, shrunk.actions, shrunk.finished) == (report, OPENING, False)
