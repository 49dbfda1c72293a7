"""What shards of one natively batched simulator share.

Their book-keeping is done on whole fields. One call steps every env, so a fault in it cannot be
pinned on one: it costs the whole shard its episodes, and is one panic, of the shard's first env.
"""

import abc
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from envloom.server.instances.live_envs import LiveEnvs
from envloom.server.shards.base import (
    LOSS,
    Answers,
    Shard,
    ShardContext,
    died_in_call,
    event_of,
    failed_reply,
    reply_with,
    saved_row,
)
from envloom.server.shards.restore import (
    Deadline,
    NotRestored,
    diverged,
)
from envloom.server.slots.rows import Rows
from envloom.server.slots.transitions import Event
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.faults.status import Status
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import IDLE_MARK, WHOLE_SHARD, Call, Stage, Start
from envloom.shared.memory.fields import Phase, Total
from envloom.shared.protocol.messages import PendingFault
from envloom.shared.state.recording import Recording, unpack


class ShardFault(Exception):
    """The simulator as a whole has failed, and the coordinator has been told."""

    def __init__(self, fault: PendingFault, culprits: np.ndarray | None = None) -> None:
        self.fault, self.culprits = fault, culprits  # a mask, if only some rows are to blame


class BatchedShard(Shard):
    batched = True

    def __init__(self, context: ShardContext, envs: LiveEnvs, buffers: Buffers) -> None:
        super().__init__(context, envs, buffers)
        self.all = np.arange(self.size)

    def mates(self, i: int) -> range:
        return range(self.size)

    def blamed(self, i: int) -> int:
        return WHOLE_SHARD

    def journalled(self, rows: Rows, i: int) -> dict[int, Recording]:
        calls = self.envs.log.to_replay(0, rows.shard_age())
        return {k: x.but(calls=calls) for k, x in enumerate(self.recordings.of_shard(rows))}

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
    def replay(self, rows: Rows, recordings: Mapping[int, Recording], deadline: Deadline) -> Any:
        """Plays the simulator through these. Returns what it then shows, if it has shown any."""

    @abc.abstractmethod
    def show(self, out: Rows, shown: Any) -> None:
        """Stores what ``replay`` returned."""

    @abc.abstractmethod
    def obs_in(self, shown: Any) -> list[np.ndarray]:
        """Returns the leaves of its observations."""

    @abc.abstractmethod
    def answer(self, call: Call) -> list[Any]:
        """A result for each env."""

    def play(self, rows: Rows, recordings: Mapping[int, Recording], deadline: Deadline) -> None:
        if (shown := self.replay(rows, recordings, deadline)) is not None:
            playing = np.flatnonzero(rows.phases <= Phase.FRESH)
            for new, old in zip(self.obs_in(shown), rows.obs, strict=True):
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
        recordings = dict(enumerate(unpack(resume[0]))) if resume else {}
        if not resume:
            self.note_seeds(out, starts)
        self.marker[0] = Stage.RESET.mark(WHOLE_SHARD)
        try:
            self.envs.for_reset(0)
            if recordings and recordings[0].shard_rows:
                self.episodes.load(out, slice(None), recordings[0].shard_rows)
                shown = self.replay(out, recordings, Deadline(math.inf, self.context.beat))
                if shown is not None:
                    self.show(out, shown)
            else:
                self.begin(before, out, starts)
                self.episodes.begin(out, rows)
        except ShardFault:
            raise
        except BaseException as error:
            raise self.fault(Status.RESET_ERROR, Stage.RESET, error) from None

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
            self.envs.log.add(*recorded[0])
        return [reply_with(call, results[i]) for i in calls], recorded
