"""Turning a fault into a panic, a report and a verdict, from what the shard left in memory."""

from __future__ import annotations

import math
import pickle
import time
from typing import Any

import numpy as np

from envloom.server.coordinator import blame
from envloom.server.coordinator.blame import Blame, FaultsSinceCommit, PendingFault, Streaks
from envloom.server.slots.journal import Journal, NotJournalled
from envloom.server.slots.rows import Rows
from envloom.server.tracebacks import Cause
from envloom.shared.errors import ServerGone
from envloom.shared.faults.call_log import CallLog
from envloom.shared.faults.episode import Episode
from envloom.shared.faults.panic import NO_ENV, Panic
from envloom.shared.faults.panic_log import PanicLog
from envloom.shared.faults.reports import Report
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import WHOLE_SHARD, Control, Stage, read_mark
from envloom.shared.memory.layout import Total
from envloom.shared.memory.mailbox import Mailboxes
from envloom.shared.protocol.channel import Message
from envloom.shared.protocol.launch import Launch
from envloom.shared.spaces.leaves import assemble
from envloom.shared.text import clip

_MAX_ACTION_VALUES = 4096


class FaultRecorder:
    def __init__(self, launch: Launch, buffers: Buffers, words: Control, log: PanicLog) -> None:
        self._launch, self._buffers, self._control, self._log = launch, buffers, words, log
        self._layout = buffers.layout
        workers = range(len(self._layout.shards))
        self._slots = [(Rows(buffers, 0, worker), Rows(buffers, 1, worker)) for worker in workers]
        self._cases = [FaultsSinceCommit() for _ in workers]
        self._streaks = Streaks()
        self._unblamed = 0
        self.notes = CallLog()

    def committed(self, worker: int) -> Rows:
        return self._slots[worker][self._control.done(worker) & 1]

    def _case(self, worker: int) -> FaultsSinceCommit:
        commits = int(self.committed(worker).totals[Total.COMMANDS])
        case = self._cases[worker] = self._cases[worker].at(commits)
        return case

    def close_file(self, worker: int) -> None:
        """The worker has ended: keep the notes of its last call only if it published that."""
        command = int(self._control.commands[worker])
        self.notes.settle(worker, command if self._control.in_flight(worker) else None)

    def briefing(self, worker: int) -> Message:
        case, rows = self._case(worker), self.committed(worker)
        envs = enumerate(self._layout.shards[worker])
        notes = [(i, self.notes.of(env, rows.episode_index[i])) for i, env in envs]
        return {
            "verdicts": list(case.verdicts.items()),
            "abandoned": list(case.abandoned),
            "notes": [pair for pair in notes if pair[1]],
        }

    def judge_death(
        self, worker: int, marker: int, hung_at: int | None, cause: Cause, *, outside: bool
    ) -> None:
        fault = blame.blame(marker, in_flight=self._control.in_flight(worker), hung_at=hung_at)
        if fault.stage in (Stage.BUILD, Stage.RESTORE):
            self._case(worker).set_back(read_mark(marker)[1], outside=outside)
        in_own_code = fault.stage in (Stage.IDLE, Stage.CLOSE)
        if in_own_code and not outside and self._control.in_flight(worker):
            case = self._case(worker)
            case.unexplained_death(len(self._layout.shards[worker]))
            if case.unexplained > blame.DEATHS_WITHOUT_PROGRESS:
                raise ServerGone(f"worker {worker} dies on every attempt: {cause.message}")
        if fault.env is not None:
            self.record(worker, fault, cause)
            return
        self._unblamed += 1
        panic = _panic((NO_ENV, 0, 0, self._unblamed), fault, cause, None)
        why = f"the worker died in no env's step or reset (stage: {panic.stage})"
        self._log.add(worker, panic, lambda: self._report(panic, range(0), None, why), cause)

    def record(self, worker: int, fault: Blame, cause: Cause) -> bool:
        """Record a fault that a row will show. True if its env must retire."""
        assert fault.env is not None
        self.notes.settle(worker, None)
        whole = fault.env == WHOLE_SHARD
        i = 0 if whole else fault.env
        shard, options = self._layout.shards[worker], self._layout.options
        command = int(self._control.commands[worker])
        in_reset = fault.stage == Stage.RESET
        # A reset has put its episode into the new row. Anything else ends the committed one.
        rows = self._slots[worker][command & 1] if in_reset else self.committed(worker)
        identity = (
            self._layout.first_env_id + shard[i],
            rows.episode_index[i],
            rows.episode_seed[i],
            rows.decision_id[i],
        )
        acted = fault.stage == Stage.STEP and not whole
        panic = _panic(identity, fault, cause, self._last_action(shard[i]) if acted else None)
        clean_steps = 0 if in_reset else rows.steps_into_episode(i)
        streak = self._streaks.count(shard[i], panic.episode_index, clean_steps)
        exhausted = options.fault_budget is not None and streak > options.fault_budget
        retire = exhausted or options.on_fault == "retire"
        saved = (rows.save_row(i), rows.step_infos[0]) if in_reset else (None, b"")
        verdict = PendingFault(int(fault.code), int(fault.stage), retire, command, *saved)
        self._case(worker).verdicts[fault.env] = verdict

        def report() -> Report:
            envs = shard if whole else shard[i : i + 1]
            try:
                return self._report(panic, envs, self._episode(worker, rows, fault), None)
            except NotJournalled as error:
                return self._report(panic, envs, None, str(error))

        over_budget = exhausted and options.on_fault != "retire"
        self._log.add(worker, panic, report, cause, streak=streak if over_budget else 0)
        return retire

    def _episode(self, worker: int, rows: Rows, fault: Blame) -> Episode:
        journal, i = Journal(self._buffers, worker), fault.env
        assert i is not None
        if fault.stage == Stage.CALL:
            raise NotJournalled(
                "the fault was in call, get_attr or set_attr, not in a step or reset"
            )
        if i == WHOLE_SHARD:
            notes = self.notes.of(self._layout.shards[worker][0], 0)
            anchor = pickle.dumps(journal.history(rows), 5)
            return journal.stretch(rows, anchor, 0, slice(None), notes, fault.stage == Stage.STEP)
        notes = self.notes.of(self._layout.shards[worker][i], rows.episode_index[i])
        if fault.stage == Stage.STEP:
            return journal.episode(rows, i, notes, in_flight=True)
        return journal.stretch(rows, journal.anchor_of(rows, i), 0, i, notes, False)

    def _report(
        self, panic: Panic, envs: range, episode: Episode | None, cannot_replay: str | None
    ) -> Report:
        options = {**self._layout.options.plain(), "num_envs": max(len(envs), 1)}
        return Report(panic, options, self._launch.recipe.only(envs), episode, cannot_replay)

    def _last_action(self, env: int) -> Any:
        columns = self._buffers.actions(range(env, env + 1))
        return json_value(assemble(self._layout.spec.action_space, map(_action_value, columns)))


def _panic(identity: tuple[int, int, int, int], fault: Blame, cause: Cause, action: Any) -> Panic:
    return Panic(
        *identity,
        code=fault.code,
        signature=cause.signature(fault.code),
        message=cause.message,
        traceback=cause.traceback,
        signal=cause.signal,
        last_action=action,
        report_path=None,
        stage=fault.stage.name.lower(),
        time=time.time(),
    )


def _action_value(column: Any) -> Any:
    if isinstance(column, Mailboxes):
        try:
            value = pickle.loads(column[0])
            return clip(value if isinstance(value, str) else repr(value), _MAX_ACTION_VALUES)
        except Exception:
            return "(cannot be shown)"
    row: np.ndarray = column[0]
    return row.tolist() if row.size <= _MAX_ACTION_VALUES else f"(an array of shape {row.shape})"


def json_value(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, dict):
        return {str(key): json_value(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return [json_value(part) for part in value]
    if isinstance(value, np.floating):  # a long double
        value = float(value)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
