"""The envs of a shard of single envs: building, restoring and calling them."""

import math

from envloom.server.instances.anchors import Anchors
from envloom.server.instances.env_handle import EnvHandle
from envloom.server.instances.live_envs import LiveEnvs
from envloom.server.instances.muting import Constructing, Mute
from envloom.server.instances.padded import Padded
from envloom.server.shards.base import (
    Answers,
    Shard,
    ShardContext,
    crashed_envs,
    died_in_call,
    failed_reply,
    reply_with,
)
from envloom.server.shards.restore import ABANDONED, why_not_restored
from envloom.server.shards.single.restore import Restorer, Workbench
from envloom.server.slots.journal import NotJournalled
from envloom.server.slots.rows import Rows
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import IDLE_MARK, Call, Stage, idle_after
from envloom.shared.memory.fields import Phase
from envloom.shared.protocol.messages import Recovery, RecoveryPlan
from envloom.shared.spaces.spec import Spec
from envloom.shared.speedups import Stepper


class SingleEnvs(Shard):
    """All of such a shard but its steps and resets."""

    @classmethod
    def build(cls, context: ShardContext, i: int) -> EnvHandle:
        return EnvHandle.of(context.builder.build(context.envs[i]))

    @classmethod
    def describe(cls, context: ShardContext, handle: EnvHandle) -> Spec:
        spec = handle.spec(foreign=context.launch.recipe.drop_in and not handle.is_game)
        return handle.env.with_own_spaces(spec) if isinstance(handle.env, Padded) else spec

    def __init__(self, context: ShardContext, envs: LiveEnvs, buffers: Buffers) -> None:
        super().__init__(context, envs, buffers)
        leaks = bool(self.options.memory_limit)
        anchors = Anchors(self.journal, self.marker, self.size, leaks=leaks)
        self.anchors = anchors if self.writes_anchors else None
        self.steppers: list[Stepper] = []
        self.resting: list[int] = []  # envs that the next step passes over

    def use_marker(self, marker: memoryview) -> None:
        self.marker = marker
        if self.anchors:
            self.anchors.marker = marker

    def keeps_own_seed(self, handle: EnvHandle) -> bool:
        """Whether a first reset that nobody gave a seed is to get none, for its callable's sake."""
        recipe, builder = self.context.launch.recipe, self.context.builder
        if not recipe.seed_is_drawn:
            return False
        if recipe.drop_in and recipe.makers:  # a seed may have been set in ways that do not show
            return True
        return builder.runs_user_setup and handle.was_seeded()

    def take_stock(self, rows: Rows) -> None:
        self.steppers = [
            handle.stepper() if handle else Stepper(_unbuilt) for handle in self.envs.handles
        ]
        self.resting = [i for i, phase in enumerate(rows.phase) if phase > Phase.FRESH]

    def rebuild(self, rows: Rows, plan: RecoveryPlan, recovery: Recovery) -> None:
        with Constructing():
            for i in range(self.size):
                self.marker[0] = Stage.BUILD.mark(i)
                if why := self._build_again(rows, i, plan):
                    recovery.lost[i] = why
            self.marker[0] = IDLE_MARK
            bench = Workbench(self, rows)
            with Mute():
                for i, handle in enumerate(self.envs.handles):
                    if not handle or rows.phase[i] == Phase.UNSTARTED:
                        continue
                    self.marker[0] = Stage.RESTORE.mark(i)
                    restorer = Restorer(bench, i, handle, plan.calls.get(i, []))
                    try:
                        self._restore(restorer, i, plan)
                    except BaseException as error:
                        recovery.lost[i] = why_not_restored(error)
                        restorer.salvage()
        self.marker[0] = IDLE_MARK
        recovery.remarks += sorted(bench.remarks)

    def _build_again(self, rows: Rows, i: int, plan: RecoveryPlan) -> str | None:
        """With the calls from before its episode. Returns why not, if it fails."""
        episode = math.inf if rows.phase[i] == Phase.UNSTARTED else rows.episode_index[i]
        self.envs.calls[i] = [call for call in plan.calls.get(i, []) if call.episode < episode]
        if i in plan.abandoned:
            return ABANDONED
        try:
            if rows.phase[i] != Phase.RETIRED or self.options.on_fault != "retire":
                self.envs[i]
        except BaseException as error:  # its next reset tries again, and reports that
            return f"its constructor raised {type(error).__name__}"
        return None

    def _restore(self, restorer: Restorer, i: int, plan: RecoveryPlan) -> None:
        """A replay is checked. A recycled worker's last state is not, and so comes second."""
        if i in crashed_envs(plan):
            if restorer.is_as_good_as_new():
                restorer.salvage()
                return
            self.envs.crashed.add(i)
        last = plan.farewell.states[i] if plan.farewell else None
        try:
            if i in plan.overflowed:
                raise NotJournalled("its episode had more calls than the journal keeps")
            earliest = plan.farewell.earliest_replay if plan.farewell and last else None
            restorer.replay(earliest, leaks=bool(plan.farewell))
        except NotJournalled:
            if not last:
                raise
            restorer.load(last)

    def call(self, rows: Rows, calls: dict[int, Call], command: int) -> Answers:
        replies, recorded = [], []
        for i, call in calls.items():
            fault = self.pending.get(i)
            if fault and fault.command == command:
                replies.append(died_in_call(call, fault))
                continue
            self.marker[0] = Stage.CALL.mark(i)
            try:
                handle = self.envs[i]
                acts = handle.acts(call)
                if acts and self.anchors:
                    self.anchors.changed(i)
                result = handle.invoke(call)
            except BaseException as error:
                replies.append(failed_reply(error))
                continue
            replies.append(reply_with(call, result))
            if acts:
                episode = -1 if rows.phase[i] == Phase.UNSTARTED else rows.episode_index[i]
                persists = call.persists(returned_none=result is None or handle.call_left_a_trace)
                recorded.append(
                    (i, RecordedCall(episode, rows.steps_into_episode(i), *call, persists))
                )
                self.envs.note_call(*recorded[-1])
        self.marker[0] = idle_after(Stage.CALL.mark(self.size))
        self.take_stock(rows)  # a call may have replaced a `step`
        return replies, recorded


def _unbuilt(action: object) -> None:
    raise AssertionError("an env that is not built has no episode to step")
