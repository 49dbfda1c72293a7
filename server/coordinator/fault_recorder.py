"""Turning a fault into a panic, a report and a pending fault, from what the shard left."""

import functools
import pickle

import numpy as np

from envloom.server.coordinator import blame
from envloom.server.coordinator.blame import Blame, Streaks
from envloom.server.coordinator.watchdog import Death
from envloom.server.recovery.plan import Place, RecoveryPlan
from envloom.server.slots.journal import Journal
from envloom.server.slots.recordings import recordings_of
from envloom.server.slots.rows import Rows
from envloom.server.tracebacks import MAX_MESSAGE
from envloom.shared.errors import RESUME, ServerGone
from envloom.shared.faults.episode import Episode, NotRecorded
from envloom.shared.faults.panic import NO_ENV, Alert, Cause, Panic, new_panic
from envloom.shared.faults.panic_log import PanicLog
from envloom.shared.faults.reports import Report
from envloom.shared.faults.shown_actions import shown_leaves
from envloom.shared.faults.status import Status
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import ROLLOUT, WHOLE_SHARD, Control, Stage, reached, read_mark
from envloom.shared.memory.fields import Total
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.protocol.messages import PendingFault
from envloom.shared.text import clip


class FaultRecorder:
    def __init__(
        self, launch: ResolvedLaunch, buffers: Buffers, words: Control, log: PanicLog
    ) -> None:
        self.launch, self.buffers, self.control, self.log = launch, buffers, words, log
        self.layout = buffers.layout
        self._rows = functools.cache(functools.partial(Rows, buffers))
        sizes = [1 if self.layout.is_batched else len(envs) for envs in self.layout.shards]
        self.plans = [RecoveryPlan(size, launch.options.num_envs) for size in sizes]
        self.streaks = Streaks()
        self._unblamed = 0

    def committed(self, worker: int) -> Rows:
        return self._rows(self.control.done(worker) & 1, worker, kept=True)

    def _in_flight(self, worker: int) -> int:
        return int(self.control.commands[worker]) * self.control.in_flight(worker)

    def plan(self, worker: int) -> RecoveryPlan:
        """Returns a shard's recovery plan, as it stands after the shard's last commit."""
        plan, rows = self.plans[worker], self.committed(worker)
        commits, command = int(rows.totals[Total.COMMANDS]), self._in_flight(worker)
        plan.move_on(commits, lambda i: _place(rows, i), command)
        return plan

    def worker_ended(self, worker: int, marker: int) -> None:
        """Notes how far it got, and keeps the record of its last call only if it published that."""
        command, plan = self._in_flight(worker), self.plan(worker)
        plan.calls.commit(unpublished=command)
        if command:
            plan.reached = max(plan.reached, reached(marker))

    def judge_death(self, worker: int, marker: int, death: Death, *, was_ready: bool) -> None:
        """Records a death, and notes in the plan what the next worker must not do again."""
        code, cause, hung_at, outside = death
        blamed = blame.blame(marker, in_flight=self.control.in_flight(worker), hung_at=hung_at)
        if code == Status.OUT_OF_MEMORY:
            blamed = blamed._replace(code=code)
        plan, (stage, index) = self.plan(worker), read_mark(marker)
        if was_ready and stage in (Stage.POLICY, Stage.IMPORT):
            place = int(self.control.notices[worker, ROLLOUT]), self.control.done(worker)
            how = clip(f"{cause.message}\n{cause.traceback}".strip(), MAX_MESSAGE * 3 // 4)
            plan.died_in_policy(*place, how, outside=outside)
        if blamed.stage in (Stage.BUILD, Stage.RESTORE):
            plan.died_restoring(index, outside=outside)
        if blamed.stage == Stage.CAPTURE and not outside:
            plan[index].is_capturable = False
        in_own_code = blamed.stage in (Stage.IDLE, Stage.CLOSE)
        if in_own_code and not outside and self.control.in_flight(worker):
            plan.died_unexplained()
            if plan.unexplained > blame.DEATHS_WITHOUT_PROGRESS:
                raise ServerGone(
                    f"worker {worker} dies on every attempt: {cause.message}. {RESUME}"
                )
        if blamed.env is not None:
            self.record(worker, blamed, cause)
            return
        self._unblamed += 1
        panic = new_panic(
            (NO_ENV, 0, 0, self._unblamed), blamed.code, blamed.stage.name.lower(), cause
        )
        why = f"the worker died in no env's step or reset (stage: {panic.stage})"
        panic = self.log.add(worker, panic, lambda: self._report(panic, range(0), None, why))
        self.log.alert(worker, Alert(panic))

    def record(self, worker: int, blamed: Blame, cause: Cause) -> bool:
        """Record a fault that a row will show. True if its env must retire."""
        assert blamed.env is not None
        self.plans[worker].calls.commit()
        whole = blamed.env == WHOLE_SHARD
        i = 0 if whole else blamed.env
        shard, options = self.layout.shards[worker], self.layout.options
        command = int(self.control.commands[worker])
        in_reset = blamed.stage == Stage.RESET
        # A reset has put its episode into the new row. Anything else ends the committed one.
        rows = self._rows(command & 1, worker) if in_reset else self.committed(worker)
        identity = (
            self.layout.first_env_id + shard[i],
            rows.episode_index[i],
            rows.episode_seed[i],
            rows.decision_id[i],
        )
        action = None
        if blamed.stage == Stage.STEP and not whole:
            leaves = (leaf[i] for leaf in self.buffers.actions(shard))
            action = shown_leaves(self.layout.spec.action_space, leaves)
        panic = new_panic(identity, blamed.code, blamed.stage.name.lower(), cause, action)
        clean_steps = 0 if in_reset else rows.steps_into_episode(i)
        streak = self.streaks.count(shard[i], panic.episode_index, clean_steps)
        exhausted = options.fault_budget is not None and streak > options.fault_budget
        retire = exhausted or options.on_fault == "retire"
        saved = (_saved_row(rows, i, whole), rows.step_infos[0]) if in_reset else (None, b"")
        pending = PendingFault(blamed.code, blamed.stage, retire, command, *saved)
        self.plan(worker).note_fault(blamed.env, pending, _place(rows, i), streak)

        def report() -> Report:
            envs = shard if whole else shard[i : i + 1]
            try:
                return self._report(panic, envs, self._episode(worker, rows, blamed), None)
            except NotRecorded as error:
                return self._report(panic, envs, None, str(error))

        over_budget = exhausted and options.on_fault != "retire"
        alert = Alert(self.log.add(worker, panic, report), cause.exception, streak * over_budget)
        self.log.alert(worker, alert)
        return retire

    def _episode(self, worker: int, rows: Rows, blamed: Blame) -> Episode:
        recordings, i = recordings_of(Journal(self.buffers, worker), self.layout), blamed.env
        log, in_step = self.plans[worker].calls, blamed.stage == Stage.STEP
        assert i is not None
        if blamed.stage == Stage.CALL:
            raise NotRecorded("the fault was in call, get_attr or set_attr, not in a step or reset")
        if i == WHOLE_SHARD:
            calls = log.of(0, rows.shard_age())
            later = self.committed(worker).shard_age() * in_step
            calls = [
                x._replace(episode=1 << 32 if 0 < later == x.episode else -1, step=0) for x in calls
            ]
            return recordings.report_of_shard(rows, calls, in_step)
        return recordings.report(rows, i, log.to_replay(i, rows.episode_index[i]), in_step)

    def _report(
        self, panic: Panic, envs: range, episode: Episode | None, cannot_replay: str | None
    ) -> Report:
        options = {**self.layout.options.plain(), "num_envs": max(len(envs), 1)}
        if self.layout.options.inherits:  # a replay has no learner to inherit from
            options["start_method"] = "template"
        recipe = self.launch.recipe.only(envs).padded_to(self.layout.spec)
        return Report(panic, options, recipe, episode, cannot_replay)


def _place(rows: Rows, i: int) -> Place:
    return Place(rows.phase[i], rows.episode_index[i], rows.own_steps(i), rows.anchor_side[i])


def _saved_row(rows: Rows, i: int, whole: bool) -> bytes:
    row = {name: values[i] for name, values in rows.fields.items()}
    if whole:
        row |= {"statuses": np.array(rows.status), "seeds": np.array(rows.episode_seed)}
    return pickle.dumps(row)
