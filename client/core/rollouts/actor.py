"""In a worker: asks the policy for each step's actions, and records the shard's rows."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from envloom.client.core.rollouts import arrays
from envloom.client.core.rollouts.acting import Acting, Record, Wanted, changed_extras, copy_fields
from envloom.client.core.rollouts.arrays import Arrays, Entry, Plan
from envloom.client.core.rollouts.draws import Draws
from envloom.client.core.rollouts.policies import LoadedPolicy
from envloom.client.core.rollouts.policy_state import StateForm
from envloom.client.frames import Frame, SlotFrame
from envloom.client.keeping.batches import HandedFrame, Handout
from envloom.client.keeping.views import Habits, Views
from envloom.shared.checks import Integer
from envloom.shared.memory.buffers import KEPT, Buffers
from envloom.shared.memory.info_codec import NUMBERS
from envloom.shared.memory.rollout import Order, Outcome, RolloutMemory
from envloom.shared.speedups import all_zero, copy_step

_PLAIN = {*NUMBERS, str, np.ndarray}


class Details(NamedTuple):
    """What an actor needs beside its order. The policy's structure comes before its weights."""

    policy_stretch: range
    arrays_stretch: range
    policy_key: int | None  # None: the actions are in their arrays already
    structure_end: int
    weights_end: int
    seed: int
    first_draw: int
    first_env_id: int
    state_form: StateForm | None
    state: tuple[Entry, ...]


class _LaidOut(NamedTuple):
    """A shard's part of a rollout's arrays, and by slot what records a step in them."""

    shape: object  # all that the arrays' places follow from
    end: int
    record: Record
    before: list[Callable[[int], None]]
    after: list[Callable[[int], None]]


class _ShownFrame(HandedFrame):
    """The rows as the policy sees them, whose classes are copies of those that the envs have."""

    def __init__(self, policy: LoadedPolicy, source: Frame, views: Views) -> None:
        super().__init__(source, views)
        self._policy = policy

    def info(self, row: Integer, *, final: bool) -> dict[Any, Any]:
        info = super().info(row, final=final)
        is_plain = _PLAIN.issuperset(map(type, [*info, *info.values()]))
        return info if is_plain else self._policy.copies.adopt(info)


class ShardActor:
    def __init__(self, buffers: Buffers, worker: int, memory: RolloutMemory) -> None:
        self._layout = layout = buffers.layout
        self._worker, self._memory, self._outcomes = worker, memory, buffers["outcomes"]
        own, envs = range(worker, worker + 1), layout.shards[worker]
        self._policy = LoadedPolicy()
        habits, kind = Habits(copies=False), partial(_ShownFrame, self._policy)
        self._shown = [Handout(SlotFrame(buffers, slot, own), habits, kind) for slot in (0, 1)]
        self._kept = [SlotFrame(buffers, slot + KEPT, own) for slot in (0, 1)]
        self._flags = [[x.terminated.data, x.truncated.data] for x in self._kept]
        self._env_ids = [layout.first_env_id + env for env in envs]
        rows, leaves = self._kept[0].num_rows, layout.spec.action_leaves
        pairs = zip(buffers.actions(envs), leaves, strict=True)
        self._actions = [target.reshape(rows, *leaf.shape) for target, leaf in pairs]
        self._laid_out: dict[range, _LaidOut] = {}  # by stretch, for the next rollout there

    def begin(self, order: Order) -> None:
        self._details = details = order.details
        shape, known = (order.lease, order.steps, details.state), self._laid_out
        self._size = order.steps, arrays.rows_of(self._layout, order.lease)
        first = arrays.rows_of(self._layout, range(order.lease.start, self._worker))
        self._rows = slice(first, first + self._kept[0].num_rows)
        if details.arrays_stretch not in known or known[details.arrays_stretch].shape != shape:
            plan = arrays.plan_of(self._layout, *self._size, details.state)
            record = Record(self._layout, self._own_part(plan))
            recorders = self._recorders(record.before), self._recorders(record.after)
            known[details.arrays_stretch] = _LaidOut(shape, plan.end, record, *recorders)
        _, self._end, self._record, self._before, self._after = known[details.arrays_stretch]
        self._is_first = True
        self._acting: Acting | None = None
        if details.policy_key is not None:
            self._draws = Draws(details.seed, self._env_ids[0] - details.first_env_id)
            self._load_policy(details)

    def _recorders(self, wanted: Wanted) -> list[Callable[[int], None]]:
        """By slot, what copies these fields into a step of their arrays."""
        if self._layout.spec.agents:  # whose rows repeat some fields, and so are no views
            return [partial(copy_fields, wanted, frame) for frame in self._kept]
        return [
            partial(copy_step, [(x, frame.per_row(field)) for x, field in wanted if x.size])
            for frame in self._kept
        ]

    def _own_part(self, plan: Plan) -> Arrays:
        whole = plan.arrays(self._memory.take(self._details.arrays_stretch, plan.end))
        return {name: array[:, self._rows] for name, array in whole.items()}

    def _load_policy(self, details: Details) -> None:
        memory = self._memory.take(details.policy_stretch, details.weights_end)
        structure, weights = np.split(memory, [details.structure_end])
        with self._draws.borrowed(details.first_draw):  # a `__setstate__` may build a network
            self._policy.load(structure, weights)
        self._acting = Acting(
            self._policy.function,
            self._layout,
            self._env_ids,
            self._record,
            details.state_form,
            self._lay_out_extras,
        )

    def record(self, step: int, slot: int) -> None:
        self._after[slot](step)
        if self._layout.same_step and not all_zero(self._flags[slot]):
            self._record.put_finals(self._kept[slot], step)

    def act(self, step: int, slot: int) -> None:
        self._before[slot](step)
        if self._acting:
            try:
                self._ask_policy(self._acting, step, self._shown[slot], self._kept[slot])
            finally:
                self._shown[slot].take_back()
        for target, taken in zip(self._actions, self._record.actions, strict=True):
            target[...] = taken[step]

    def _ask_policy(self, acting: Acting, step: int, shown: Handout, kept: Frame) -> None:
        if self._is_first:  # the learner may have written to these rows, or an earlier attempt
            self._is_first = False
            for name, field in self._layout.slot_fields.items():
                if field.has_copy:
                    shown.source.per_env(name)[...] = kept.per_env(name)
        self._draws.call(partial(acting.act, step), shown.batch(), self._details.first_draw + step)

    def _lay_out_extras(self, entries: tuple[Entry, ...]) -> Arrays:
        """Every worker comes to the same places by itself. The learner checks that they did."""
        earlier = self._outcomes[self._worker]  # of a worker that died in this rollout
        if earlier and pickle.loads(earlier).extras != entries:
            raise changed_extras(pickle.loads(earlier).extras, entries)
        own = self._own_part(Plan(self._end, *self._size, entries))
        self._outcomes[self._worker] = pickle.dumps(Outcome(entries))
        return own
