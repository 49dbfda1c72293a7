"""The envs of a shard of single envs: building, rebuilding, calling and closing them."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from envloom.server.observations import ObsWriter
from envloom.server.recovery import Verdict
from envloom.server.restoring import NotRestored, Restorer, apply_notes
from envloom.server.rows import Rows
from envloom.server.runner import Runner, is_setting
from envloom.server.shards.base import Briefing, Reply, Shard, died_in_call, reply_to
from envloom.server.traits import AgentTraits, Traits
from envloom.shared.buffers import Buffers
from envloom.shared.control import IDLE_MARK, Call, Stage
from envloom.shared.episode import Note
from envloom.shared.layout import Phase
from envloom.shared.spec import Spec
from envloom.shared.status import Status

_IN_AN_EPISODE = (Phase.RUNNING, Phase.FRESH)


class Roster:
    def __init__(self, shard: Shard) -> None:
        self._shard, self._job, self._marker = shard, shard.job, shard.marker
        self.runners: list[Runner | None] = [None] * shard.size
        self.steps: list[Any] = [None] * shard.size  # each env's bound `step`
        self.verdicts: dict[int, Verdict] = {}  # for the env's next step or reset to show
        self.unseeded: set[int] = set()  # envs whose random stream is not to be gone on from
        self.fresh: list[int] = []  # envs whose totals start again with the next step
        self.resting: list[int] = []  # envs that the next step passes over
        self._settings: dict[int, list[Note]] = {}  # for envs that are not built yet

    def attach(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self.writer = ObsWriter(buffers.layout.spec)
        self._find_traits()

    def _find_traits(self) -> None:
        kind = AgentTraits if self._buffers.layout.spec.agents else Traits
        self.traits = kind(self._buffers, filter(None, self.runners))

    def take_stock(self, rows: Rows) -> None:
        self.fresh = [i for i, phase in enumerate(rows.phase) if phase == Phase.FRESH]
        self.resting = [i for i, phase in enumerate(rows.phase) if phase > Phase.FRESH]
        self.unseeded.update(i for i in self.resting if rows.phase[i] == Phase.BROKEN)

    def build_all(self) -> Spec:
        first = None
        for i in range(len(self.runners)):
            self._marker[0] = Stage.BUILD.mark(i)
            spec = self._build(i).spec()
            first = first or spec
            self._shard.check_spec(i, spec, first, f"env {self._shard.env_id(0)}")
        self._marker[0] = IDLE_MARK
        assert first is not None
        return first

    def _build(self, i: int) -> Runner:
        runner = self.runners[i] = Runner.of(self._job.builder.build(self._job.envs[i]))
        self.steps[i] = runner.env.step
        return runner

    def runner(self, i: int) -> Runner:
        """Env ``i``, built now if its constructor failed or was skipped in a recovery."""
        runner = self.runners[i]
        if runner is None:
            runner = self._build(i)
            apply_notes(runner, self._settings.pop(i, []))
        return runner

    def recover(self, rows: Rows, briefing: Briefing) -> dict[int, str]:
        self.verdicts = dict(briefing.verdicts)
        lost: dict[int, str] = {}
        current: dict[int, deque[Note]] = {}
        for i in range(len(self.runners)):
            notes = briefing.notes.get(i, [])
            settings = [note for note in notes if note.episode < rows.episode_index[i]]
            current[i] = deque(notes[len(settings) :])
            self._settings[i] = settings
            if problem := self._rebuild(rows, i, briefing):
                lost[i] = problem

        deadline = time.monotonic() + self._shard.options.restore_timeout
        restorer = Restorer(self._shard.layout.spec, self._shard.journal, self._job.beat, deadline)
        for i, runner in enumerate(self.runners):
            self._marker[0] = Stage.RESTORE.mark(i)
            goes_on = rows.phase[i] in (*_IN_AN_EPISODE, Phase.ENDED) and i not in self.verdicts
            if runner and goes_on:
                try:
                    restorer.restore(runner, rows, i, current[i])
                except NotRestored as error:
                    lost[i] = str(error)
                except BaseException as error:
                    lost[i] = f"its replay raised {type(error).__name__}"
            if i in lost or not goes_on:
                self.unseeded.add(i)
                lasting = [note for note in current[i] if note.lasting]
                if runner:
                    apply_notes(runner, lasting)
                    runner.drain_events()
                else:
                    self._settings[i] += lasting
        self._marker[0] = IDLE_MARK

        lost = {
            i: why
            for i, why in lost.items()
            if rows.phase[i] in _IN_AN_EPISODE and i not in self.verdicts
        }
        self.verdicts.update(dict.fromkeys(lost, Verdict(Status.COLLATERAL, Stage.RESTORE)))
        self._find_traits()
        self.take_stock(rows)
        return lost

    def _rebuild(self, rows: Rows, i: int, briefing: Briefing) -> str | None:
        if i in briefing.abandoned:
            return "a worker died or hung over rebuilding it"
        if rows.phase[i] == Phase.RETIRED:
            return "it is retired"
        self._marker[0] = Stage.BUILD.mark(i)
        try:
            self.runner(i)
        except BaseException as error:  # its next reset tries again, and reports what happens
            return f"its constructor raised {type(error).__name__}"
        return None

    def call(
        self, rows: Rows, calls: dict[int, Call], command: int
    ) -> tuple[list[Reply], list[tuple[int, Note]]]:
        replies, notes = [], []
        for i, call in calls.items():
            verdict = self.verdicts.get(i)
            if verdict and verdict.command == command:
                replies.append(died_in_call(call, verdict))
                continue
            self._marker[0] = Stage.CALL.mark(i)
            reply, done, result = reply_to(call, lambda asked, i=i: self.runner(i).invoke(asked))  # type: ignore[misc]
            replies.append(reply)
            if done and call.recorded:
                episode = -1 if rows.phase[i] == Phase.UNSTARTED else rows.episode_index[i]
                position = episode, rows.steps_into_episode(i)
                notes.append(
                    (
                        i,
                        Note(
                            *position, call.kind, call.name, call.payload, is_setting(call, result)
                        ),
                    )
                )
                self.steps[i] = self.runner(i).env.step
        self._marker[0] = IDLE_MARK
        return replies, notes

    def close(self) -> None:
        for i, runner in enumerate(self.runners):
            if runner:
                self._marker[0] = Stage.CLOSE.mark(i)
                runner.close()
