"""A shard of single envs, stepped one after another. This is the hot path.

A step has two passes. The first steps every env into its row and checks the outputs. The second
begins new episodes; by then the step is whole in the slot, and survives a death in ``reset``.

At ten microseconds an env step, each call, lookup and NumPy operation shows. So `step` is one
long function that does the usual case itself, and calls out only for the others.
"""

import contextlib
import pickle
from collections.abc import Sequence
from math import hypot
from typing import Any

import numpy as np
from numpy import add, ndarray, vdot

from envloom.server.instances.live_envs import LiveEnvs
from envloom.server.shards.base import (
    FORBIDDEN,
    MAX_REWARD,
    ShardContext,
    event_of,
    saved_row,
    step_status,
)
from envloom.server.shards.single.envs import SingleEnvs
from envloom.server.shards.single.reset import ONWARD, Resets
from envloom.server.slots.rows import FEW, Rows
from envloom.server.slots.transitions import PLAYING, Event
from envloom.shared.faults.status import Status
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import Stage, Start, idle_after
from envloom.shared.memory.info_codec import Infos, decode_infos
from envloom.shared.memory.mailbox import Mailboxes
from envloom.shared.spaces.leaves import assemble

_AFTER_STEPS = idle_after(Stage.STEP.mark(0xFF_FFFF))


