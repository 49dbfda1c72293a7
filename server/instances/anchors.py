"""What each reset depends on, written into the journal just before it.

Capturing an env's state costs as much as dozens of small steps, so it is not done at every reset.
The episodes since the last capture are in the journal anyway, and lead from there to this one.
"""

import math
from time import perf_counter, thread_time

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.slots.journal import Journal, Origin
from envloom.server.slots.rows import Rows
from envloom.shared.memory.control import Stage, Start
from envloom.shared.memory.fields import Phase, Total

_TIME_PER_CAPTURE = 200  # times its cost, when nothing but time calls for one
_DEAR_SECONDS, _TIME_PER_DEAR_CAPTURE = 0.01, 10
_STEPS, _ENDED = int(Total.STEPS), int(Phase.ENDED)


class Anchors:
    def __init__(self, journal: Journal, marker: memoryview, envs: int, *, leaks: bool) -> None:
        self._leaks, self._first_step = leaks, math.inf
        self._journal, self.marker, self._envs = journal, marker, envs
        self._due_time = [0.0] * envs
        self._due_step = [0] * envs
        self._sides = [b""] * envs  # of each env's latest origin
        self._rested = [0.0] * envs  # when a dear capture may be taken again

    def changed(self, i: int) -> None:
        """Something has happened to the env that its actions do not tell."""
        self._due_step[i] = 0

    def write(
        self, before: Rows, out: Rows, i: int, handle: EnvHandle, start: Start, seed: int | None
    ) -> None:
        """``seed`` is the one that the reset will get, which may have been derived."""
        cells, cell = self._journal.anchors, 2 * i + out.anchor_side[i]
        if start.resume:
            cells[cell], self._due_step[i] = b"", 0
            return
        goes_on = out.phase[i] == _ENDED and start.seed is start.base is start.options is None
        if not (
            goes_on
            and out.totals[_STEPS] < self._due_step[i]
            and perf_counter() < self._due_time[i]
        ):
            cells[cell] = b""  # so that a fault in here is not told by an old anchor
            self._capture(before, out, i, handle, seed, start.options)
        cells[cell] = self._sides[i] + handle.anchor(seed, start.options)

    def _reach(self, step: int) -> int:
        """For how many steps a capture serves. A replay of them would leak what they leaked."""
        self._first_step = min(self._first_step, step)
        age = int(step - self._first_step)
        return min(self._journal.spare, age // 4) if self._leaks else self._journal.spare

    def _capture(
        self,
        before: Rows,
        out: Rows,
        i: int,
        handle: EnvHandle,
        seed: int | None,
        options: bytes | None,
    ) -> None:
        began, state = perf_counter(), None
        if began >= self._rested[i] or handle.takes_snapshots:
            mark, self.marker[0] = self.marker[0], Stage.CAPTURE.mark(i)
            worked = thread_time()  # on a busy machine, the clock makes any capture look dear
            state = handle.capture(generators=self._envs == 1)
            self.marker[0] = mark
            cost, is_dear = perf_counter() - began, thread_time() - worked > _DEAR_SECONDS
            self._rested[i] = began + cost * _TIME_PER_DEAR_CAPTURE * is_dear
            self._due_time[i] = began + cost * _TIME_PER_CAPTURE * self._envs
        step = int(out.totals[_STEPS])
        self._due_step[i] = step + self._reach(step) if state and not handle.takes_snapshots else 0
        events = handle.latest_events if out.is_step and before.phase[i] <= Phase.FRESH else []
        anchor, place = handle.anchor(seed, options), out.own_steps(i)
        origin = Origin(place, out.episode_index[i], anchor, state, out.checksum[i], events)
        self._put_origin(before, i, origin)

    def put(self, before: Rows, out: Rows, i: int, origin: Origin) -> None:
        """For an env that is given a saved state. Its next reset will have an origin of its own."""
        self.changed(i)
        self._put_origin(before, i, origin)
        self._journal.anchors[2 * i + out.anchor_side[i]] = self._sides[i]

    def _put_origin(self, before: Rows, i: int, origin: Origin) -> None:
        side = int(self._journal.anchors[2 * i + before.anchor_side[i]][:1] == b"\0")
        self._sides[i] = bytes([side])
        self._journal.put_origin(2 * i + side, origin)
