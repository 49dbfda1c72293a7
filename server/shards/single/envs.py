"""The envs of a shard of single envs: building, rebuilding, calling and closing them."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from envloom.server.coordinator.blame import PendingFault
from envloom.server.instances.env_handle import EnvHandle, is_setting
from envloom.server.instances.restore import NotRestored, Restorer, apply_calls
from envloom.server.shards.base import RecoveryPlan, Reply, Shard, died_in_call, reply_to
from envloom.server.shards.extras import AgentExtras, Extras
from envloom.server.slots.obs_writer import ObsWriter
from envloom.server.slots.rows import Rows
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.faults.status import Status
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import IDLE_MARK, Call, Stage
from envloom.shared.memory.layout import Phase
from envloom.shared.spaces.spec import Spec

_IN_AN_EPISODE = (Phase.RUNNING, Phase.FRESH)


class Roster:
    def __init__(self, shard: Shard) -> None:
        self._shard, self._job, self._marker = shard, shard.job, shard.marker
        self.handles: list[EnvHandle | None] = [None] * shard.size
        self.steps: list[Any] = [None] * shard.size  # each env's bound `step`
        self.verdicts: dict[int, PendingFault] = {}  # for the env's next step or reset to show
        self.unseeded: set[int] = set()  # envs whose random stream is not to be gone on from
        self.fresh: list[int] = []  # envs whose totals start again with the next step
        self.resting: list[int] = []  # envs that the next step passes over
        self._settings: dict[int, list[RecordedCall]] = {}  # for envs that are not built yet

    def attach(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self.writer = ObsWriter(buffers.layout.spec)
        self._find_traits()

    def _find_traits(self) -> None:
        kind = AgentExtras if self._buffers.layout.spec.agents else Extras
        self.traits = kind(self._buffers, filter(None, self.handles))

    def take_stock(self, rows: Rows) -> None:
        self.fresh = [i for i, phase in enumerate(rows.phase) if phase == Phase.FRESH]
        self.resting = [i for i, phase in enumerate(rows.phase) if phase > Phase.FRESH]
        self.unseeded.update(i for i in self.resting if rows.phase[i] == Phase.BROKEN)

    def build_all(self) -> Spec:
        first = None
        for i in range(len(self.handles)):
            self._marker[0] = Stage.BUILD.mark(i)
            spec = self._build(i).spec()
            first = first or spec
            self._shard.check_spec(i, spec, first, f"env {self._shard.env_id(0)}")
        self._marker[0] = IDLE_MARK
        assert first is not None
        return first

    def _build(self, i: int) -> EnvHandle:
        handle = self.handles[i] = EnvHandle.of(self._job.builder.build(self._job.envs[i]))
        self.steps[i] = handle.env.step
        return handle

    def handle(self, i: int) -> EnvHandle:
        """Env ``i``, built now if its constructor failed or was skipped in a recovery."""
        handle = self.handles[i]
        if handle is None:
            handle = self._build(i)
            apply_calls(handle, self._settings.pop(i, []))
        return handle

    def recover(self, rows: Rows, briefing: RecoveryPlan) -> dict[int, str]:
        self.verdicts = dict(briefing.verdicts)
        lost: dict[int, str] = {}
        current: dict[int, deque[RecordedCall]] = {}
        for i in range(len(self.handles)):
            notes = briefing.notes.get(i, [])
            settings = [note for note in notes if note.episode < rows.episode_index[i]]
            current[i] = deque(notes[len(settings) :])
            self._settings[i] = settings
            if problem := self._rebuild(rows, i, briefing):
                lost[i] = problem

        deadline = time.monotonic() + self._shard.options.restore_timeout
        restorer = Restorer(self._shard.layout.spec, self._shard.journal, self._job.beat, deadline)
        for i, handle in enumerate(self.handles):
            self._marker[0] = Stage.RESTORE.mark(i)
            goes_on = rows.phase[i] in (*_IN_AN_EPISODE, Phase.ENDED) and i not in self.verdicts
            if handle and goes_on:
                try:
                    restorer.restore(handle, rows, i, current[i])
                except NotRestored as error:
                    lost[i] = str(error)
                except BaseException as error:
                    lost[i] = f"its replay raised {type(error).__name__}"
            if i in lost or not goes_on:
                self.unseeded.add(i)
                persistent = [note for note in current[i] if note.persistent]
                if handle:
                    apply_calls(handle, persistent)
                    handle.drain_events()
                else:
                    self._settings[i] += persistent
        self._marker[0] = IDLE_MARK

        lost = {
            i: why
            for i, why in lost.items()
            if rows.phase[i] in _IN_AN_EPISODE and i not in self.verdicts
        }
        self.verdicts.update(dict.fromkeys(lost, PendingFault(Status.COLLATERAL, Stage.RESTORE)))
        self._find_traits()
        self.take_stock(rows)
        return lost

    def _rebuild(self, rows: Rows, i: int, briefing: RecoveryPlan) -> str | None:
        if i in briefing.abandoned:
            return "a worker died or hung over rebuilding it"
        if rows.phase[i] == Phase.RETIRED:
            return "it is retired"
        self._marker[0] = Stage.BUILD.mark(i)
        try:
            self.handle(i)
        except BaseException as error:  # its next reset tries again, and reports what happens
            return f"its constructor raised {type(error).__name__}"
        return None

    def call(
        self, rows: Rows, calls: dict[int, Call], command: int
    ) -> tuple[list[Reply], list[tuple[int, RecordedCall]]]:
        replies, notes = [], []
        for i, call in calls.items():
            verdict = self.verdicts.get(i)
            if verdict and verdict.command == command:
                replies.append(died_in_call(call, verdict))
                continue
            self._marker[0] = Stage.CALL.mark(i)
            reply, done, result = reply_to(call, lambda asked, i=i: self.handle(i).invoke(asked))  # type: ignore[misc]
            replies.append(reply)
            if done and call.recorded:
                episode = -1 if rows.phase[i] == Phase.UNSTARTED else rows.episode_index[i]
                position = episode, rows.steps_into_episode(i)
                notes.append(
                    (
                        i,
                        RecordedCall(
                            *position, call.kind, call.name, call.payload, is_setting(call, result)
                        ),
                    )
                )
                self.steps[i] = self.handle(i).env.step
        self._marker[0] = IDLE_MARK
        return replies, notes

    def close(self) -> None:
        for i, handle in enumerate(self.handles):
            if handle:
                self._marker[0] = Stage.CLOSE.mark(i)
                handle.close()
