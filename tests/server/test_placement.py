import os
import types

import pytest

from envloom.server.worker import placement
from envloom.shared.memory.control import CORE, LEARNER_CORE, Control
from envloom.shared.memory.segment import create_sparse_segment


def placements(workers, groups=1):
    descriptor = Control.regions(workers).create(create_sparse_segment)
    words = Control.map(descriptor, workers)
    os.close(descriptor)
    options = types.SimpleNamespace(pin=False, num_workers=workers, groups=groups)
    return words, [placement.Placement(options, words, k) for k in range(workers)]


@pytest.mark.parametrize("workers", [2, 8, 200])
def test_a_crowded_core_is_left_in_turns_of_at_most_eight_workers(workers, monkeypatch):
    (words, each), asked = placements(workers), []
    words.places[:, LEARNER_CORE] = 1
    monkeypatch.setattr(placement.system, "current_core", lambda: 0)
    monkeypatch.setattr(placement.system, "allowed_cores", lambda: asked.append(index) or [0])
    for _ in range(-(-workers // 8)):
        before = len(asked)
        for index in range(workers):
            each[index].look()
        assert len(asked) - before <= 8
    assert sorted(asked) == list(range(1, workers)) and not words.places[:, CORE].any()


def test_each_group_spreads_over_the_pools_cores_and_takes_no_other(monkeypatch):
    words, each = placements(4, groups=2)
    words.places[:, CORE], words.places[:, LEARNER_CORE] = [5, 5, 6, 6], 5
    monkeypatch.setattr(placement.system, "current_core", lambda: int(words.places[index, CORE]))
    monkeypatch.setattr(placement.system, "allowed_cores", lambda: [4, 5, 6, 7])
    monkeypatch.setattr(placement.system, "run_on", lambda _: None)
    for index in [*range(4)] * 2:
        each[index].look()
    assert words.places[:, CORE].tolist() == [5, 6, 6, 5]
