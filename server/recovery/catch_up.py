"""Carries out again what a dead worker had carried out, by the same code.

A standby catches up from its fork to the last commit, into memory of its own, and compares all
that the commands show with the journal and the committed rows. The command in flight is rehearsed
in the same way, as far as it had got.
"""

import contextlib
import os
import pickle
import signal
from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from envloom.server.instances.muting import Mute
from envloom.server.instances.player import Deadline, NotRestored, diverged
from envloom.server.recovery import loading
from envloom.server.recovery.held_files import HeldFile
from envloom.server.recovery.repeating import MAY_END, Lost, doubted, refusals
from envloom.server.shards.base import Shard
from envloom.server.shards.doubles import differences, differing, double_of, shown_fields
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
    is_past,
    read_mark,
)
from envloom.shared.memory.fields import Lifetime, Phase, Total, Values
from envloom.shared.protocol.messages import Fault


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


class _HookedMarker(list[int]):
    hook: Callable[[int], None]

    def __setitem__(self, _: int, mark: int) -> None:  # type: ignore[override]
        super().__setitem__(0, mark)
        self.hook(mark)


def hooked_marker(hook: Callable[[int], None]) -> memoryview:
    """Returns a stand-in for a marker, which passes each mark to ``hook``."""
    marker = _HookedMarker([IDLE_MARK])
    marker.hook = hook
    return cast(memoryview, marker)


class CatchUp:
    """This is the way from ``point`` through some commands, and plain steps up to ``last_step``."""

    def __init__(
        self, shard: Shard, point: ForkPoint, entries: list[Command | Answer], last_step: float
    ) -> None:
        self._shard, self._point = shard, point
        self._answers = [x for x in entries if isinstance(x, Answer)]
        self._commands = [x for x in entries if isinstance(x, Command)]
        self._steps = range(int(point.totals[Total.STEPS]), int(last_step))
        self.log_ends: dict[int, int] = {}  # where the logs go on

    def refusals(self, left_out: set[int]) -> Lost:
        """Says why, for each other env that must be left out."""

        def play(refused: set[int], marker: memoryview) -> None:
            self.repeat(left_out | refused, marker)

        built = {i for i, handle in enumerate(self._shard.envs.handles) if handle} - left_out
        is_behind = self._steps or self._commands
        return refusals(self._shard, doubted(self._shard, built), play) if is_behind else {}

    def run(self, truth: Rows, left_out: set[int]) -> Lost:
        """Brings the other envs to the committed rows. Returns those that it could not."""
        shard, lost, pending = self._shard, Lost(), {}

        def blame_restoring(mark: int) -> None:
            if mark < IDLE_MARK:
                shard.marker[0] = Stage.RESTORE.mark(mark & 0xFFFF_FFFF)

        starts = {x: file.offset for x, file in self._point.files.items() if file.is_log}
        with Mute(starts, opened=shard.options.state_by != "replay") as mute:
            try:
                if len(left_out) < len(shard.envs.handles):
                    again, rows = self.repeat(left_out, hooked_marker(blame_restoring))
                    lost, pending = self._compare(again, rows, truth), again.pending
            except NotRestored as error:
                lost = dict.fromkeys(range(shard.size), str(error))
        self.log_ends, shard.pending, shard.marker[0] = mute.ends, pending, IDLE_MARK
        return {shard.mates(i).start: why for i, why in lost.items()}

    def calls_to(self, i: int, since: int) -> list[Call]:
        """Lists the learner's calls after command ``since`` that may have changed env ``i``."""
        requests = (x for x in self._commands if x.word & OPERATION_BITS == CALL and x.word > since)
        calls = (pickle.loads(x.request).get(i) for x in requests)
        return [call for call in calls if call and call.recorded and call.name != "render"]

    def repeat(self, left_out: set[int], marker: memoryview) -> tuple[Shard, Rows]:
        """Carries out the commands on the shard's double. Returns that, and its last rows."""
        real, point, commands = self._shard, self._point, deque(self._commands)
        answers = defaultdict[int, deque[bool]](deque)
        for env, retire in self._answers:
            answers[env].append(retire)

        def record_fault(fault: Fault) -> bool:
            """It was reported the first time. If it is new, the env stops here, and so differs."""
            return not answers[fault.index] or answers[fault.index].popleft()

        passed_over = np.isin(range(real.size), list(left_out))
        phases = np.where(passed_over, Phase.RETIRED, point.fields["phase"])
        again = double_of(
            real, point.fields | {"phase": phases}, point.totals, marker, record_fault
        )
        again.pending = {i: fault for i, fault in real.pending.items() if i not in left_out}
        deadline, slot = Deadline(real.context.beat, real.options.restore_timeout), point.word & 1
        while True:
            rows = again.episodes.committed[slot]
            word, parts = STEP | 1 - slot, {}
            if commands and commands[0].steps_before == rows.totals[Total.STEPS]:
                word, _, request = commands.popleft()
                parts = {key: x for key, x in pickle.loads(request).items() if key not in left_out}
            elif rows.totals[Total.STEPS] >= self._steps.stop:
                return again, rows
            deadline.check()
            slot, operation = word & 1, word & OPERATION_BITS
            if operation in (STEP, STEP_SOME):
                real.journal.copy_actions(rows, again.actions)
            if operation != CALL:
                loading.carry_out(again, word, parts)
            elif parts:
                again.call(rows, parts, word)

    def _compare(self, again: Shard, rows: Rows, truth: Rows) -> Lost:
        real, steps = self._shard, self._steps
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


