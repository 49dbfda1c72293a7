"""Each standby is a copy of the worker before it, so what a takeover leaves behind would add up."""

import psutil

from tests.recovery.disturbing import kill_worker, make, standby_of
from tests.recovery.stacks import Walk


def test_takeovers_leave_no_descriptors_behind():
    counts = []
    with make(Walk) as pool:
        pool.reset()
        for _ in range(8):
            kill_worker(pool)
            assert standby_of(pool)
            counts.append(psutil.Process(pool.worker_pids[0]).num_fds())
    assert len(set(counts[1:])) == 1, counts
