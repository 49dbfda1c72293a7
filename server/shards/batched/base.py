"""What shards of one natively batched simulator share.

Their book-keeping is done on whole columns. One call steps every env, so a fault in it cannot be
pinned on one: it costs the whole shard its episodes, and is one panic, of the shard's first env.
"""

from __future__ import annotations

import abc
import pickle
import time
from typing import Any

import numpy as np

from envloom.server.coordinator.blame import PendingFault
from envloom.server.instances.env_handle import EnvHandle, is_setting
from envloom.server.instances.restore import DIVERGED, OUT_OF_TIME, NotRestored, apply_calls
from envloom.server.shards.base import (
    RecoveryPlan,
    Reply,
    Shard,
    ShardContext,
    died_in_call,
    failed_reply,
    reply_to,
)
from envloom.server.slots.journal import NotJournalled
from envloom.server.slots.rows import Rows
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.faults.status import Status
from envloom.shared.memory.control import IDLE_MARK, WHOLE_SHARD, Call, Stage, Start
from envloom.shared.memory.layout import Phase, Total
from envloom.shared.spaces.spec import Spec


class ShardFault(Exception):
    """The simulator as a whole has failed, and the coordinator has been told."""

    def __init__(self, code: int, *, retire: bool, culprits: Any = slice(None)) -> None:
        self.code, self.retire, self.culprits = code, retire, culprits


