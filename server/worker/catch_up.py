"""A standby's way from its fork to the dead worker's last commit.

It carries out the same commands by the same code, into memory of its own, and then compares all
that they showed with the journal and the committed rows.
"""

import pickle
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np

from envloom.server.instances.muting import Mute
from envloom.server.instances.side_effects import OpenFiles, rewind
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
from envloom.shared.memory.control import CALL, IDLE_MARK, OPERATION_BITS, STEP, STEP_SOME, Stage
from envloom.shared.memory.fields import Lifetime, Phase, Total, Values
from envloom.shared.protocol.messages import Fault, PendingFault, RecoveryPlan


class ForkPoint(NamedTuple):
    """What a standby must know of the moment of its fork, besides what its memory holds."""

    slot: int
    fields: dict[str, Values]
    totals: list[float]
    files: OpenFiles
    log: int  # a descriptor: the worker appends a `Command` or an `Answer` as a pickle


class Command(NamedTuple):
    """Any but a step, which the journal has."""

    word: int
    steps_before: int
    request: bytes


class Answer(NamedTuple):
    """The coordinator's, to a fault."""

    env: int
    retire: bool


class _Restoring:
    """Stands in for the marker, so that a death on the way is blamed on restoring."""

    def __init__(self, marker: memoryview) -> None:
        self._marker, self._last = marker, IDLE_MARK

    def __getitem__(self, _: int) -> int:
        return self._last

    def __setitem__(self, _: int, mark: int) -> None:
        self._last = mark
        if mark < IDLE_MARK:
            self._marker[0] = _RESTORE_MARK | mark & 0xFFFF_FFFF


_RESTORE_MARK = Stage.RESTORE.mark()


class Unmuting:
    """Stands in for the marker in a command that a dead worker had begun. What the envs write up
    to the point that it had reached, they have written already.
    """

    def __init__(self, marker: memoryview, reached: int) -> None:
        self._marker, self._reached, self.mute = marker, reached, Mute({})

    def __getitem__(self, _: int) -> int:
        return self._marker[0]

    def __setitem__(self, _: int, mark: int) -> None:
        self._marker[0] = mark
        if self._reached < mark < Stage.BUILD.mark():
            self.mute.end()


def catch_up(
    shard: Shard, point: ForkPoint, done: int, plan: RecoveryPlan
) -> tuple[dict[int, PendingFault], dict[int, str]]:
    """Bring the envs of ``shard`` to command ``done``. Returns the faults that were pending by
    then, and why each lost env is.
    """
    commands, answers = [], defaultdict[int, deque[bool]](deque)
    for entry in _entries(point.log):
        if isinstance(entry, Answer):
            answers[entry.env].append(entry.retire)
        elif entry.word <= done:
            commands.append(entry)

    def record_fault(fault: Fault) -> bool:
        """It was reported the first time. If it is new, the comparison finds it."""
        return bool(answers[fault.index]) and answers[fault.index].popleft()

    abandoned = np.isin(range(shard.size), list(plan.abandoned))
    phases = np.where(abandoned, Phase.RETIRED, point.fields["phase"])  # so they are passed over
    marker = cast(memoryview, _Restoring(shard.marker))
    again = double_of(shard, point.fields | {"phase": phases}, point.totals, marker, record_fault)
    again.pending = {i: fault for i, fault in shard.pending.items() if i not in plan.abandoned}

    truth = shard.episodes.committed[done & 1]
    steps = range(int(point.totals[Total.STEPS]), int(truth.totals[Total.STEPS]))
    rewind(point.files)
    mute = Mute(point.files.ends)
    try:
        rows = _carry_out(again, shard, point.slot, steps, deque(commands), plan.abandoned)
        lost = _compare(again, shard, rows, truth, steps, point.fields["held"])
    except NotRestored as error:
        lost = dict.fromkeys(range(shard.size), str(error))
    finally:
        mute.end()
        shard.marker[0] = IDLE_MARK
    return again.pending, lost | dict.fromkeys(plan.abandoned, ABANDONED)


def _entries(log: int) -> Iterator[Command | Answer]:
    with system.read_from_start(log) as file:
        try:
            while True:
                yield pickle.load(file)
        except (EOFError, pickle.UnpicklingError):  # the last one may be cut off
            return


def _carry_out(
    again: Shard, real: Shard, slot: int, steps: range, commands: deque[Command], left_out: set[int]
) -> Rows:
    deadline = Deadline(real.options.restore_timeout, real.context.beat)
    while True:
        deadline.check()
        rows = again.episodes.committed[slot]
        word, parts = STEP | 1 - slot, {}
        if commands and commands[0].steps_before == rows.totals[Total.STEPS]:
            word, _, request = commands.popleft()
            parts = {key: x for key, x in pickle.loads(request).items() if key not in left_out}
        elif rows.totals[Total.STEPS] >= steps.stop:
            return rows
        slot, operation = word & 1, word & OPERATION_BITS
        if operation in (STEP, STEP_SOME):
            real.journal.copy_actions(rows, again.actions)
        if operation != CALL:
            again.carry_out(word, parts)
        elif parts:
            again.call(rows, parts, word)


def _compare(
    again: Shard, real: Shard, rows: Rows, truth: Rows, steps: range, held: np.ndarray
) -> dict[int, str]:
    names = shown_fields(real.layout, Lifetime.DECISION, Lifetime.STEP, Lifetime.EPISODE)
    lost = differences(rows, truth, names, range(real.size))
    first, last = steps.start - held, steps.stop - truth.held - 1
    for (name, new), (_, old) in (
        zip(again.journal.shown, real.journal.shown, strict=True) if steps else ()
    ):
        envs = np.flatnonzero((first <= last)[: new.shape[1]])[:, None]
        entries = np.minimum(first[envs] + np.arange(len(steps)), last[envs]) % real.journal.entries
        if len(envs):
            differ = differing(new[entries, envs], old[entries, envs])
            lost |= dict.fromkeys(envs[differ, 0].tolist(), diverged(name))
    return lost
