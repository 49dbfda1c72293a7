"""For comparing a pool with a direct loop: exact equality, and a killed worker."""

import os
import signal

import numpy as np
from gymnasium import spaces

from tests.support import alive, wait_until


def assert_same(actual, expected, where="value"):
    """Equal in structure, and for arrays in dtype, shape and every bit."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, (tuple, list)):
        assert len(actual) == len(expected), where
        for k, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{k}]")
    elif isinstance(expected, (np.ndarray, np.generic)):
        actual = np.asarray(actual)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert actual.tobytes() == expected.tobytes(), f"{where}: {actual} is not {expected}"
    else:
        assert actual == expected, where


def assert_shows_events(batch, row, events, seat):
    """The row has these events, with those private to other seats redacted."""
    received = batch.events(row)
    assert batch.event_codes[row, : batch.event_counts[row]].tolist() == [
        event.type_id for event in received
    ]
    for shown, event in zip(received, events, strict=True):
        if event.viewer in (None, seat):
            assert shown == event
        else:
            assert (shown.name, shown.payloads, shown.viewer) == ("redacted", (), None)


def row_of(batched, row, space):
    """One row of a batch in the structure of ``space``."""
    if isinstance(space, spaces.Dict):
        return {key: row_of(batched[key], row, part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(row_of(batched[k], row, part) for k, part in enumerate(space))
    return batched[row]


def kill_worker(pool, worker):
    pid = pool.worker_pids[worker]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not alive(pid))
