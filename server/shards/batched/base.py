"""What shards of one natively batched simulator share.

Their book-keeping is done on whole fields. One call steps every env, so a fault in it cannot be
pinned on one: it costs the whole shard its episodes, and is one panic, of the shard's first env.
"""

import abc
import math
import pickle
from typing import Any, cast

import numpy as np

from envloom.server.instances.live_envs import LiveEnvs, apply_calls
from envloom.server.instances.muting import Constructing, Mute
from envloom.server.shards.base import (
    LOSS,
    Answers,
    Shard,
    ShardContext,
    crashed_envs,
    died_in_call,
    event_of,
    failed_reply,
    reply_with,
    saved_row,
)
from envloom.server.shards.restore import (
    ABANDONED,
    Deadline,
    NotRestored,
    diverged,
    why_not_restored,
)
from envloom.server.slots.journal import History
from envloom.server.slots.reward_vectors import sums_of
from envloom.server.slots.rows import Rows
from envloom.server.slots.transitions import Event
from envloom.shared.faults.call_log import as_settings
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.faults.status import Status
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import IDLE_MARK, WHOLE_SHARD, Call, Stage, Start
from envloom.shared.memory.fields import Phase, Total
from envloom.shared.protocol.messages import Farewell, PendingFault, Recovery, RecoveryPlan
from envloom.shared.saving.saved_env import SavedEnv


class ShardFault(Exception):
    """The simulator as a whole has failed, and the coordinator has been told."""

    def __init__(self, fault: PendingFault, culprits: np.ndarray | None = None) -> None:
        self.fault, self.culprits = fault, culprits  # a mask, if only some rows are to blame


