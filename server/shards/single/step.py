"""A shard of single envs, stepped one after another. This is the hot path.

A step has two passes. The first steps every env into its row and checks the outputs. The second
begins new episodes; by then the step is whole in the slot, and survives a death in ``reset``.

At ten microseconds an env step, each call and lookup shows. So the loop over the envs is in
``speedups``, and ``step`` calls out only for what is unusual.
"""

import contextlib
import pickle
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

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
from envloom.server.slots.reward_vectors import store_vector
from envloom.server.slots.rows import Rows
from envloom.server.slots.transitions import PLAYING, Event
from envloom.shared.faults.status import Status
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import AGAIN, Stage, Start, idle_after
from envloom.shared.memory.fields import Phase
from envloom.shared.memory.info_codec import Infos, decode_infos
from envloom.shared.memory.mailbox import Mailboxes
from envloom.shared.spaces.casting import one_number
from envloom.shared.spaces.leaves import assemble
from envloom.shared.speedups import put_table, step_envs

_AFTER_STEPS = idle_after(Stage.STEP.mark(0xFF_FFFF))
_ENDED = int(Phase.ENDED)


class SingleShard(SingleEnvs):
    def __init__(self, context: ShardContext, envs: LiveEnvs, buffers: Buffers) -> None:
        super().__init__(context, envs, buffers)
        self._resets = Resets(self)
        self._indices = list(range(self.size))
        self._ended: list[int] = []  # in the step in hand
        self._infos: Infos = {}
        self._handlers = [
            (partial(self._take, x), partial(self._raised, x), x.step_infos.cell(0))
            for x in self.episodes.slots
        ]
        self._encoder = self._encoders[False]
        self._has_vectors = bool(self.layout.spec.reward_shape)
        self._checks_nan = not self.options.allow_nan
        self._checks_actions = self.options.check_actions
        leaves = self.layout.spec.action_leaves
        plain = len(leaves) == 1 and not (leaves[0].path or leaves[0].opaque)
        # Indexing this gives scalars, which are copies. Rows of arrays would be views.
        self._scalar_actions = self.actions[0] if plain and self.actions[0].ndim == 1 else None
        self._array_actions = self.actions[0] if plain else None

    def restart(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        self.take_stock(out)
        for i, start in starts.items():
            (self._resets.go_on if i in self.pending else self._resets.begin)(
                before, out, i, start, False
            )
        self._resets.send_infos(out)
        self.take_stock(out)
        if self.size > 1:  # a library may be imported only by the first reset
            self.context.builder.neighbours.warn_of_clashes()

    def step(self, before: Rows, out: Rows) -> None:
        self.open_step(before, out)
        actions = self._scalar_actions
        if actions is None:  # the envs get copies, which they may keep or change
            whole = self._array_actions
            actions = self._nested_actions() if whole is None else whole.copy()
        stepping = self._indices
        if self.resting or self.pending or self._checks_actions:
            stepping = self._choose(before, out, actions)
        ended, infos, marker = self._ended, self._infos, self.marker
        take, fail, cell = self._handlers[out.slot]
        step_envs(stepping, self.steppers, actions, marker, out.outputs, ended, infos, take, fail)
        marker[0] = _AFTER_STEPS
        suspect = self.episodes.account[out.slot]()
        is_plain = not (suspect or self.extras.active or self.pending)
        # The table's keys are those of infos that have been inspected.
        if not is_plain or (infos and not put_table(infos, self._encoder.table, cell)):
            self._inspect(before, out, stepping, infos, suspect)
        infos.clear()
        if self.resting or self.pending:
            self._show_events(before, out, ended)
        elif ended:
            for i in ended:
                self._finish(before, out, i)
        else:
            return
        ended.clear()
        if self._resets.infos:
            self._resets.send_infos(out)

    def step_some(self, before: Rows, out: Rows, moving: list[int]) -> None:
        everyone, chosen = self._indices, set(moving)
        resting = [i for i in self.resting if i not in chosen]
        pending = {i: self.pending.pop(i) for i in [*self.pending] if i not in chosen}
        self._indices, self.resting = moving, [i for i in self.resting if i in chosen]
        self.step(before, out)
        self._indices = everyone
        self.resting += resting
        self.pending |= pending
        self.episodes.hold(before, out, np.array([i for i in everyone if i not in chosen]))

    def _take(self, out: Rows, i: int, result: Any) -> None:
        """Store a step's result, of whatever types."""
        try:
            obs, reward, terminated, truncated, info = result
            if self._has_vectors:
                reward = store_vector(out, i, reward)
            out.reward[i] = reward if type(reward) is float else one_number(reward)
            self.writer.store_row(out, i, obs)  # at once, since the env may reuse its array
            if terminated or truncated:
                out.terminated[i], out.truncated[i] = terminated, truncated
                self._ended.append(i)
            if info:
                self._infos[i] = dict(info)
        except BaseException as error:
            self._fail(out, i, Status.BAD_OUTPUT, _explained(error, result))

    def _raised(self, out: Rows, i: int, error: BaseException) -> None:
        self._fail(out, i, step_status(error), error)

    def _finish(self, before: Rows, out: Rows, i: int) -> None:
        out.check_ending(i)
        if self.episodes.finish(out, i):
            self._resets.begin(before, out, i, ONWARD, True)
        else:
            self.resting.append(i)

    def _nested_actions(self) -> list[Any]:
        leaves = [
            {i: pickle.loads(x[i]) for i in self._indices} if isinstance(x, Mailboxes) else x.copy()
            for x in self.actions
        ]
        space, actions = self.layout.spec.action_space, [None] * self.size
        for i in self._indices:
            actions[i] = assemble(space, [leaf[i] for leaf in leaves])
        return actions

    def _choose(self, before: Rows, out: Rows, actions: Any) -> list[int]:
        """The envs that step."""
        for i, fault in self.pending.items():
            handle = self.envs.handles[i]
            if self.envs.cores[i].stale_in == before.episode_index[i]:
                continue
            if fault.row and handle and not handle.is_bare and saved_row(fault)["valid"]:
                # Its row is saved, but the wrappers have yet to see the step before that reset.
                self.marker[0] = Stage.RESTORE.mark(i)
                with contextlib.suppress(BaseException):
                    handle.step(actions[i])
        stepping = self._indices.copy()
        for i in {*self.resting, *self.pending}:
            del stepping[bisect_left(stepping, i)]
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
            self.marker[0] = i | AGAIN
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
            given = out.fields["vector.rewards64"][i] if self._has_vectors else out.reward[i]
            raise ValueError(f"reward: expected a finite float32 but received {given}")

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
            if before.phase[i] == _ENDED and i not in self.pending:
                self.episodes.pass_over(out, i)
                self._resets.begin(before, out, i, ONWARD, False)
                continue
            stepped = (phase := before.phase[i]) in PLAYING
            if i in saved:
                self._resets.go_on(before, out, i, ONWARD, stepped)
                continue
            if fault := self.pending.pop(i, None):
                event, code = event_of(fault), fault.code
                due = self.episodes.apply(before, out, i, phase, event, code, retire=fault.retire)
            else:
                due = self.episodes.apply(before, out, i, phase, Event.WAITED)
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
