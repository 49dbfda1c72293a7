"""Brings new envs to their rows, in a worker that has no standby to catch up.

It builds them, unless it is the standby that was forked right after their constructors. Each is
played from its recording: the journal's, or the one that a recycled worker left. An env that cannot
be, or may not be, keeps its wrappers and its settings, and loses its episode.
"""

import contextlib
from collections import Counter

from envloom.server.instances.muting import Constructing, Mute
from envloom.server.instances.player import Deadline, NotRestored
from envloom.server.recovery.lost_envs import kept_state, load_kept
from envloom.server.recovery.plan import RecoveryPlan
from envloom.server.recovery.repeating import Lost, doubted, refusals
from envloom.server.recovery.states import what_it_lacks
from envloom.server.shards.base import Shard
from envloom.server.slots.rows import Rows
from envloom.shared.faults.call_log import MAX_REPEATS
from envloom.shared.faults.episode import NotRecorded
from envloom.shared.faults.status import Status
from envloom.shared.memory.control import IDLE_MARK, WHOLE_SHARD, Stage
from envloom.shared.memory.fields import Phase
from envloom.shared.protocol.messages import Recovery
from envloom.shared.saving.saved_env import SavedEnv
from envloom.shared.state.env_state import Reason
from envloom.shared.state.recording import Recording

ABANDONED = "a worker died or hung over rebuilding it"


class Rebuild:
    """This is one such recovery. An index is a simulator's: a single env's, or 0 for a batch."""

    def __init__(self, shard: Shard, rows: Rows, plan: RecoveryPlan) -> None:
        self._shard, self._rows, self._plan, self._recovery = shard, rows, plan, Recovery()
        self._left = {i: SavedEnv.unpack(x) for i, x in enumerate(plan.last_states) if x}
        self._recordings: dict[int, dict[int, Recording]] = {}

    def run(self) -> Recovery:
        """Builds and plays the envs, and says which are lost."""
        shard, plan, lost = self._shard, self._plan, self._recovery.lost
        with Constructing():
            for i in range(len(shard.envs.handles)):
                self._build(i)
        shard.envs.log = plan.calls  # not before, since the recordings have the settings
        built = {i for i, handle in enumerate(shard.envs.handles) if handle}
        for i in filter(self._has_something_to_lose, built):
            try:
                self._recordings[i] = self._record(i)
            except NotRecorded as error:
                lost[i] = str(error)
        stepping = [i for i, each in self._recordings.items() if each[i].moves]
        lost |= refusals(shard, doubted(shard, stepping), self._play)
        unplayed = built - (self._recordings.keys() - lost.keys())
        with contextlib.nullcontext() if shard.options.state_by == "replay" else Mute():
            lost |= self._play(unplayed, shard.marker)
            for i in unplayed:
                self._keep_what_is_left(i)
        for i in () if self._left else lost:
            if (kept := kept_state(shard, i)) and kept.episode == self._rows.episode_index[i]:
                load_kept(shard, i, kept, core=False)
        shard.marker[0] = IDLE_MARK
        return self._recovery

    def _build(self, i: int) -> None:
        shard = self._shard
        shard.marker[0] = Stage.BUILD.mark(shard.blamed(i))
        is_gone = shard.options.on_fault == "retire" and self._is_all(i, Phase.RETIRED)
        try:
            if self._plan[i].is_abandoned:
                shard.envs.handles[i], self._recovery.lost[i] = None, ABANDONED
            elif not is_gone:
                shard.envs[i]
        except BaseException as error:  # its next reset tries again, and reports that
            self._recovery.lost[i] = f"its constructor raised {type(error).__name__}"

    def _is_all(self, i: int, *phases: Phase) -> bool:
        return all(self._rows.phase[mate] in phases for mate in self._shard.mates(i))

    def _has_something_to_lose(self, i: int) -> bool:
        """Tells whether the env has more than a new one with the recorded settings would."""
        shard, plan = self._shard, self._plan
        if self._is_all(i, Phase.UNSTARTED):
            return False
        is_reset_whole = shard.blamed(i) == WHOLE_SHARD and (
            WHOLE_SHARD in plan.pending or self._is_all(i, Phase.BROKEN, Phase.RETIRED)
        )
        repeats = Counter(call.name for call in plan.calls.settings(i))
        has_all_calls = max(repeats.values(), default=0) < MAX_REPEATS
        is_plain = shard.envs[i].is_bare and not shard.envs[i].takes_snapshots and has_all_calls
        return not (is_plain and (plan[i].crashes or is_reset_whole))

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

    def _play(self, left_out: set[int], marker: memoryview) -> Lost:
        """Plays the others, in a rehearsal or for good. Returns why, for each that is lost."""
        shard, lost = self._shard, {}
        deadline = Deadline(shard.context.beat, shard.options.restore_timeout)
        for i in sorted(self._recordings.keys() - left_out):
            marker[0] = Stage.RESTORE.mark(shard.blamed(i))
            try:
                shard.play(self._rows, self._recordings[i], deadline)
            except BaseException as error:
                is_ours = isinstance(error, NotRestored)
                lost[i] = str(error) if is_ours else f"its replay raised {type(error).__name__}"
            shard.envs.cores[i].has_crashed = i in lost or bool(self._plan[i].crashes)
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
        handle.repeat([call for call in settings if call.episode < episode])
        if origin and origin.state:
            with contextlib.suppress(Exception):
                handle.load(origin.state, core=False)
        handle.repeat([call for call in settings if call.episode >= episode])
