import os
import types

import pytest

from envloom.server.worker import placement
from envloom.shared.memory.control import CORE, LEARNER_CORE, Control
from envloom.shared.memory.segment import create_sparse_segment


@pytest.mark.parametrize("workers", [2, 8, 200])
def test_a_crowded_core_is_left_in_turns_of_at_most_eight_workers(workers, monkeypatch):
    descriptor = Control.regions(workers).create(create_sparse_segment)
    words, asked = Control.map(descriptor, workers), []
    os.close(descriptor)
    words.places[:, LEARNER_CORE] = 1
    monkeypatch.setattr(placement.system, "current_core", lambda: 0)
    monkeypatch.setattr(placement.system, "allowed_cores", lambda: asked.append(index) or [0])
    each = [placement.Placement(types.SimpleNamespace(pin=False), words, k) for k in range(workers)]
    for _ in range(-(-workers // 8)):
        before = len(asked)
        for index in range(workers):
            each[index].look()
        assert len(asked) - before <= 8
    assert sorted(asked) == list(range(1, workers)) and not words.places[:, CORE].any()
