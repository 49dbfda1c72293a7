"""An anchor is what a reset depends on. It is written into the journal just before that.

Capturing an env's state costs as much as dozens of small steps, so it is not done at every reset.
The episodes since the last capture are in the journal anyway, and lead from there to this one.
"""

import pickle
from time import perf_counter, thread_time

from envloom.server.instances.env_handle import GENERATOR, EnvHandle
from envloom.server.shards.base import Shard
from envloom.server.slots.journal import Origin
from envloom.server.slots.recordings import RAW
from envloom.server.slots.rows import Rows
from envloom.shared.memory.control import Stage, Start
from envloom.shared.memory.fields import Phase, Total
from envloom.shared.own_generators import raw_state
from envloom.shared.state.recording import Checksum, Recording, Reset, Stretch

_WORK_PER_CAPTURE = 200  # times its cost, so that a replay from the last one stays short
_DEAR_SECONDS, _TIME_PER_DEAR_CAPTURE = 0.01, 10
_STEPS, _ENDED = int(Total.STEPS), int(Phase.ENDED)
_NONE = None, None  # in place of a generator and its live bytes


class Anchors:
    """This writes the anchors of a shard of single envs, and decides when to capture one."""

    def __init__(self, shard: Shard) -> None:
        self._shard, self._journal, envs = shard, shard.journal, shard.size
        self._busy_ns, self._due_ns = shard.context.busy_ns, [0] * envs
        self._due_step = [0] * envs
        self._due_spending = [0.0] * envs  # of the journal's budget for long actions
        self._sides = [b""] * envs  # of each env's latest origin
        self._rested = [0.0] * envs  # when a dear capture may be taken again
        self._generators: list[tuple[object, memoryview | None]] = [_NONE] * envs

    def changed(self, i: int) -> None:
        """Notes that something has happened to the env that its actions do not tell."""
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
            and self._busy_ns[0] < self._due_ns[i]
            and self._journal.budgets_spent < self._due_spending[i]
        ):
            cells[cell] = b""  # so that a fault in here is not told by an old anchor
            self._capture(before, out, i, handle, handle.coming_reset(seed, start.options))
        last, raw = self._generators[i] if (is_usual := seed is start.options is None) else _NONE
        if is_usual and (generator := getattr(handle.core, GENERATOR, None)) is not last:
            self._generators[i] = generator, (raw := raw_state(generator))
        if raw:  # at a tenth of the cost
            cells[cell] = self._sides[i] + RAW + raw
        else:
            cells[cell] = self._sides[i] + pickle.dumps([*handle.coming_reset(seed, start.options)])

    def _capture(self, before: Rows, out: Rows, i: int, handle: EnvHandle, reset: Reset) -> None:
        shard, began, state = self._shard, perf_counter(), None
        replays = shard.options.state_by == "replay"
        is_needed = replays or handle.takes_snapshots
        if began >= self._rested[i] or is_needed:
            mark, shard.marker[0] = shard.marker[0], Stage.CAPTURE.mark(i)
            worked = thread_time()  # on a busy machine, the clock makes any capture look dear
            state = handle.capture(core=not replays)
            shard.marker[0] = mark
            cost, is_dear = perf_counter() - began, thread_time() - worked > _DEAR_SECONDS
            is_dear &= not (state and state.holds_box2d)  # which can be saved in no other way
            self._rested[i] = began + cost * _TIME_PER_DEAR_CAPTURE * is_dear
            self._due_ns[i] = self._busy_ns[0] + int(1e9 * cost * _WORK_PER_CAPTURE * shard.size)
        step, self._due_spending[i] = int(out.totals[_STEPS]), self._journal.budgets_spent + 0.25
        # A recycled Box2D env plays the episodes since again, and would leak what they leaked.
        serves_on = state and not (is_needed or (shard.options.memory_limit and state.holds_box2d))
        self._due_step[i] = step + self._journal.spare if serves_on else 0
        events = handle.latest_events if out.is_step and before.phase[i] <= Phase.FRESH else []
        recording = Recording(
            state,
            [Stretch(reset)],
            out.episode_index[i],
            generators=handle.saved_generators(),
            checksum=Checksum(0, out.checksum[i], events),
        )
        self._sides[i] = self._journal.put_origin(
            before, out, i, Origin(out.own_steps(i), recording)
        )