class BatchedShard(Shard):
    def __init__(self, job: ShardContext) -> None:
        super().__init__(job)
        self.all = np.arange(self.size)
        self.pending: dict[int, PendingFault] = {}  # for the next step or reset to show
        self.unseeded = False  # its random streams are not to be gone on from
        self.noted: dict[Phase, np.ndarray] = {}  # by the last step, to save the next a search
        self._handle: EnvHandle | None = None
        self._settings: list[RecordedCall] = []
        self._deadline = float("inf")

    @abc.abstractmethod
    def build(self) -> EnvHandle: ...

    @abc.abstractmethod
    def describe(self) -> Spec: ...

    @abc.abstractmethod
    def advance(self, before: Rows, out: Rows) -> None:
        """Step the simulator into ``out``, autoresets included. May raise ShardFault."""

    @abc.abstractmethod
    def begin(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        """Reset some envs, whose rows already number the new episodes. May raise ShardFault."""

    @abc.abstractmethod
    def replay(self, history: dict[str, Any], out: Rows | None) -> list[np.ndarray]:
        """Bring the simulator through a journal's history, and return its observations."""

    @abc.abstractmethod
    def answer(self, call: Call) -> list[Any]:
        """A result for each env."""

    @property
    def handle(self) -> EnvHandle:
        if self._handle is None:
            self.adopt(self.build())
        assert self._handle is not None
        return self._handle

    def adopt(self, handle: EnvHandle, *, calls: bool = True) -> None:
        """Give a new simulator the learner's settings. One that has had the calls gets the rest."""
        self._handle = handle
        apply_calls(handle, [note for note in self._settings if calls or note.kind != "call"])

    def discard(self) -> None:
        if self._handle:
            self._handle.close()
            self._handle = None

    def start(self) -> Spec:
        self.marker[0] = Stage.BUILD.mark(WHOLE_SHARD)
        spec = self.describe()
        self.marker[0] = IDLE_MARK
        return spec

    def fault(self, code: Status, stage: Stage, error: BaseException, **more: Any) -> ShardFault:
        self.unseeded = True
        return ShardFault(code, retire=self.report(WHOLE_SHARD, code, stage, error), **more)

    def step(self, before: Rows, out: Rows) -> None:
        self.open_step(before, out)
        try:
            verdict = self.pending.get(WHOLE_SHARD)
            if verdict and verdict.row is None:
                raise ShardFault(verdict.code, retire=verdict.retire)
            if verdict and verdict.row and before.phase[0] != Phase.BROKEN:
                # It died in an autoreset. The saved row has the code of the fault before, if any.
                code = int(pickle.loads(verdict.row)["engine_status"]) or verdict.code
                raise ShardFault(code, retire=False)
            self.advance(before, out)
        except ShardFault as fault:
            self._lose_all(before, out, fault)
        self.marker[0] = IDLE_MARK

    def _lose_all(self, before: Rows, out: Rows, fault: ShardFault) -> None:
        self.noted = {}
        before.reseeded = True  # so that a half-made autoreset is undone
        self.open_step(before, out)
        self.pending = {i: x for i, x in self.pending.items() if x.row}  # for `_attempt`
        fields = out.fields
        playing = np.flatnonzero(before.fields["phase"] <= Phase.FRESH)
        self.cut_short(before, out, self.all, Status.COLLATERAL)
        fields["engine_status"][fault.culprits] = fault.code
        if fault.code != Status.COLLATERAL:
            fields["rewards64"][fault.culprits] = self.options.fault_reward
        resting = np.setdiff1d(self.all, playing)
        fields["truncated"][resting] = fields["rewards64"][resting] = 0
        self.account(before, out)
        self.keep_finals(out, playing)
        fields["phase"][:] = Phase.RETIRED if fault.retire else Phase.BROKEN
        if self.layout.same_step and not fault.retire:
            self.restart(before, out, dict.fromkeys(range(self.size), Start()))

    def cut_short(self, before: Rows, out: Rows, rows: Any, code: int) -> None:
        out.sit_out(before, rows)
        out.fields["last_actor"][rows] = before.fields["actor"][rows]
        out.fields["engine_status"][rows] = code
        out.fields["truncated"][rows] = True

    def rows_in(self, before: Rows, phase: Phase) -> np.ndarray:
        known = self.noted.pop(phase, None)
        return np.flatnonzero(before.fields["phase"] == np.uint8(phase)) if known is None else known

    def account(self, before: Rows, out: Rows) -> np.ndarray:
        """Bring the episodes' totals up to date with ``rewards64``; return the rows that ended."""
        fields = out.fields
        out.round_rewards()
        np.add(before.returns, out.rewards64, out.returns)
        np.add(before.lengths, np.uint32(1), out.lengths)
        fresh = self.rows_in(before, Phase.FRESH)
        out.returns[fresh], out.lengths[fresh] = out.rewards64[fresh], 1
        ended = np.flatnonzero(fields["terminated"] | fields["truncated"])
        clean = ended[fields["valid"][ended]]
        out.totals[Total.EPISODES] += len(clean)
        out.totals[Total.RETURN] += np.add.reduce(out.returns[clean])
        out.totals[Total.LENGTH] += np.add.reduce(out.lengths[clean])
        return ended

    def keep_finals(self, out: Rows, rows: np.ndarray) -> None:
        for final, current in out.finals:
            final[rows] = current[rows]

    def reset(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        self.noted = {}
        if self.options.on_fault == "retire":
            starts = {i: x for i, x in starts.items() if before.phase[i] != Phase.RETIRED}
        if not starts:
            return
        rows = list(starts)
        out.clear_step(rows)
        out.fields["engine_status"][rows] = out.returns[rows] = out.lengths[rows] = 0
        out.fields["last_actor"][rows] = -1 if self.layout.spec.seats else 0
        for i, start in starts.items():
            self.pending.pop(i, None)
            if start.base is not None:
                index = 0 if before.phase[i] == Phase.UNSTARTED else before.episode_index[i] + 1
                out.fields["seed_origin"][i] = np.array([start.base, index], np.uint64)
        self.restart(before, out, starts)
        self.marker[0] = IDLE_MARK

    def restart(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        """Reset until it works or the shard must retire. After a fault, every env is reset."""
        fields = out.fields
        self.unseeded |= before.phase[0] == Phase.BROKEN
        while True:
            rows = list(starts)
            fields["episode_index"][rows] += fields["phase"][rows] != Phase.UNSTARTED
            fields["phase"][rows] = Phase.FRESH
            out.decision_ids[rows] = 0
            try:
                self._attempt(before, out, starts)
                return
            except ShardFault as fault:
                others = np.setdiff1d(np.flatnonzero(fields["phase"] <= Phase.FRESH), rows)
                self.keep_finals(out, others[~fields["terminated"][others]])
                fields["truncated"][others] = True
                fields["valid"][others] = False
                fields["engine_status"][fields["engine_status"] == 0] = fault.code
                fields["phase"][:] = Phase.RETIRED if fault.retire else Phase.BROKEN
                if fault.retire:
                    for column, last_good in zip(out.obs, before.obs, strict=True):
                        column[...] = last_good
                    return
                options = next(iter(starts.values())).options
                starts = dict.fromkeys(range(self.size), Start(options=options))

    def _attempt(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        verdict = self.pending.pop(WHOLE_SHARD, None)
        if verdict and verdict.row is not None:  # the worker before died in this very reset
            index = pickle.loads(verdict.row)["episode_index"]
            out.fields["episode_index"] += np.uint32(max(int(index) - out.episode_index[0], 0))
        if verdict and (verdict.row is not None or len(starts) < self.size):
            raise ShardFault(verdict.code, retire=verdict.retire)
        resume = next(iter(starts.values())).resume
        history = pickle.loads(resume[0]) if resume else None
        self.marker[0] = Stage.RESET.mark(WHOLE_SHARD)
        try:
            if isinstance(history, dict):
                for name, column in history["book"].items():
                    out.fields[name][...] = column
                self.replay(history, out)
            else:
                self.begin(before, out, starts)
        except ShardFault:
            raise
        except BaseException as error:
            raise self.fault(Status.RESET_ERROR, Stage.RESET, error) from None

    def recover(self, rows: Rows, briefing: RecoveryPlan) -> dict[int, str]:
        self._settings = [note for note in briefing.notes.get(0, []) if note.persistent]
        self.pending, self.unseeded = dict(briefing.verdicts), True
        playing = np.flatnonzero(rows.fields["phase"] <= Phase.FRESH)
        if WHOLE_SHARD in self.pending or min(rows.phase) >= Phase.BROKEN:
            return {}
        self._deadline = time.monotonic() + self.options.restore_timeout
        self.marker[0] = Stage.RESTORE.mark(WHOLE_SHARD)
        try:
            if briefing.abandoned:
                raise NotRestored("a worker died or hung over rebuilding it")
            self.beat()
            for new, old in zip(
                self.replay(self.journal.history(rows), None), rows.obs, strict=True
            ):
                if new[playing].astype(old.dtype).tobytes() != old[playing].tobytes():
                    raise NotRestored(DIVERGED)
        except BaseException as error:
            known = isinstance(error, (NotRestored, NotJournalled))
            why = (
                str(error).partition(" (")[0]
                if known
                else f"its replay raised {type(error).__name__}"
            )
            self.discard()
            self.pending[WHOLE_SHARD] = PendingFault(Status.COLLATERAL, Stage.RESTORE)
            return dict.fromkeys(playing.tolist(), why)
        finally:
            self._deadline = float("inf")
            self.marker[0] = IDLE_MARK
        self.unseeded = False
        return {}

    def beat(self) -> None:
        self.job.beat[0] += 1
        if time.monotonic() >= self._deadline:
            raise NotRestored(OUT_OF_TIME)

    def call(
        self, rows: Rows, calls: dict[int, Call], command: int
    ) -> tuple[list[Reply], list[tuple[int, RecordedCall]]]:
        """The simulator is asked once, for all its envs."""
        call = next(iter(calls.values()))
        verdict = self.pending.get(WHOLE_SHARD)
        if verdict and verdict.command == command:
            return [died_in_call(call, verdict)] * len(calls), []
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
        replies = [reply_to(call, lambda _, i=i: results[i])[0] for i in calls]  # type: ignore[misc]
        if not (call.recorded and is_setting(call, results[0])):
            return replies, []
        note = RecordedCall(-1, 0, call.kind, call.name, call.payload, True)
        return replies, [(0, note)]

    def close(self) -> None:
        self.marker[0] = Stage.CLOSE.mark(WHOLE_SHARD)
        self.discard()
