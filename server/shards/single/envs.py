"""The envs of a shard of single envs: building, restoring and calling them."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.instances.live_envs import LiveEnvs
from envloom.server.instances.restore import ABANDONED, Restorer, apply_calls, why_not_restored
from envloom.server.shards.base import (
    LOSS,
    Answers,
    Shard,
    ShardContext,
    died_in_call,
    failed_reply,
    reply_with,
)
from envloom.server.slots.rows import Rows
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import IDLE_MARK, Call, Stage
from envloom.shared.memory.fields import Phase
from envloom.shared.protocol.messages import RecoveryPlan


class SingleEnvs(Shard):
    """All of such a shard but its steps and resets."""

    @classmethod
    def build(cls, context: ShardContext, i: int) -> EnvHandle:
        return EnvHandle.of(context.builder.build(context.envs[i]))

    def __init__(self, context: ShardContext, envs: LiveEnvs, buffers: Buffers) -> None:
        super().__init__(context, envs, buffers)
        self.steps: list[Callable[[Any], Any]] = []  # each env's bound `step`
        self.fresh: list[int] = []  # envs whose totals start again with the next step
        self.resting: list[int] = []  # envs that the next step passes over

    def take_stock(self, rows: Rows) -> None:
        self.steps = [handle.env.step if handle else _unbuilt for handle in self.envs.handles]
        self.fresh = [i for i, phase in enumerate(rows.phase) if phase == Phase.FRESH]
        self.resting = [i for i, phase in enumerate(rows.phase) if phase > Phase.FRESH]

    def lose_episodes(self, rows: Rows) -> None:
        self.pending = {i: LOSS for i in range(self.size) if rows.phase[i] <= Phase.ENDED}
        self.take_stock(rows)

    def recover(self, rows: Rows, plan: RecoveryPlan) -> dict[int, str]:
        self.pending = dict(plan.pending)
        lost: dict[int, str] = {}
        current: list[deque[RecordedCall]] = []
        for i in range(self.size):
            calls = plan.calls.get(i, [])
            earlier = self.envs.calls[i] = [x for x in calls if x.episode < rows.episode_index[i]]
            current.append(deque(calls[len(earlier) :]))
            if problem := self._rebuild(rows, i, plan):
                lost[i] = problem

        deadline = time.monotonic() + self.options.restore_timeout
        restorer = Restorer(self.layout.spec, self.journal, self.context.beat, deadline)
        goes_on = {i for i in range(self.size) if rows.phase[i] <= Phase.ENDED} - set(self.pending)
        for i, handle in enumerate(self.envs.handles):
            self.marker[0] = Stage.RESTORE.mark(i)
            if handle and i in goes_on:
                try:
                    restorer.restore(handle, rows, i, current[i])
                except BaseException as error:
                    lost[i] = why_not_restored(error)
            persistent = [call for call in current[i] if call.persistent]
            self.envs.calls[i] += persistent
            if handle:
                apply_calls(handle, persistent)
        self.marker[0] = IDLE_MARK
        lost = {i: why for i, why in lost.items() if i in goes_on}
        self.pending.update(dict.fromkeys(lost, LOSS))
        self.take_stock(rows)
        return lost

    def _rebuild(self, rows: Rows, i: int, plan: RecoveryPlan) -> str | None:
        if i in plan.abandoned or rows.phase[i] == Phase.RETIRED:
            return ABANDONED
        self.marker[0] = Stage.BUILD.mark(i)
        try:
            self.envs[i]
        except BaseException as error:  # its next reset tries again, and reports what happens
            return f"its constructor raised {type(error).__name__}"
        return None

    def call(self, rows: Rows, calls: dict[int, Call], command: int) -> Answers:
        replies, recorded = [], []
        for i, call in calls.items():
            fault = self.pending.get(i)
            if fault and fault.command == command:
                replies.append(died_in_call(call, fault))
                continue
            self.marker[0] = Stage.CALL.mark(i)
            try:
                result = self.envs[i].invoke(call)
            except BaseException as error:
                replies.append(failed_reply(error))
                continue
            replies.append(reply_with(call, result))
            if call.recorded:
                episode = -1 if rows.phase[i] == Phase.UNSTARTED else rows.episode_index[i]
                persists = call.persists(returned_none=result is None)
                recorded.append(
                    (i, RecordedCall(episode, rows.steps_into_episode(i), *call, persists))
                )
        self.marker[0] = IDLE_MARK
        self.take_stock(rows)  # a call may have replaced a `step`
        return replies, recorded


def _unbuilt(action: object) -> None:
    raise AssertionError("an env that is not built has no episode to step")
