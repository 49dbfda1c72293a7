"""SIGTERM. A job scheduler sends it to every process at once, and the pool must then live on until
it has been saved and its envs are closed. Sent to one process, it ends that one as ever.
"""

import os
import signal
import time

from envloom.shared.memory.control import COORDINATOR, PID, STANDBY, Control

SPREAD_SECONDS = 1.0  # between the first process of a job that is signalled and the last


def outlive_the_jobs(words: Control, worker: int) -> None:
    """For a worker and its standbys. A child that an env forks ends as it would anywhere."""

    def handle(*_: object) -> None:
        is_ours = os.getpid() in (words.notices[worker, PID], words.progress[worker, STANDBY])
        deadline = time.monotonic() + SPREAD_SECONDS * is_ours
        while time.monotonic() < deadline:
            if words.terminated[COORDINATOR]:
                return
            time.sleep(0.002)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, handle)
