"""Every release must open and replay the version-1 reports in reports_v1. Never rewrite them."""

from pathlib import Path

import pytest

from envloom.diagnosis.replay.replay import replay

REPORTS = Path(__file__).parent / "reports_v1"


@pytest.mark.parametrize("name", ["demo_crash", "later_episode", "reset_error", "text", "batched"])
def test_a_version_1_report_still_replays(name):
    result = replay(REPORTS / f"{name}.json")
    assert result.recurred
    assert result.take.difference is None
