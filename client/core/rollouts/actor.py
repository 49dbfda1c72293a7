"""In a worker: asks the policy for each step's actions, and records the shard's rows."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from envloom.client.core.rollouts import arrays
from envloom.client.core.rollouts.arrays import Arrays, Entry, Plan
from envloom.client.core.rollouts.draws import Draws
from envloom.client.core.rollouts.outputs import actions_and_extras
from envloom.client.core.rollouts.policies import LoadedPolicy
from envloom.client.frames import Frame, SlotFrame
from envloom.client.keeping.batches import HandedFrame, Handout
from envloom.client.keeping.views import Habits, Views
from envloom.shared.checks import Integer
from envloom.shared.memory.buffers import KEPT, Buffers
from envloom.shared.memory.info_codec import NUMBERS
from envloom.shared.memory.rollout import Order, Outcome, RolloutMemory
from envloom.shared.spaces.actions import is_by_entity, read_actions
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
        self._is_plain = len(leaves) == 1 and not leaves[0].path

    def begin(self, order: Order) -> None:
        layout, lease = self._layout, order.lease
        self._order, self._details = order, (details := order.details)
        self._size = order.steps, arrays.rows_of(layout, lease)
        first = arrays.rows_of(layout, range(lease.start, self._worker))
        self._rows = slice(first, first + self._kept[0].num_rows)
        plan = Plan(0, *self._size, arrays.entries(layout))
        own, self._end = self._own_part(plan), plan.end
        decisions = arrays.decision_fields(layout).items()
        self._before = self._recorders([(own[name], field) for name, field in decisions])
        self._following = [(own[f"next_{name}"], field) for name, field in decisions]
        of_step = [(own[name], name) for name in arrays.step_fields(layout)]
        self._after = self._recorders(self._following + of_step)
        self._taken = [own[f"actions.{k}"] for k in range(len(self._actions))]
        self._extras: Arrays | None = None
        self._is_first = True
        if details.policy_key is not None:
            self._draws = Draws(details.seed, self._env_ids[0] - details.first_env_id)
            self._load_policy(details)

    def _recorders(self, wanted: list[tuple[np.ndarray, str]]) -> list[Callable[[int], None]]:
        """By slot, what copies these fields into a step of their arrays."""

        def afresh(frame: SlotFrame, step: int) -> None:
            for target, field in wanted:
                target[step] = frame.per_row(field)

        if self._layout.spec.agents:  # whose rows repeat some fields, and so are no views
            return [partial(afresh, frame) for frame in self._kept]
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
        self._function: Any = None
        with self._draws.borrowed(details.first_draw):  # a `__setstate__` may build a network
            self._policy.load(structure, weights)
        self._function = self._policy.function
        if torch := sys.modules.get("torch"):
            self._function = torch.no_grad()(lambda *x, policy=self._function: policy(*x))

    def record(self, step: int, slot: int) -> None:
        frame = self._kept[slot]
        self._after[slot](step)
        if self._layout.same_step and not all_zero(self._flags[slot]):
            ended = (frame.terminated | frame.truncated).nonzero()[0]
            for target, field in self._following:
                target[step, ended] = frame.per_row(f"final_{field}")[ended]

    def act(self, step: int, slot: int) -> None:
        self._before[slot](step)
        if self._details.policy_key is not None:
            try:
                self._ask_policy(step, slot)
            finally:
                self._shown[slot].take_back()
        for target, taken in zip(self._actions, self._taken, strict=True):
            target[...] = taken[step]

    def _ask_policy(self, step: int, slot: int) -> None:
        spec, shown = self._layout.spec, self._shown[slot]
        if self._is_first:  # the learner may have written to these rows, or an earlier attempt
            self._is_first = False
            for name, field in self._layout.slot_fields.items():
                if field.has_copy:
                    shown.source.per_env(name)[...] = self._kept[slot].per_env(name)
        result = self._draws.call(self._function, shown.batch(), self._details.first_draw + step)
        actions, extras = actions_and_extras(spec.action_space, result)
        target = self._actions[0]
        is_array = self._is_plain and type(actions) is np.ndarray
        if is_array and actions.dtype == target.dtype and actions.shape == target.shape:
            self._taken[0][step] = actions
        else:
            by_agent = spec.agents and is_by_entity(spec.action_space, actions)
            needed = shown.source.per_row("needs_action") if by_agent else None
            columns = read_actions(spec, actions, self._env_ids, needed)
            for taken, column in zip(self._taken, columns, strict=True):
                taken[step] = column
        if extras or self._extras != {}:
            self._record_extras(step, extras)

    def _record_extras(self, step: int, extras: dict[str, np.ndarray]) -> None:
        if self._extras is None:
            self._lay_out_extras(extras)
        assert self._extras is not None
        fits = extras.keys() == self._extras.keys() and all(
            (x.dtype, x.shape) == (self._extras[name].dtype, self._extras[name].shape[1:])
            for name, x in extras.items()
        )
        if not fits:
            raise _changed(self._entries, self._describe(extras))
        for name, values in extras.items():
            self._extras[name][step] = values

    def _lay_out_extras(self, extras: dict[str, np.ndarray]) -> None:
        """Every worker comes to the same places by itself. The learner checks that they did."""
        self._entries = self._describe(extras)
        earlier = self._outcomes[self._worker]  # of a worker that died in this rollout
        if earlier and pickle.loads(earlier).extras != self._entries:
            raise _changed(pickle.loads(earlier).extras, self._entries)
        self._extras = self._own_part(Plan(self._end, *self._size, self._entries))
        self._outcomes[self._worker] = pickle.dumps(Outcome(self._entries))

    def _describe(self, extras: dict[str, Any]) -> tuple[Entry, ...]:
        rows = self._kept[0].num_rows
        for name, values in extras.items():
            if values.dtype.kind not in "biufc" or values.shape[:1] != (rows,):
                raise ValueError(
                    f"extras[{name!r}]: expected numbers for {rows} rows but received "
                    f"{values.dtype} of shape {values.shape}"
                )
        return tuple((name, x.dtype.str, x.shape[1:]) for name, x in sorted(extras.items()))


def _changed(then: object, now: object) -> ValueError:
    return ValueError(f"extras: expected {then} at every step but received {now}")
