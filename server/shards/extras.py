"""What an env may offer beyond observations and rewards: masks, seats, columns and events.

A shard calls these hooks only while ``active``, so that a plain env pays nothing for them.
"""

from __future__ import annotations

import math
import numbers
import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.slots.rows import Rows
from envloom.shared.events import events_fingerprint, seen_by
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.layout import MAX_REWARD_COMPONENTS, Discovered, Phase, Total
from envloom.shared.spaces.casting import exact_array
from envloom.shared.spaces.masks import MaskShape


class Extras:
    def __init__(self, buffers: Buffers, handles: Iterable[EnvHandle]) -> None:
        self._layout = layout = buffers.layout
        self._options = options = layout.options
        self._found = buffers["found"].data
        self.mask_shape = MaskShape(layout.spec.action_space)
        self._mask_leaf = next(
            (
                k
                for k, leaf in enumerate(layout.spec.obs_leaves)
                if leaf.path == ("action_mask",) and math.prod(leaf.shape) == layout.mask_width
            ),
            None,
        )
        self._debug = options.layout == "debug"
        self._drains = bool(options.event_capacity or options.fingerprint_every or self._debug)
        self.due = False  # whether the command in hand fills the fingerprints
        self.keys = {"actor", "decision_kind", "decision_id"}
        masked = False
        if layout.mask_width:
            self.keys.add("action_mask")
            masked = self._mask_leaf is not None or any(x.action_masks for x in handles)
        if masked:  # for a later worker, which may have no env built when it asks
            self._found[Discovered.TRAITS] = 1
        self.active = bool(
            self._drains
            or self._found[Discovered.TRAITS]
            or layout.columns
            or layout.spec.seats
            or layout.spec.agents
        )

    def notice(self, infos: Iterable[dict[Any, Any]]) -> None:
        """Become active if one of these infos calls for it."""
        if not all(map(self.keys.isdisjoint, infos)):
            self.active = True
            self._found[Discovered.TRAITS] = 1

    def forbids(self, before: Rows, i: int, action: Any) -> bool:
        masks = before.fields.get("masks")
        return masks is not None and not self.mask_shape.allows(masks[i], action)

    def after_step(self, before: Rows, out: Rows, i: int, handle: EnvHandle, info: Any) -> None:
        fields = out.fields
        actor = fields["last_actor"][i] = before.fields["actor"][i]
        if "seat_rewards" in fields:
            rewards = fields["seat_rewards"]
            if "seat_rewards" in info:
                rewards[i] = _finite(info["seat_rewards"], rewards.shape[1:], "seat_rewards")
            else:
                rewards[i] = 0
                rewards[i, max(actor, 0)] = out.reward[i]
        self._read_step(out, i, info)
        self._read_decision(out, i, handle, info)
        self._take_events(out, i, handle, add=False)

    def after_reset(
        self, out: Rows, i: int, handle: EnvHandle, info: Any, *, stepped: bool
    ) -> None:
        """With ``stepped``, the row also holds the step that ended the episode before."""
        if not stepped:
            self._read_step(out, i, info)
            game = self._layout.spec.seats or "actor" in info
            out.fields["last_actor"][i] = -1 if game else 0
        self._read_decision(out, i, handle, info)
        self._take_events(out, i, handle, add=stepped)

    def after_fault(self, before: Rows, out: Rows, i: int, handle: EnvHandle | None) -> None:
        actor = out.fields["last_actor"][i] = before.fields["actor"][i]
        if "seat_rewards" in out.fields:
            out.fields["seat_rewards"][i, max(actor, 0)] = out.reward[i]
        if handle:
            handle.latest_events = []

    def _read_step(self, out: Rows, row: Any, info: Any) -> None:
        for key in self._layout.columns:
            column = out.fields[f"column.{key}"]
            shape = self._layout.slot_fields[f"column.{key}"].shape
            found = key in info
            column[row] = (
                exact_array(info[key], column.dtype, shape, f"info[{key!r}]") if found else 0
            )
        if self._debug:
            parts = info.get("reward_components", ())
            parts = list(parts.values() if isinstance(parts, dict) else parts)
            if len(parts) > MAX_REWARD_COMPONENTS:
                raise ValueError(
                    f"reward_components: expected at most {MAX_REWARD_COMPONENTS} but received "
                    f"{len(parts)}"
                )
            target = out.fields["reward_components"][row]
            target[:] = 0
            target[: len(parts)] = _finite(parts, (len(parts),), "reward_components")
            if len(parts) > self._found[Discovered.REWARD_COMPONENTS]:
                self._found[Discovered.REWARD_COMPONENTS] = len(parts)

    def _read_decision(self, out: Rows, i: int, handle: EnvHandle, info: Any) -> None:
        fields = out.fields
        if self._layout.mask_width:
            self._read_mask(out, i, handle.action_masks() if handle.action_masks else None, info)
        fields["actor"][i] = _number(info, "actor", -1, 127, -1 if self._layout.spec.seats else 0)
        fields["decision_kind"][i] = _number(info, "decision_kind", -1, 127, -1)
        out.decision_id[i] = _number(info, "decision_id", 0, 0xFFFF_FFFF, out.decision_id[i])
        self._fingerprint_state(out, i, handle)

    def _fingerprint_state(self, out: Rows, i: int, handle: EnvHandle) -> None:
        if self.due:
            state = bytes(handle.state_bytes()) if handle.state_bytes else out.obs_bytes(i)
            out.fields["state_fingerprint"][i] = hash_bytes(state)

    def _read_mask(self, out: Rows, row: Any, mask: Any, info: Any) -> None:
        if mask is None:
            mask = info.get("action_mask")
        if mask is None and self._mask_leaf is not None:
            mask = out.obs[self._mask_leaf][row]
        if mask is None:
            out.fields["masks"][row] = True
            return
        try:
            out.fields["masks"][row] = self.mask_shape.row(mask)
        except ValueError as error:
            raise ValueError(f"{error}; layout='minimal_nomask' ignores masks") from None
        if not self._found[Discovered.MASKS]:
            self._found[Discovered.MASKS] = 1

    def _take_events(self, out: Rows, i: int, handle: EnvHandle, *, add: bool) -> None:
        """With ``add``, they go after those of the step that the row already holds."""
        if not self._drains:
            return
        new, dropped = handle.drain_events()
        handle.latest_events = handle.latest_events + new if add else new
        if self.due:
            out.fields["events_fingerprint"][i] = events_fingerprint(handle.latest_events)
        if capacity := self._options.event_capacity:
            kept = out.fields["events"][i] if add else b""
            events = pickle.loads(kept) + new if kept else new
            out.totals[Total.EVENT_OVERFLOWS] += dropped + max(len(events) - capacity, 0)
            events = events[-capacity:]
            out.fields["events"][i] = pickle.dumps(events, 5) if events else b""
            for row, seat in self._viewers(out, i):
                codes = out.fields["event_codes"][row]
                codes[:] = 0
                codes[: len(events)] = [event.type_id for event in seen_by(events, seat)]
            out.fields["event_counts"][i] = len(events)

    def _viewers(self, out: Rows, i: int) -> list[tuple[Any, int]]:
        return [(i, int(out.fields["actor"][i]))]


