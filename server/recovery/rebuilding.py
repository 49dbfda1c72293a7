"""Builds a shard's envs again in a worker that had no standby, and brings them to their rows.

Each is played from its recording: the journal's, or the one that a recycled worker left. An env
that cannot be, or may not be, keeps its wrappers and its settings, and loses its episode.
"""

import contextlib
from collections import Counter

from envloom.server.instances.live_envs import apply_calls
from envloom.server.instances.muting import Constructing, Mute
from envloom.server.recovery.repeating import refusals
from envloom.server.recovery.states import what_it_lacks
from envloom.server.shards.base import Shard
from envloom.server.shards.restore import ABANDONED, Deadline, NotRestored
from envloom.server.slots.rows import Rows
from envloom.shared.faults.call_log import MAX_REPEATS
from envloom.shared.faults.episode import NotRecorded
from envloom.shared.faults.status import Status
from envloom.shared.memory.control import IDLE_MARK, WHOLE_SHARD, Stage
from envloom.shared.memory.fields import Phase
from envloom.shared.protocol.messages import Recovery, RecoveryPlan
from envloom.shared.saving.saved_env import SavedEnv
from envloom.shared.state.env_state import Reason
from envloom.shared.state.recording import Recording


class Rebuild:
    """This is one such recovery. An index is a simulator's: a single env's, or 0 for a batch."""

    def __init__(self, shard: Shard, rows: Rows, plan: RecoveryPlan) -> None:
        self._shard, self._rows, self._plan, self._recovery = shard, rows, plan, Recovery()
        self._left = {i: SavedEnv.unpack(x) for i, x in enumerate(plan.last_states) if x}
        self._recordings: dict[int, dict[int, Recording]] = {}

    def run(self) -> Recovery:
        shard, lost = self._shard, self._recovery.lost
        with Constructing():
            for i in range(len(shard.envs.handles)):
                self._build(i)
        shard.envs.log = self._plan.calls  # not before, since the recordings have the settings
        handles = {i: handle for i, handle in enumerate(shard.envs.handles) if handle}
        for i in handles:
            try:
                if self._has_something_to_lose(i):
                    self._recordings[i] = self._record(i)
            except NotRecorded as error:
                lost[i] = str(error)
        stepping = {i: handles[i] for i, each in self._recordings.items() if each[i].moves}
        lost |= refusals(stepping, shard.options, shard.context.beat, self._play)
        played = self._recordings.keys() - lost.keys()
        with contextlib.nullcontext() if shard.options.state_by == "replay" else Mute():
            lost |= self._play(played, shard.marker)
            for i in handles.keys() - played:
                self._keep_what_is_left(i)
        shard.marker[0] = IDLE_MARK
        return self._recovery

    def _build(self, i: int) -> None:
        shard = self._shard
        shard.marker[0] = Stage.BUILD.mark(shard.blamed(i))
        is_gone = shard.options.on_fault == "retire" and self._is_all(i, Phase.RETIRED)
        try:
            if shard.blamed(i) in self._plan.abandoned or i in self._plan.abandoned:
                self._recovery.lost[i] = ABANDONED
            elif not is_gone:
                shard.envs[i]
        except BaseException as error:  # its next reset tries again, and reports that
            self._recovery.lost[i] = f"its constructor raised {type(error).__name__}"

    def _is_all(self, i: int, *phases: Phase) -> bool:
        return all(self._rows.phase[mate] in phases for mate in self._shard.mates(i))

    def _has_something_to_lose(self, i: int) -> bool:
        """Tells whether the env has more than a new one with the recorded settings would."""
        shard, plan, blamed = self._shard, self._plan, self._shard.blamed(i)
        if self._is_all(i, Phase.UNSTARTED):
            return False
        is_reset_whole = blamed == WHOLE_SHARD and (
            blamed in plan.pending or self._is_all(i, Phase.BROKEN, Phase.RETIRED)
        )
        repeats = Counter(call.name for call in plan.calls.settings(i))
        has_all_calls = max(repeats.values(), default=0) < MAX_REPEATS
        is_plain = shard.envs[i].is_bare and not shard.envs[i].takes_snapshots and has_all_calls
        return not (is_plain and (i in plan.crashed or is_reset_whole))

    def _record(self, i: int) -> dict[int, Recording]:
        shard, handle = self._shard, self._shard.envs[i]
        if i in self._left:
            if self._left[i].not_whole:
                raise NotRecorded(self._left[i].not_whole)
            if self._left[i].pending == Status.COLLATERAL:
                raise NotRecorded("it had been lost before its worker was recycled")
            found = {k: self._left[k].unpickle_recording() for k in shard.mates(i)}
            state = found[i].state
            left_behind = [x for x in (state.losses() if state else ()) if x.reason is Reason.GROWN]
            self._recovery.remarks += [
                f"a recycled env goes on without this: {x}" for x in left_behind
            ]
            return found
        found = shard.journalled(self._rows, i)
        recording = found[i]
        is_vouched = shard.options.repeatable
        if recording.state and is_vouched and shard.options.state_by == "auto":
            # No rehearsal will try it, so the core keeps the handles that it has made.
            recording = recording.but(state=recording.state.only_changes())
        if lacked := what_it_lacks(recording, handle, is_vouched=is_vouched):
            raise NotRecorded(f"its state was not captured whole: {lacked}")
        return found | {i: recording}

    def _play(self, envs: set[int], marker: memoryview) -> dict[int, str]:
        """Plays these, in a rehearsal or for good. Returns why, for each that is lost."""
        shard, lost = self._shard, {}
        deadline = Deadline(shard.options.restore_timeout, shard.context.beat)
        for i in sorted(envs):
            marker[0] = Stage.RESTORE.mark(shard.blamed(i))
            try:
                shard.play(self._rows, self._recordings[i], deadline)
            except BaseException as error:
                is_ours = isinstance(error, NotRestored)
                lost[i] = str(error) if is_ours else f"its replay raised {type(error).__name__}"
            if i in lost or i in self._plan.crashed:
                shard.envs.crashed.add(i)
        marker[0] = IDLE_MARK
        return lost

    def _keep_what_is_left(self, i: int) -> None:
        """Gives an env that begins anew its settings, and its wrappers' last captured state."""
        shard, handle, episode = self._shard, self._shard.envs[i], self._rows.episode_index[i]
        shard.marker[0] = Stage.RESTORE.mark(shard.blamed(i))
        settings, origin = [x for x in self._plan.calls.of(i, -1) if x.persistent], None
        if i in self._left:
            origin, episode = self._left[i].unpickle_recording(), 1 << 62
        elif journalled := shard.journal.origin(self._rows, i)[0]:
            origin, episode = journalled.recording, journalled.recording.episode
        apply_calls(handle, [call for call in settings if call.episode < episode])
        if origin and origin.state:
            with contextlib.suppress(Exception):
                handle.load(origin.state, core=False)
        apply_calls(handle, [call for call in settings if call.episode >= episode])


def go_on(shard: Shard, rows: Rows, plan: RecoveryPlan, recovery: Recovery) -> None:
    """Ends a recovery of either kind: it has the lost envs' rows say so, and counts the rest."""
    shard.pending |= plan.pending
    shard.envs.log = plan.calls
    lost = {mate: why for i, why in recovery.lost.items() for mate in shard.mates(i)}
    recovery.lost = {i: why for i, why in lost.items() if rows.phase[i] != Phase.UNSTARTED}
    recovery.collateral = shard.lose(rows, recovery.lost)
    crashed = {mate for i in plan.crashed for mate in shard.mates(i)}
    recovery.restored = shard.size - len(crashed.union(recovery.lost))
    shard.take_stock(rows)
