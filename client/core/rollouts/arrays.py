"""A rollout's arrays: which there are, and where they lie."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from envloom.client.core.rollouts.policy_state import StateForm
from envloom.shared.memory.control import Reply
from envloom.shared.memory.layout import MemoryLayout

Arrays = dict[str, np.ndarray]
Entry = tuple[str, str, tuple[int, ...]]  # an array's name, its dtype, and the shape of one row's
_ALIGNMENT = 128
_OF_STEP = (
    *("rewards", "terminated", "truncated", "valid", "engine_status"),
    *("episode_return", "episode_length", "seat_rewards"),
)


class PackedPolicy(NamedTuple):
    key: int  # a hash of the structure
    structure: bytes  # a pickle of all but the weights; empty for those who have it
    weights: list[np.ndarray]  # bytes


class Request(NamedTuple):
    """What a transport is asked for. It has a policy, or each leaf's actions."""

    steps: int
    policy: PackedPolicy | None
    actions: list[np.ndarray]
    state_form: StateForm | None
    state: list[np.ndarray]  # its parts
    first_draw: int = 0  # numbers the first step's generator
    buffer: int = 0  # which of the lease's two takes the arrays

    def of_rows(self, rows: slice) -> Request:
        actions, state = [x[:, rows] for x in self.actions], [x[rows] for x in self.state]
        return self._replace(actions=actions, state=state)

    def state_entries(self) -> tuple[Entry, ...]:
        return tuple((f"state.{k}", x.dtype.str, x.shape[1:]) for k, x in enumerate(self.state))


class Result(NamedTuple):
    arrays: Mapping[str, np.ndarray]
    failure: Reply | None


def decision_fields(layout: MemoryLayout) -> dict[str, str]:
    """By array, the slot's field that it records before a step, and as ``next_`` after it."""
    found = {"actor": "actor"} | ({"masks": "masks"} if layout.mask_width else {})
    for k in range(len(layout.spec.obs_leaves)):
        found[f"obs.{k}"] = f"obs_i16.{k}" if f"obs_i16.{k}" in layout.slot_fields else f"obs.{k}"
    return found


def step_fields(layout: MemoryLayout) -> list[str]:
    return [x for x in layout.slot_fields if x in _OF_STEP or x.startswith("column.")]


def entries(layout: MemoryLayout) -> list[Entry]:
    """All but the policy's state and extras."""
    fields = {name: name for name in ("phase", *step_fields(layout))}
    for name, field in decision_fields(layout).items():
        fields[name] = fields[f"next_{name}"] = field
    found = [
        (name, np.dtype(shown.dtype).str, shown.shape)
        for name, source in fields.items()
        if (shown := layout.shown(source))
    ]
    leaves = enumerate(layout.spec.action_leaves)
    return found + [(f"actions.{k}", leaf.dtype.str, leaf.shape) for k, leaf in leaves]


class Plan:
    """Arrays ``[steps, rows, ...]``, one after another from byte ``start`` up to ``end``."""

    def __init__(self, start: int, steps: int, rows: int, wanted: Iterable[Entry]) -> None:
        self._places: list[tuple[str, tuple[int, ...], str, int]] = []
        self.end = start
        self.add(steps, rows, wanted)

    def add(self, steps: int, rows: int, wanted: Iterable[Entry]) -> None:
        for name, dtype, shape in wanted:
            start = -(-self.end // _ALIGNMENT) * _ALIGNMENT
            self._places.append((name, (steps, rows, *shape), dtype, start))
            self.end = start + steps * rows * math.prod(shape) * np.dtype(dtype).itemsize

    def arrays(self, memory: np.ndarray) -> Arrays:
        return {
            name: np.ndarray(shape, dtype, memory.data, start)
            for name, shape, dtype, start in self._places
        }


def plan_of(layout: MemoryLayout, steps: int, rows: int, state: Iterable[Entry]) -> Plan:
    """All but the extras. The state has two entries, which the steps write in turn."""
    plan = Plan(0, steps, rows, entries(layout))
    plan.add(2, rows, state)
    return plan


def rows_of(layout: MemoryLayout, workers: range) -> int:
    envs = sum(map(len, layout.shards[workers.start : workers.stop]))
    return envs * (len(layout.spec.agents) or 1)