class AgentExtras(Extras):
    """For simultaneous agents: the same, and a row of its own for each agent."""

    def forbids(self, before: Rows, i: int, action: Any) -> bool:
        if "masks" not in before.fields:
            return False
        return any(
            not self.mask_shape.allows(before.fields["masks"][i, agent], entry_of(action, agent))
            for agent in np.flatnonzero(before.fields["needs_action"][i]).tolist()
        )

    def after_step(self, before: Rows, out: Rows, i: int, handle: EnvHandle, info: Any) -> None:
        fields, outcome = out.fields, handle.env.outcome
        acted = before.fields["needs_action"][i]
        _finite(outcome.rewards, acted.shape, "rewards")
        fields["agent.terminated"][i] = outcome.terminated
        fields["agent.truncated"][i] = outcome.truncated
        fields["agent.valid"][i] = acted
        self._pay(before, out, i, outcome.rewards)
        born = outcome.live & ~acted
        fields["agent.episode_return"][i, born] = fields["agent.episode_length"][i, born] = 0
        self._read_agents(out, i, handle, info, step=True)
        self._take_events(out, i, handle, add=False)
        ended = np.flatnonzero(outcome.terminated | outcome.truncated)
        for final, current in out.finals:
            if final.ndim > 1:
                final[i, ended] = current[i, ended]

    def after_reset(
        self, out: Rows, i: int, handle: EnvHandle, info: Any, *, stepped: bool
    ) -> None:
        if not stepped:
            out.fields["agent.episode_return"][i] = out.fields["agent.episode_length"][i] = 0
        self._read_agents(out, i, handle, info, step=not stepped)
        self._take_events(out, i, handle, add=stepped)

    def after_fault(self, before: Rows, out: Rows, i: int, handle: EnvHandle | None) -> None:
        super().after_fault(before, out, i, handle)
        acted = out.fields["agent.truncated"][i] = before.fields["needs_action"][i]
        out.fields["needs_action"][i] = False
        self._pay(before, out, i, acted * out.reward[i])

    def _pay(self, before: Rows, out: Rows, i: int, rewards: np.ndarray) -> None:
        fields, goes_on = out.fields, before.phase[i] != Phase.FRESH
        fields["agent.rewards"][i] = fields["agent.rewards64"][i] = rewards
        for name, gain in ("return", rewards), ("length", before.fields["needs_action"][i]):
            name = f"agent.episode_{name}"
            fields[name][i] = before.fields[name][i] * goes_on + gain

    def _read_agents(self, out: Rows, i: int, handle: EnvHandle, info: Any, *, step: bool) -> None:
        out.fields["needs_action"][i] = handle.env.outcome.live
        for agent in range(len(self._layout.spec.agents)):
            own = info.get(agent, {})
            if step:
                self._read_step(out, (i, agent), own)
            if self._layout.mask_width:
                self._read_mask(out, (i, agent), None, own)
        self._fingerprint_state(out, i, handle)

    def _viewers(self, out: Rows, i: int) -> list[tuple[Any, int]]:
        return [((i, agent), agent) for agent in range(len(self._layout.spec.agents))]


def entry_of(batched: Any, index: int) -> Any:
    if isinstance(batched, dict):
        return {key: entry_of(part, index) for key, part in batched.items()}
    if isinstance(batched, tuple):
        return tuple(entry_of(part, index) for part in batched)
    return batched[index]


def _number(info: Any, key: str, low: int, high: int, default: int) -> int:
    value = info.get(key)
    # An env that has never heard of envloom may use the key for something else.
    if value is None or not isinstance(value, numbers.Integral):
        return default
    if not low <= int(value) <= high:
        raise ValueError(f"info[{key!r}]: expected {low} to {high} but received {value}")
    return int(value)


def _finite(values: Any, shape: tuple[int, ...], what: str) -> np.ndarray:
    array = exact_array(values, np.dtype(np.float32), shape, what)
    if not np.isfinite(array).all():
        raise ValueError(f"{what}: expected finite numbers but received {array}")
    return array
