"""Brings a standby from its fork to the dead worker's last commit.

It carries out the same commands by the same code, into memory of its own, and then compares all
that they showed with the journal and the committed rows. An env whose steps may not be taken again
is left out, and loses its episode.
"""

import contextlib
import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import numpy as np

from envloom.server.instances.muting import Mute
from envloom.server.recovery.held_files import HeldFile
from envloom.server.recovery.repeating import refusals
from envloom.server.shards.base import Shard
from envloom.server.shards.restore import (
    ABANDONED,
    Deadline,
    NotRestored,
    differences,
    differing,
    diverged,
    shown_fields,
)
from envloom.server.shards.scratch import double_of
from envloom.server.slots.rows import Rows
from envloom.shared import system
from envloom.shared.memory.control import (
    CALL,
    IDLE_MARK,
    OPERATION_BITS,
    STEP,
    STEP_SOME,
    Call,
    Stage,
)
from envloom.shared.memory.fields import Lifetime, Phase, Total, Values
from envloom.shared.protocol.messages import Fault, PendingFault, RecoveryPlan

_RESTORE_MARK = Stage.RESTORE.mark()


class ForkPoint(NamedTuple):
    """This is what a standby must know of the moment of its fork, besides what its memory holds."""

    word: int  # the last command before it
    fields: dict[str, Values]
    totals: list[float]
    files: dict[int, HeldFile]
    log: int  # a descriptor: the worker appends a `Command` or an `Answer` as a pickle


class Command(NamedTuple):
    """This is a command since the fork. Plain steps are not logged, since the journal has them."""

    word: int
    steps_before: int
    request: bytes


class Answer(NamedTuple):
    """This is what the coordinator answered to a fault since the fork."""

    env: int
    retire: bool


class _HookedMarker:
    def __init__(self, hook: Callable[[int], None]) -> None:
        self._hook, self._last = hook, IDLE_MARK

    def __getitem__(self, _: int) -> int:
        return self._last

    def __setitem__(self, _: int, mark: int) -> None:
        self._last = mark
        self._hook(mark)


def hooked_marker(hook: Callable[[int], None]) -> memoryview:
    """Returns a stand-in for a marker, which passes each mark to ``hook``."""
    return cast(memoryview, _HookedMarker(hook))


class CatchUp:
    """This is one standby's way to command ``done``."""

    def __init__(self, shard: Shard, point: ForkPoint, done: int, plan: RecoveryPlan) -> None:
        self._shard, self._point, self._plan = shard, point, plan
        entries = list(_entries(point.log))
        self._answers = [x for x in entries if isinstance(x, Answer)]
        self._commands = [x for x in entries if isinstance(x, Command) and x.word <= done]
        self._truth = shard.episodes.committed[done & 1]
        self._steps = range(int(point.totals[Total.STEPS]), int(self._truth.totals[Total.STEPS]))
        self.pending: dict[int, PendingFault] = {}  # the faults that rows have yet to show
        self.left_out: dict[int, str] = dict.fromkeys(plan.abandoned, ABANDONED)
        self.since = point.word
        self.log_ends: dict[int, int] = {}  # where the logs go on

    def run(self) -> dict[int, str]:
        """Returns why, for each env that it could not bring there."""
        shard, handles = self._shard, dict(enumerate(self._shard.envs.handles))
        built = {i: x for i, x in handles.items() if x and i not in self.left_out}
        if self._steps or self._commands:

            def play(envs: set[int], marker: memoryview) -> None:
                self._repeat(built.keys() - envs | self.left_out.keys(), marker)

            self.left_out |= refusals(built, shard.options, shard.context.beat, play)

        def blame_restoring(mark: int) -> None:
            if mark < IDLE_MARK:
                shard.marker[0] = _RESTORE_MARK | mark & 0xFFFF_FFFF

        lost: dict[int, str] = {}
        starts = {x: file.offset for x, file in self._point.files.items() if file.is_log}
        with Mute(starts, opened=shard.options.state_by != "replay") as mute:
            try:
                if len(self.left_out) < len(handles):
                    again, rows = self._repeat(set(self.left_out), hooked_marker(blame_restoring))
                    lost, self.pending = self._compare(again, rows), again.pending
            except NotRestored as error:
                lost = dict.fromkeys(range(shard.size), str(error))
        self.log_ends, shard.marker[0] = mute.ends, IDLE_MARK
        return self.left_out | {i: x for i, x in lost.items() if i not in self.left_out}

    def calls_to(self, i: int, since: int) -> list[Call]:
        """Lists the learner's calls after command ``since`` that may have changed env ``i``."""
        requests = (x for x in self._commands if x.word & OPERATION_BITS == CALL and x.word > since)
        calls = (pickle.loads(x.request).get(i) for x in requests)
        return [call for call in calls if call and call.recorded and call.name != "render"]

    def _repeat(self, left_out: set[int], marker: memoryview) -> tuple[Shard, Rows]:
        """Returns the shard's double, and its last rows."""
        real, point, commands = self._shard, self._point, deque(self._commands)
        answers = defaultdict[int, deque[bool]](deque)
        for env, retire in self._answers:
            answers[env].append(retire)

        def record_fault(fault: Fault) -> bool:
            """It was reported the first time. If it is new, the env stops here, and so differs."""
            return not answers[fault.index] or answers[fault.index].popleft()

        passed_over = np.isin(range(real.size), list(left_out))
        fields = point.fields | {
            "phase": np.where(passed_over, Phase.RETIRED, point.fields["phase"])
        }
        again = double_of(real, fields, point.totals, marker, record_fault)
        again.pending = {i: fault for i, fault in real.pending.items() if i not in left_out}
        deadline, slot = Deadline(real.options.restore_timeout, real.context.beat), point.word & 1
        while True:
            deadline.check()
            rows = again.episodes.committed[slot]
            word, parts = STEP | 1 - slot, {}
            if commands and commands[0].steps_before == rows.totals[Total.STEPS]:
                word, _, request = commands.popleft()
                parts = {key: x for key, x in pickle.loads(request).items() if key not in left_out}
            elif rows.totals[Total.STEPS] >= self._steps.stop:
                return again, rows
            slot, operation = word & 1, word & OPERATION_BITS
            if operation in (STEP, STEP_SOME):
                real.journal.copy_actions(rows, again.actions)
            if operation != CALL:
                again.carry_out(word, parts)
            elif parts:
                again.call(rows, parts, word)

    def _compare(self, again: Shard, rows: Rows) -> dict[int, str]:
        real, truth, steps = self._shard, self._truth, self._steps
        names = shown_fields(real.layout, Lifetime.DECISION, Lifetime.STEP, Lifetime.EPISODE)
        lost = differences(rows, truth, names, range(real.size))
        first, last = steps.start - self._point.fields["held"], steps.stop - truth.held - 1
        rings = zip(again.journal.shown, real.journal.shown, strict=True) if steps else ()
        for (name, new), (_, old) in rings:
            envs = np.flatnonzero((first <= last)[: new.shape[1]])[:, None]
            places = np.minimum(first[envs] + np.arange(len(steps)), last[envs])
            if len(envs):
                entries = places % real.journal.entries
                differ = differing(new[entries, envs], old[entries, envs])
                lost |= dict.fromkeys(envs[differ, 0].tolist(), diverged(name))
        return lost


def _entries(log: int) -> Iterator[Command | Answer]:
    # The last one may be cut off.
    with system.read_from_start(log) as file, contextlib.suppress(EOFError, pickle.PickleError):
        while True:
            yield pickle.load(file)
