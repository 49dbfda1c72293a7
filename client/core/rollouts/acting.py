"""One step of a rollout for some rows: asking the policy, and recording what the rows showed."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from envloom.client.batch import Batch
from envloom.client.core.rollouts import arrays
from envloom.client.core.rollouts.arrays import Arrays, Entry
from envloom.client.core.rollouts.outputs import WithExtras, actions_and_extras
from envloom.client.core.rollouts.policy_state import StateForm
from envloom.client.frames import Frame
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.spaces.actions import is_by_entity, read_actions

Wanted = list[tuple[np.ndarray, str]]  # a rollout's arrays, each with the field that fills it


class Record:
    """Some rows of a rollout's arrays, and which fields fill them before and after a step."""

    def __init__(self, layout: MemoryLayout, own: Arrays) -> None:
        decisions = arrays.decision_fields(layout).items()
        self.before = [(own[name], field) for name, field in decisions] + [(own["phase"], "phase")]
        self._following = [(own[f"next_{name}"], field) for name, field in decisions]
        self.after = self._following + [(own[name], name) for name in arrays.step_fields(layout)]
        self.actions = [own[f"actions.{k}"] for k in range(len(layout.spec.action_leaves))]
        self.states = [array for name, array in own.items() if name.startswith("state.")]

    def put_finals(self, frame: Frame, step: int) -> None:
        """Under ``same_step``, make an ended episode's last state the successor."""
        ended = (frame.terminated | frame.truncated).nonzero()[0]
        for target, field in self._following if len(ended) else ():
            target[step, ended] = frame.per_row(f"final_{field}")[ended]


def copy_fields(wanted: Wanted, frame: Frame, step: int) -> None:
    for target, field in wanted:
        target[step] = frame.per_row(field)


class Acting:
    """A policy at work on some rows. What it returns is checked, and goes into their record.

    A step reads one of the state's two entries and writes the other. So a worker that replaces a
    dead one finds the state that goes with the last step that was committed.
    """

    def __init__(
        self,
        policy: Callable[..., Any],
        layout: MemoryLayout,
        env_ids: Sequence[int],
        record: Record,
        state_form: StateForm | None,
        lay_out: Callable[[tuple[Entry, ...]], Arrays],
    ) -> None:
        """``lay_out`` gives these rows' arrays for the extras, once the policy has shown them."""
        if torch := sys.modules.get("torch"):
            policy = torch.no_grad()(lambda *given, inner=policy: inner(*given))
        self._policy, self._spec, self._env_ids = policy, layout.spec, env_ids
        self._record, self._form, self._lay_out = record, state_form, lay_out
        leaves, first = layout.spec.action_leaves, record.actions[0]
        self._rows = first.shape[1]
        is_plain = len(leaves) == 1 and not leaves[0].path
        self._plain = (first.dtype, first.shape[1:]) if is_plain else None
        self._entries: tuple[Entry, ...] = ()
        self._extras: Arrays | None = None

    def act(self, step: int, batch: Batch, rng: np.random.Generator) -> None:
        spec, taken = self._spec, self._record.actions
        needed = batch.needs_action.copy() if spec.agents else None
        result = self._policy(batch, rng) if self._form is None else self._recur(step, batch, rng)
        actions, extras = actions_and_extras(spec.action_space, result)
        if type(actions) is np.ndarray and (actions.dtype, actions.shape) == self._plain:
            taken[0][step] = actions
        else:
            needed = needed if spec.agents and is_by_entity(spec.action_space, actions) else None
            columns = read_actions(spec, actions, self._env_ids, needed)
            for target, column in zip(taken, columns, strict=True):
                target[step] = column
        if extras or self._extras != {}:
            self._record_extras(step, extras)

    def _recur(self, step: int, batch: Batch, rng: np.random.Generator) -> Any:
        form, states = self._form, self._record.states
        assert form is not None
        result = self._policy(batch, rng, form.build([x[step & 1].copy() for x in states]))
        if not (isinstance(result, tuple) and len(result) == 3):
            raise TypeError(
                "a policy with a state must return (actions, extras, state) but returned "
                f"{result!r:.80}"
            )
        actions, extras, state = result
        if not isinstance(extras, Mapping | None):
            raise TypeError(f"extras: expected a dict but received {extras!r:.80}")
        form.write(state, [x[1 - (step & 1)] for x in states])
        return WithExtras(actions, extras or {})

    def _record_extras(self, step: int, extras: dict[str, np.ndarray]) -> None:
        if self._extras is None:
            self._entries = self._describe(extras)
            self._extras = self._lay_out(self._entries)
        fits = extras.keys() == self._extras.keys() and all(
            (x.dtype, x.shape) == (self._extras[name].dtype, self._extras[name].shape[1:])
            for name, x in extras.items()
        )
        if not fits:
            raise changed_extras(self._entries, self._describe(extras))
        for name, values in extras.items():
            self._extras[name][step] = values

    def _describe(self, extras: dict[str, Any]) -> tuple[Entry, ...]:
        for name, values in extras.items():
            if values.dtype.kind not in "biufc" or values.shape[:1] != (self._rows,):
                raise ValueError(
                    f"extras[{name!r}]: expected numbers for {self._rows} rows but received "
                    f"{values.dtype} of shape {values.shape}"
                )
        return tuple((name, x.dtype.str, x.shape[1:]) for name, x in sorted(extras.items()))


def changed_extras(then: object, now: object) -> ValueError:
    return ValueError(f"extras: expected {then} at every step but received {now}")