class BatchedShard(Shard):
    batched = True

    def __init__(self, context: ShardContext, envs: LiveEnvs, buffers: Buffers) -> None:
        super().__init__(context, envs, buffers)
        self.all = np.arange(self.size)
        self._deadline = Deadline(math.inf, context.beat)
        self._outcomes: tuple[np.ndarray, np.ndarray] | None = None  # while it is being rebuilt

    @abc.abstractmethod
    def advance(self, before: Rows, out: Rows) -> None:
        """Step the simulator into ``out``, autoresets included. May raise ShardFault."""

    @abc.abstractmethod
    def begin(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        """Reset some envs, whose rows already number the new episodes."""

    @abc.abstractmethod
    def note_seeds(self, out: Rows, starts: dict[int, Start]) -> list[int | None]:
        """Put each env's seed in its row, before any fault of the reset can need it."""

    @abc.abstractmethod
    def restore(self, history: History, out: Rows | None) -> list[np.ndarray]:
        """Bring the simulator through a journal's history, and return its observations."""

    @abc.abstractmethod
    def answer(self, call: Call) -> list[Any]:
        """A result for each env."""

    @abc.abstractmethod
    def bring_to(self, before: Rows, out: Rows, saved: dict[int, SavedEnv]) -> None:
        """Give the simulator all its envs' states, and the journal the way to them."""

    def load(self, before: Rows, out: Rows, saved: dict[int, SavedEnv]) -> list[int]:
        fault = self.pending.pop(WHOLE_SHARD, None)
        if not (fault and fault.row):  # else a worker has died over it
            self.marker[0] = Stage.RESET.mark(WHOLE_SHARD)
            try:
                handle, calls = self.envs.for_reset(0), saved[0].calls
                if calls != as_settings(self.envs.log.of(0, 1 << 62)):
                    apply_calls(handle, calls)
                self.bring_to(before, out, saved)
                self.envs.calls[0], self.marker[0] = list(calls), IDLE_MARK
                self.envs.crashed |= {0} if saved[0].crashed else set()
                return list(saved)
            except BaseException as error:
                fault = self.record_fault(WHOLE_SHARD, Status.RESET_ERROR, Stage.RESET, error)
        again = self.episodes.apply_each(
            before, out, self.all, Event.RESET_FAILED, fault.code, retire=fault.retire
        )
        self.restart(before, out, dict.fromkeys(again.tolist(), Start()))
        return []

    def require_rows(self, leaves: list[np.ndarray], out: Rows) -> None:
        """The simulator shows these observations, which must be those of the rows."""
        playing = np.flatnonzero(out.phases <= Phase.FRESH)
        for new, old in zip(leaves, out.obs, strict=True):
            if new[playing].astype(old.dtype).tobytes() != old[playing].tobytes():
                raise NotRestored(diverged("obs"))

    def fault(self, code: Status, stage: Stage, error: BaseException) -> ShardFault:
        culprits = getattr(error, "bad_rows", None)
        return ShardFault(self.record_fault(WHOLE_SHARD, code, stage, error), culprits)

    def step(self, before: Rows, out: Rows) -> None:
        self.open_step(before, out)
        try:
            fault = self.pending.get(WHOLE_SHARD)
            if fault and fault.row is None:
                raise ShardFault(fault)
            if fault and before.phase[0] != Phase.BROKEN:
                # It died in an autoreset. The saved row has the codes of the fault before, if any.
                codes = saved_row(fault)["statuses"]
                guilty = codes != Status.COLLATERAL
                code = Status(codes[guilty.argmax()]) if codes.all() else fault.code
                raise ShardFault(PendingFault(code, Stage.STEP), guilty)
            self.advance(before, out)
        except ShardFault as failure:
            self._lose_all(before, out, failure.fault, failure.culprits)
        self.marker[0] = IDLE_MARK

    def _lose_all(
        self, before: Rows, out: Rows, fault: PendingFault, culprits: np.ndarray | None
    ) -> None:
        self.open_step(before, out)  # again, to undo a half-made step
        self.pending = {i: x for i, x in self.pending.items() if x.row}  # for `_attempt`
        out.repeat_decision(before, self.all)
        guilty = np.ones(self.size, bool) if culprits is None else culprits
        due = [
            self.episodes.apply_each(
                before, out, self.all[rows], event_of(shown), shown.code, retire=fault.retire
            )
            for rows, shown in ((guilty, fault), (~guilty, LOSS))
        ]
        # A failed simulator is reset as a whole, so all its envs wait for the last of them.
        alive = np.flatnonzero(out.phases != Phase.RETIRED).tolist()
        if sum(map(len, due)) == len(alive):
            self.restart(before, out, dict.fromkeys(alive, Start()))

    def restart(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        """After a fault in a reset, every env is reset."""
        first = min(starts, default=0)  # which is in every attempt
        while starts:
            rows = np.array(list(starts))
            self.episodes.number(out, rows)
            try:
                self._attempt(before, out, rows, starts)
                break
            except ShardFault as failure:
                fault, culprits = failure.fault, failure.culprits
            if culprits is not None:
                self.episodes.apply_each(
                    before, out, rows[~culprits[rows]], Event.RESET_FAILED, Status.COLLATERAL
                )
            playing = np.setdiff1d(np.flatnonzero(out.phases <= Phase.FRESH), rows)
            self.episodes.apply_each(before, out, playing, Event.LOST, fault.code)
            alive = np.union1d(np.flatnonzero(out.phases != Phase.RETIRED), rows)
            again = self.episodes.apply_each(
                before,
                out,
                alive,
                self.reset_failure(before, out, first),
                fault.code,
                retire=fault.retire,
            )
            if fault.row:  # a row shows its first fault in a command
                codes = saved_row(fault)["statuses"]
                np.copyto(out.fields["engine_status"], codes, where=codes != Status.OK)
            starts = dict.fromkeys(again.tolist(), Start(options=starts[rows[0]].options))
        self.marker[0] = IDLE_MARK

    def _attempt(self, before: Rows, out: Rows, rows: np.ndarray, starts: dict[int, Start]) -> None:
        if fault := self.pending.pop(WHOLE_SHARD, None):
            if fault.row is not None:  # the worker before died in this very reset
                attempts = int(saved_row(fault)["episode_index"]) - out.episode_index[0]
                out.fields["episode_index"] += np.uint32(max(attempts, 0))
                self.episodes.load(out, slice(None), {"episode_seed": saved_row(fault)["seeds"]})
            if fault.row is not None or len(rows) < self.size:
                raise ShardFault(fault)
            if before.phase[0] != Phase.UNSTARTED:  # its random streams are not to be gone on from
                self.episodes.apply(before, out, rows, Phase.BROKEN, Event.RESET_ASKED, fault.code)
        resume = starts[rows[0]].resume
        history = pickle.loads(resume[0]) if resume else None
        if not resume:
            self.note_seeds(out, starts)
        self.marker[0] = Stage.RESET.mark(WHOLE_SHARD)
        try:
            self.envs.for_reset(0)
            if isinstance(history, dict):
                self.episodes.load(out, slice(None), history["book"])
                self.restore(cast(History, history), out)
            else:
                self.begin(before, out, starts)
                self.episodes.begin(out, rows)
        except ShardFault:
            raise
        except BaseException as error:
            raise self.fault(Status.RESET_ERROR, Stage.RESET, error) from None

    def rebuild(self, rows: Rows, plan: RecoveryPlan, recovery: Recovery) -> None:
        calls = plan.calls.get(0, [])
        age = rows.shard_age()
        since = [call for call in calls if call.episode == age]  # which no anchor holds yet
        self.envs.calls[0] = [call for call in calls if call.persistent and call not in since]
        self._deadline = Deadline(self.options.restore_timeout, self.context.beat)
        self.marker[0] = Stage.RESTORE.mark(WHOLE_SHARD)
        try:
            if plan.abandoned:
                raise NotRestored(ABANDONED)
            if plan.overflowed:
                raise NotRestored("it had more calls since its last step than the journal keeps")
            with Constructing():
                bare = self.envs[0].is_bare
                failed = WHOLE_SHARD in plan.pending or min(rows.phase) >= Phase.BROKEN
                with Mute():
                    if not (rows.phase[0] == Phase.UNSTARTED or (failed and bare)):
                        self._bring_to(rows, None if failed or since else plan.farewell)
                        self.envs.crashed |= {0} if crashed_envs(plan) else set()
                    apply_calls(self.envs[0], since)
        except BaseException as error:
            self.envs.discard(0)
            recovery.lost[0] = why_not_restored(error)
        self._deadline = Deadline(math.inf, self.context.beat)
        self._outcomes, self.marker[0] = None, IDLE_MARK

    def _bring_to(self, rows: Rows, farewell: Farewell | None) -> None:
        """By a replay, which is checked, unless that would leak again what was recycled."""
        last = farewell.states[0] if farewell and self.layout.spec.autoreset else None
        if last and farewell and rows.totals[Total.ANCHORED_AT] < farewell.earliest_replay:
            self.envs[0].reset(int(rows.episode_seed[0]), None)
            self.envs[0].load(last)
            return
        self.beat()
        history = self.journal.history(rows)
        self._outcomes = self.journal.outcomes(rows, max(history["steps"]))
        self.require_rows(self.restore(history, None), rows)

    def check_step(self, step: int, rewards: Any, ended: np.ndarray) -> None:
        """Hold a step of ``restore`` to what the journal has of it."""
        if self._outcomes is None:
            return
        then, (before, after) = self._outcomes[0][step + 1], self._outcomes[1][step : step + 2]
        rows = np.flatnonzero((before <= Phase.FRESH) & (after < Phase.BROKEN))
        if (sums_of(rewards)[rows] != then[rows]).any():
            raise NotRestored(diverged("rewards"))
        if (ended[rows] != np.isin(after[rows], (Phase.FRESH, Phase.ENDED))).any():
            raise NotRestored(diverged("phase"))

    def beat(self) -> None:
        self._deadline.check()

    def call(self, rows: Rows, calls: dict[int, Call], command: int) -> Answers:
        """The simulator is asked once, for all its envs."""
        call = next(iter(calls.values()))
        fault = self.pending.get(WHOLE_SHARD)
        if fault and fault.command == command:
            return [died_in_call(call, fault)] * len(calls), []
        if len(set(calls.values())) > 1 or (call.recorded and len(calls) < self.size):
            refusal = ValueError("a batched env takes one call for all the envs of its shard")
            return [failed_reply(refusal)] * len(calls), []
        self.marker[0] = Stage.CALL.mark(WHOLE_SHARD)
        try:
            results = self.answer(call)
        except BaseException as error:
            return [failed_reply(error)] * len(calls), []
        finally:
            self.marker[0] = IDLE_MARK
        recorded = []
        if self.envs[0].acts(call):
            place = rows.shard_age(), int(rows.totals[Total.STEPS])
            persists = call.persists(
                returned_none=results[0] is None or self.envs[0].call_left_a_trace
            )
            recorded = [(0, RecordedCall(*place, call.kind, call.name, call.payload, persists))]
            self.envs.note_call(*recorded[0])
        return [reply_with(call, results[i]) for i in calls], recorded