def entries_until(point: ForkPoint, done: int) -> list[Command | Answer] | None:
    """Reads a standby's log up to command ``done``. Returns None if it has been left behind."""
    entries, cut_off = [], contextlib.suppress(EOFError, pickle.PickleError)
    with system.read_from_start(point.log) as file, cut_off:
        while entry := pickle.load(file):
            entries += [entry] * (isinstance(entry, Answer) or entry.word <= done)
        return None
    return entries


def refusals_in_flight(shard: Shard, word: int, request: bytes, reached: int, lost: Lost) -> Lost:
    """Says why, for each env that must not take the step of command ``word`` a second time.

    Some calls may never have ended: the last env's, if the worker died with its template, and
    a reset that follows one that failed. If such a call hangs or crashes before it has any
    effect, it is left to do so for real.
    """
    if word & OPERATION_BITS not in (STEP, STEP_SOME):
        return {}
    rows, everyone = shard.episodes.committed[1 - (word & 1)], range(len(shard.envs.handles))
    faulted = [i for i, fault in shard.pending.items() if fault.row is None]
    envs = {i for i in everyone if i <= reached and shard.envs.handles[i]}
    envs -= {shard.mates(i).start for i in (*faulted, *lost)}
    point = ForkPoint(rows.slot, rows.fields, list(rows.totals), {}, -1)
    request = request if word & OPERATION_BITS == STEP_SOME else pickle.dumps({})
    way = CatchUp(shard, point, [Command(word, int(rows.totals[Total.STEPS]), request)], 0)
    timeouts = {Stage.STEP: shard.options.step_timeout, Stage.RESET: shard.options.reset_timeout}

    def play(refused: set[int], marker: memoryview) -> None:
        def follow(mark: int) -> None:
            (stage, i), ends = read_mark(mark), is_past(mark, reached)
            is_retried = stage == Stage.RESET and i in shard.pending
            is_untried = stage in timeouts and (is_retried or is_past(mark, reached - 1))
            signal.setitimer(signal.ITIMER_REAL, (timeouts[stage] or 0) if is_untried else 0)
            marker[0] = MAY_END | i if ends or is_untried else mark
            if ends:  # an exception would be taken for the env's
                os._exit(0)

        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        way.repeat(set(everyone) - envs | refused, hooked_marker(follow))

    return refusals(shard, doubted(shard, envs), play)


def mute_until(shard: Shard, reached: int, log_ends: dict[int, int]) -> Mute:
    """Mutes the logs until the shard's marker has passed ``reached``."""
    marker, mute = shard.marker, Mute(log_ends, opened=shard.options.state_by != "replay")

    def follow(mark: int) -> None:
        marker[0] = mark
        if is_past(mark, reached):
            mute.end()

    shard.marker = hooked_marker(follow)
    return mute
