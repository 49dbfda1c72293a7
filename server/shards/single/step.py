"""A shard of single envs, stepped one after another. This is the hot path.

A step has two passes. The first, here, steps every env into its row and checks the outputs. The
second, in `turnover`, begins new episodes; by then the step is whole in the slot, and survives a
death in ``reset``.

At ten microseconds an env step, each call, lookup and NumPy operation shows. So `step` is one
long function that does the usual case itself, and calls out only for the others.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from math import hypot
from typing import Any

import numpy as np
from numpy import add, ndarray, vdot

from envloom.server.shards.base import (
    FORBIDDEN,
    MAX_REWARD,
    RecoveryPlan,
    Reply,
    Shard,
    ShardContext,
    step_status,
)
from envloom.server.shards.single.envs import Roster
from envloom.server.shards.single.reset import Turnover
from envloom.server.slots.derived_fields import fingerprints_due
from envloom.server.slots.obs_writer import FEW
from envloom.server.slots.rows import Rows
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.faults.status import Status
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import IDLE_MARK, Call, Stage, Start
from envloom.shared.memory.info_codec import Infos
from envloom.shared.memory.mailbox import Mailboxes
from envloom.shared.spaces.leaves import assemble
from envloom.shared.spaces.spec import Spec


class SinglesShard(Shard):
    def __init__(self, job: ShardContext) -> None:
        super().__init__(job)
        self._roster = Roster(self)

    def start(self) -> Spec:
        return self._roster.build_all()

    def attach(self, buffers: Buffers) -> None:
        super().attach(buffers)
        self._roster.attach(buffers)
        self._turnover = Turnover(self, self._roster)
        self._indices = range(self.size)
        self._ones = np.ones(self.size, np.uint32)
        self._checks_nan, self._checks_actions = (
            not self.options.allow_nan,
            self.options.check_actions,
        )
        leaves = self.layout.spec.action_leaves
        plain = len(leaves) == 1 and not (leaves[0].path or leaves[0].opaque)
        # Iterating this gives scalars, which are copies. Rows of arrays would be views.
        self._scalar_actions = self.actions[0] if plain and self.actions[0].ndim == 1 else None
        self._array_actions = self.actions[0] if plain else None
        self._failed: dict[int, bool] = {}  # in this step, and whether each must retire

    def recover(self, rows: Rows, briefing: RecoveryPlan) -> dict[int, str]:
        return self._roster.recover(rows, briefing)

    def reset(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        self._turnover.reset(before, out, starts)

    def call(
        self, rows: Rows, calls: dict[int, Call], command: int
    ) -> tuple[list[Reply], list[tuple[int, RecordedCall]]]:
        return self._roster.call(rows, calls, command)

    def close(self) -> None:
        self._roster.close()

    def step(self, before: Rows, out: Rows) -> None:
        roster, ones = self._roster, self._ones
        self.open_step(before, out)
        add(before.decision_ids, ones, out.decision_ids)
        actions = self._scalar_actions
        if actions is None:  # the envs get copies, which they may keep or change
            actions = (
                self._nested_actions()
                if self._array_actions is None
                else self._array_actions.copy()
            )
        stepping: Any = self._indices
        unusual = roster.resting or roster.verdicts or self._checks_actions
        if unusual:
            stepping = self._choose(before, out, actions)
            plan: Any = [(i, roster.steps[i], actions[i], out.obs_rows[i]) for i in stepping]
        else:
            plan = zip(stepping, roster.steps, actions, out.obs_rows)  # noqa: B905

        marker, rewards, writer = self.marker, out.reward, roster.writer
        flat, dtype, shape = writer.flat, writer.dtype, writer.shape
        ended: list[int] = []
        infos: Infos = {}
        for i, step, action, row in plan:
            marker[0] = i
            try:
                result = step(action)
            except BaseException as error:
                self._fail(before, out, i, step_status(error), error)
                continue
            try:
                obs, rewards[i], terminated, truncated, info = result
                # Copied at once, since the env may reuse its array.
                if flat:
                    try:
                        row[:] = obs  # a memoryview takes only its own dtype and shape
                    except Exception:
                        writer.store(out.obs, i, obs)
                elif type(obs) is ndarray and obs.dtype is dtype and obs.shape == shape:
                    row[...] = obs
                else:
                    writer.store(out.obs, i, obs)
                if terminated or truncated:
                    out.terminated[i], out.truncated[i] = terminated, truncated
                    ended.append(i)
                if info:
                    infos[i] = dict(info)
            except BaseException as error:
                self._fail(before, out, i, Status.BAD_OUTPUT, _explained(error, result))
        marker[0] = IDLE_MARK

        # One sum per column finds that something is wrong. `_inspect` then finds in which row.
        few = len(rewards) <= FEW
        suspect = not (hypot(*rewards) if few else vdot(out.rewards64, out.rewards64) ** 0.5) < 1e38
        if self._checks_nan:
            for values in out.float_obs:
                total = sum(values) if type(values) is memoryview else vdot(values, values)
                suspect = suspect or total != total
        if infos or suspect or roster.traits.active:
            self._inspect(before, out, stepping, infos, suspect)

        out.round_rewards()
        add(before.returns, out.rewards64, out.returns)
        add(before.lengths, ones, out.lengths)
        if roster.fresh:
            for i in roster.fresh:
                out.episode_return[i] = rewards[i]
                out.episode_length[i] = 1
            roster.fresh = []
        if unusual or self._failed:
            failed, self._failed = self._failed, {}
            self._turnover.after_unusual_step(before, out, ended, failed)
        elif ended:
            self._turnover.after_step(before, out, ended)

    def _nested_actions(self) -> list[Any]:
        columns = [
            list(map(pickle.loads, x)) if isinstance(x, Mailboxes) else x.copy()
            for x in self.actions
        ]
        space = self.layout.spec.action_space
        return [assemble(space, [column[i] for column in columns]) for i in self._indices]

    def _choose(self, before: Rows, out: Rows, actions: Any) -> list[int]:
        """Write the rows of the envs that do not step, and return the others."""
        roster = self._roster
        resting = set(roster.resting)
        passed_over = {*resting, *roster.verdicts}
        for i in passed_over:
            verdict = roster.verdicts.get(i)
            if verdict and verdict.row is None and i not in resting:
                self._show_fault(before, out, i, verdict.code, retire=verdict.retire)
            else:
                out.sit_out(before, i)
        stepping = [i for i in self._indices if i not in passed_over]
        if self._checks_actions:
            for i in stepping:
                if roster.traits.forbids(before, i, actions[i]):
                    error = ValueError(FORBIDDEN)
                    self._fail(before, out, i, Status.ACTION_ERROR, error)
            stepping = [i for i in stepping if i not in self._failed]
        return stepping

    def _inspect(
        self, before: Rows, out: Rows, stepped: Iterable[int], infos: Infos, suspect: Any
    ) -> None:
        """Find the bad numbers, read what else the envs offer, and send the infos."""
        traits = self._roster.traits
        if not traits.active:
            traits.notice(infos.values())
        traits.due = bool(self.options.fingerprint_every) and fingerprints_due(self.layout, out)
        for i in stepped if suspect or traits.active else ():
            if i in self._failed:
                continue
            self.marker[0] = i
            try:
                if suspect:
                    self._refuse_bad_numbers(out, i)
                if traits.active:
                    traits.after_step(before, out, i, self._roster.handle(i), infos.get(i, {}))
            except BaseException as error:
                self._fail(before, out, i, Status.BAD_OUTPUT, error)
        self.marker[0] = IDLE_MARK
        for i in self._failed:
            infos.pop(i, None)
        if infos and self.options.infos:
            for i, problem in self.put_infos(out.step_infos, infos, of_reset=False).items():
                self._fail(before, out, i, Status.BAD_OUTPUT, problem)

    def _refuse_bad_numbers(self, out: Rows, i: int) -> None:
        if self._checks_nan:
            self._roster.writer.refuse_nan(out.obs, i)
        if not abs(out.reward[i]) <= MAX_REWARD:
            raise ValueError(f"reward: expected a finite float32 but received {out.reward[i]}")

    def _fail(self, before: Rows, out: Rows, i: int, code: Status, error: BaseException) -> None:
        retire = self.report(i, code, Stage.STEP, error)
        self._show_fault(before, out, i, code, retire=retire)

    def _show_fault(self, before: Rows, out: Rows, i: int, code: int, *, retire: bool) -> None:
        out.sit_out(before, i)
        out.status[i] = code
        out.truncated[i] = True
        out.reward[i] = 0.0 if code == Status.COLLATERAL else self.options.fault_reward
        self._roster.traits.after_fault(before, out, i, self._roster.handles[i])
        self._roster.unseeded.add(i)
        self._failed[i] = retire


def _explained(error: BaseException, result: Any) -> BaseException:
    """Python's own words for a failed unpacking or store do not say which value was wrong."""
    if not isinstance(result, (tuple, list)) or len(result) != 5:
        received = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        return TypeError(
            "expected step to return (obs, reward, terminated, truncated, info) but received "
            + received
        )
    if "memoryview" in str(error):
        return TypeError(f"reward: expected a number but received {result[1]!r:.80}")
    return error
