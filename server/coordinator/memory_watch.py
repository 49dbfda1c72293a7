"""Finds the workers that have passed ``memory_cap``, in a tenth of the coordinator's time."""

import time
from collections.abc import Mapping

from envloom.shared.system.memory_cap import family_passes

_SHORTEST_PAUSE, _PAUSE_PER_WORK = 0.01, 10


class MemoryWatch:
    def __init__(self, cap: int, shortest_pause: float = _SHORTEST_PAUSE) -> None:
        self._cap, self._shortest_pause = cap, shortest_pause
        self.due = 0.0  # by `time.monotonic`

    def look(self, pids: Mapping[int, int], spared: int = 0) -> list[int]:
        """Returns the keys of those that have. ``spared`` is the pool's own shared memory."""
        began = time.thread_time()
        found = [key for key, pid in pids.items() if family_passes(pid, self._cap, spared)]
        pause = max(self._shortest_pause, (time.thread_time() - began) * _PAUSE_PER_WORK)
        self.due = time.monotonic() + pause
        return found
