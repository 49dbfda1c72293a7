"""Notices envs that mostly wait, at no cost to the workers, by looking at one now and then."""

import itertools

from envloom.shared import system
from envloom.shared.memory.control import MARKER, PID, WHOLE_SHARD, Control, Stage, read_mark

_LEAST_LOOKS, _MOST_LOOKS, _MOSTLY = 8, 200, 0.8
_ADVICE = (
    "the envs spend most of a step waiting, and those of one worker wait in turn. "
    "With isolate=True they would wait at the same time, which is faster."
)


class Waiting:
    """This counts the steps of single envs in which their worker was found asleep."""

    def __init__(self, words: Control, shards: list[range]) -> None:
        self._control, self._asleep = words, 0
        self._workers = itertools.cycle([k for k, shard in enumerate(shards) if len(shard) > 1])
        self._seen: set[tuple[int, int, int]] = set()  # so that one hang counts once
        self._is_over = False

    def look(self) -> str | None:
        """Returns the advice, at most once."""
        if self._is_over or (worker := next(self._workers, None)) is None:
            return None
        place = self._place(worker)
        stage, index = read_mark(place[2])
        if stage != Stage.STEP or index == WHOLE_SHARD or place in self._seen:
            return None
        is_asleep = system.is_asleep(int(self._control.notices[worker, PID]))
        if self._place(worker) != place:  # so short a step is no long wait
            is_asleep = False
        self._seen.add(place)
        self._asleep += is_asleep
        waits = len(self._seen) >= _LEAST_LOOKS and self._asleep >= _MOSTLY * len(self._seen)
        self._is_over = waits or len(self._seen) == _MOST_LOOKS
        return _ADVICE if waits else None

    def _place(self, worker: int) -> tuple[int, int, int]:
        return worker, self._control.done(worker), int(self._control.progress[worker, MARKER])