class SingleShard(SingleEnvs):
    def __init__(self, context: ShardContext, envs: LiveEnvs, buffers: Buffers) -> None:
        super().__init__(context, envs, buffers)
        self._resets = Resets(self)
        self._indices = range(self.size)
        self._ones = np.ones(self.size, np.uint32)
        self._checks_nan = not self.options.allow_nan
        self._checks_actions = self.options.check_actions
        leaves = self.layout.spec.action_leaves
        plain = len(leaves) == 1 and not (leaves[0].path or leaves[0].opaque)
        # Iterating this gives scalars, which are copies. Rows of arrays would be views.
        self._scalar_actions = self.actions[0] if plain and self.actions[0].ndim == 1 else None
        self._array_actions = self.actions[0] if plain else None

    def restart(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        self.take_stock(out)
        for i, start in starts.items():
            (self._resets.resume if i in self.pending else self._resets.begin)(
                before, out, i, start, False
            )
        self._resets.send_infos(out)
        self.take_stock(out)

    def step(self, before: Rows, out: Rows) -> None:
        ones = self._ones
        self.open_step(before, out)
        add(before.decision_ids, ones, out.decision_ids)
        actions = self._scalar_actions
        if actions is None:  # the envs get copies, which they may keep or change
            actions = (
                self._nested_actions()
                if self._array_actions is None
                else self._array_actions.copy()
            )
        stepping: Sequence[int] = self._indices
        if self.resting or self.pending or self._checks_actions:
            stepping = self._choose(before, out, actions)
            plan: Any = [(i, self.steps[i], actions[i], out.obs_rows[i]) for i in stepping]
        else:
            plan = zip(stepping, self.steps, actions, out.obs_rows)  # noqa: B905

        marker, rewards, writer = self.marker, out.reward, self.writer
        flat, dtype, shape = writer.flat, writer.dtype, writer.shape
        ended: list[int] = []
        infos: Infos = {}
        for i, step, action, row in plan:
            marker[0] = i
            try:
                result = step(action)
            except BaseException as error:
                self._fail(out, i, step_status(error), error)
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
                self._fail(out, i, Status.BAD_OUTPUT, _explained(error, result))
        marker[0] = _AFTER_STEPS

        # One sum per field finds that something is wrong. `_inspect` then finds in which row.
        few = len(rewards) <= FEW
        suspect = not (hypot(*rewards) if few else vdot(out.rewards64, out.rewards64) ** 0.5) < 1e38
        if self._checks_nan:
            for values in out.float_obs:
                total = sum(values) if type(values) is memoryview else vdot(values, values)
                suspect = suspect or total != total
        if infos or suspect or self.extras.active:
            self._inspect(before, out, stepping, infos, bool(suspect))

        add(before.returns, out.rewards64, out.returns)
        add(before.lengths, ones, out.lengths)
        if self.fresh:
            for i in self.fresh:
                out.episode_return[i] = rewards[i]
                out.episode_length[i] = 1
            self.fresh = []
        if self.resting or self.pending:
            self._show_events(before, out, ended)
        else:
            for i in ended:
                self._finish(before, out, i)
        if self._resets.infos:
            self._resets.send_infos(out)
        out.round_rewards()

    def _finish(self, before: Rows, out: Rows, i: int) -> None:
        out.check_ending(i)
        if self.episodes.finish(out, i):
            self._resets.begin(before, out, i, ONWARD, True)
        else:
            self.resting.append(i)

    def _nested_actions(self) -> list[Any]:
        leaves = [
            list(map(pickle.loads, x)) if isinstance(x, Mailboxes) else x.copy()
            for x in self.actions
        ]
        space = self.layout.spec.action_space
        return [assemble(space, [leaf[i] for leaf in leaves]) for i in self._indices]

    def _choose(self, before: Rows, out: Rows, actions: Any) -> list[int]:
        """The envs that step."""
        for i, fault in self.pending.items():
            handle = self.envs.handles[i]
            if fault.row and handle and not handle.is_bare and saved_row(fault)["valid"]:
                # Its row is saved, but the wrappers have yet to see the step before that reset.
                self.marker[0] = Stage.RESTORE.mark(i)
                with contextlib.suppress(BaseException):
                    handle.env.step(actions[i])
        passed_over = {*self.resting, *self.pending}
        stepping = [i for i in self._indices if i not in passed_over]
        if self._checks_actions:
            for i in stepping:
                if self.extras.forbids(before, i, actions[i]):
                    self._fail(out, i, Status.ACTION_ERROR, ValueError(FORBIDDEN))
            stepping = [i for i in stepping if i not in self.pending]
        return stepping

    def _inspect(
        self, before: Rows, out: Rows, stepped: Sequence[int], infos: Infos, suspect: bool
    ) -> None:
        """Find the bad numbers, read what else the envs offer, and send the infos."""
        extras = self.extras
        if not extras.active:
            extras.notice(infos.values())
        for i in stepped if suspect or extras.active else ():
            if i in self.pending:
                continue
            self.marker[0] = i
            try:
                if suspect:
                    self._refuse_bad_numbers(out, i)
                if extras.active:
                    extras.after_step(before, out, i, self.envs[i], infos.get(i, {}))
            except BaseException as error:
                self._fail(out, i, Status.BAD_OUTPUT, error)
        self.marker[0] = _AFTER_STEPS
        for i in self.pending:
            infos.pop(i, None)
        if infos and self.options.infos:
            for i, problem in self.put_infos(out.step_infos, infos, of_reset=False).items():
                self._fail(out, i, Status.BAD_OUTPUT, problem)

    def _refuse_bad_numbers(self, out: Rows, i: int) -> None:
        if self._checks_nan:
            self.writer.refuse_nan(out.obs, i)
        if not abs(out.reward[i]) <= MAX_REWARD:
            raise ValueError(f"reward: expected a finite float32 but received {out.reward[i]}")

    def _fail(self, out: Rows, i: int, code: Status, error: BaseException) -> None:
        self.pending[i] = self.record_fault(i, code, Stage.STEP, error)
        out.reward[i] = 0.0
        self.envs[i].forget_events()

    def _show_events(self, before: Rows, out: Rows, ended: list[int]) -> None:
        """End a step in which some envs faulted or rested, and reset those that are due."""
        others, self.resting = {*self.resting, *self.pending}, []
        if saved := {i: x.step_infos for i, x in self.pending.items() if x.row is not None}:
            infos = {i: x for i, data in saved.items() if (x := decode_infos(data).get(i))}
            self.put_infos(out.step_infos, decode_infos(out.step_infos[0]) | infos, of_reset=False)
        for i in sorted({*others, *ended}):
            if i not in others:
                self._finish(before, out, i)
                continue
            stepped = before.phase[i] in PLAYING
            if i in saved:
                self._resets.resume(before, out, i, ONWARD, stepped)
                continue
            if fault := self.pending.pop(i, None):
                due = self.episodes.apply(
                    before,
                    out,
                    i,
                    before.phase[i],
                    event_of(fault),
                    fault.code,
                    retire=fault.retire,
                )
            else:
                due = self.episodes.apply(before, out, i, before.phase[i], Event.WAITED)
            if due:
                self._resets.begin(before, out, i, ONWARD, stepped)
            else:
                self.resting.append(i)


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
