"""What an env may offer beyond observations and rewards: masks, seats, columns and events.

One table of info keys serves single envs and batched infos. A shard calls in here only while
``active``, so that a plain env pays nothing.
"""

import math
import numbers
import pickle
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast
from zlib import crc32

import numpy as np

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.slots.rows import Index, Rows
from envloom.shared.events import events_fingerprint, seen_by
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.fields import MAX_REWARD_COMPONENTS, Discovered, Phase, Total
from envloom.shared.memory.vector_infos import Info, split_infos
from envloom.shared.spaces.casting import exact_array
from envloom.shared.spaces.leaves import entry_of
from envloom.shared.spaces.masks import MaskShape

Place = Index | slice | tuple[int, int]  # some envs, or an env and one of its agents
Ask = Callable[[], Any] | None  # an env's `action_masks`
_RANGES = {"actor": (-1, 127), "decision_kind": (-1, 127), "decision_id": (0, 0xFFFF_FFFF)}


class InfoKey(NamedTuple):
    name: str
    field: str
    default: int | None  # None: what the row holds already
    # Checks the key's value, or many stacked, for the place that it is to fill. None leaves that.
    read: Callable[[str, Any, np.ndarray], Any]


class Extras:
    def __init__(self, buffers: Buffers, handles: Iterable[EnvHandle]) -> None:
        layout, options, spec = buffers.layout, buffers.layout.options, buffers.layout.spec
        self._layout, self._discovered = layout, buffers["discovered"].data
        self._mask_shape = MaskShape(spec.action_space)
        self._mask_leaves = [
            k
            for k, leaf in enumerate(spec.obs_leaves)
            if leaf.path == ("action_mask",) and math.prod(leaf.shape) == layout.mask_width > 0
        ]
        self._drains = not {"event_counts", "events_fingerprint"}.isdisjoint(layout.slot_fields)
        self._checks_state = not spec.foreign or self._drains
        self._lenient = spec.foreign and not options.check_actions
        self.due = False  # whether the command in hand fills the fingerprints

        of_step = [
            *(InfoKey(name, f"column.{name}", 0, _column) for name in layout.columns),
            InfoKey("seat_rewards", "seat_rewards", None, _finite),
            InfoKey("reward_components", "reward_components", 0, self._components),
        ]
        of_decision = [
            InfoKey("action_mask", "masks", None if self._mask_leaves else 1, self._mask),
            InfoKey("actor", "actor", -1 if spec.seats else 0, _integer),
            InfoKey("decision_kind", "decision_kind", -1, _integer),
            InfoKey("decision_id", "decision_id", None, _integer),
        ][: 1 if spec.agents else None]  # agents do not take turns
        self._step_keys = [x for x in of_step if x.field in layout.slot_fields]
        self._decision_keys = [x for x in of_decision if x.field in layout.slot_fields]
        self._waking = {key.name for key in self._decision_keys}
        wanted = self._mask_leaves or self._drains or layout.columns or spec.seats or spec.agents
        self.active = False
        if wanted or self._discovered[Discovered.EXTRAS] or any(map(self._has_methods, handles)):
            self.active = self._discovered[Discovered.EXTRAS] = True

    def _has_methods(self, handle: EnvHandle) -> object:
        has_masks = handle.action_masks and self._layout.mask_width
        return has_masks or (handle.state_bytes and self._checks_state)

    def discovered(self) -> list[int]:
        return self._discovered.tolist()

    def discover(self, found: list[int]) -> None:
        """Takes over what another pool, or the shard that this one doubles, has found out."""
        for k, value in enumerate(found[: len(Discovered)]):
            if value > self._discovered[k] and (k != Discovered.MASKS or self._layout.mask_width):
                self._discovered[k] = value
        self.active = self.active or bool(found[Discovered.EXTRAS])

    def notice(self, infos: Iterable[Info]) -> None:
        """Become active if one of these infos calls for it."""
        if not all(map(self._waking.isdisjoint, infos)):
            self.active = self._discovered[Discovered.EXTRAS] = True

    def forbids(self, before: Rows, i: int, action: Any) -> bool:
        masks = before.fields.get("masks")
        return masks is not None and not self._mask_shape.allows(masks[i], action)

    def after_step(self, before: Rows, out: Rows, i: int, handle: EnvHandle, info: Info) -> None:
        self.read_step(before, out, i, info)
        self.read_decision(
            out, i, info, handle.action_masks, ended=out.terminated[i] or out.truncated[i]
        )
        self._read_env(out, i, handle, add=False)
        keys = self._step_keys + self._decision_keys
        self._check(out, i, handle, [x.field for x in keys if x.name in info])

    def after_reset(
        self, out: Rows, i: int, handle: EnvHandle, info: Info, *, stepped: bool
    ) -> None:
        """With ``stepped``, the row also holds the step that ended the episode before."""
        if not stepped:
            self.read_reset(out, i, info)
        self.read_decision(out, i, info, handle.action_masks)
        self._read_env(out, i, handle, add=stepped)
        self._check(out, i, handle, [x.field for x in self._decision_keys if x.name in info])

    def _check(self, out: Rows, i: int, handle: EnvHandle, given: list[str]) -> None:
        """Add what the env gave to its checksum, which a restored env must match."""
        checksum = out.checksum[i]
        if handle.action_masks and self._layout.mask_width:
            given.append("masks")
        for name in given:
            checksum = crc32(out.fields[name][i : i + 1].data, checksum)
        if handle.state_bytes and self._checks_state:
            checksum = crc32(bytes(handle.state_bytes()), checksum)
        out.checksum[i] = checksum

    def read_step(self, before: Rows, out: Rows, rows: Index, info: Info) -> None:
        """With an array of rows, ``info`` is a vector env's. So it is in the next two."""
        actor = out.fields["last_actor"][rows] = before.fields["actor"][rows]
        if self._layout.spec.seats:
            out.fields["seat_rewards"][rows] = 0
            out.fields["seat_rewards"][rows, np.maximum(actor, 0)] = out.rewards64[rows]
        self._read(self._step_keys, out, rows, info)

    def read_reset(self, out: Rows, rows: Index, info: Info) -> None:
        """For a row that shows no step."""
        self._read([x for x in self._step_keys if x.default is not None], out, rows, info)
        if "actor" in info:
            out.fields["last_actor"][rows] = -1

    def read_decision(
        self, out: Rows, rows: Place, info: Info, ask: Ask = None, *, ended: object = False
    ) -> None:
        """A mask comes from the env's method, or else its info, or else its observation."""
        mask = None
        try:
            if ask and self._layout.mask_width:
                mask = self._mask_shape.row(ask()) if ended else ask()
        except Exception:
            if not (ended or self._lenient):  # after its end, an env need not have one
                raise
            mask = None if ended else np.zeros(self._layout.mask_width, bool)
        if mask is not None:
            info = {**info, "action_mask": mask, "_action_mask": None}
        elif self._mask_leaves:
            self._put(self._decision_keys[0], out, rows, out.obs[self._mask_leaves[0]][rows])
        self._read(self._decision_keys, out, rows, info)

    def _read(self, keys: list[InfoKey], out: Rows, rows: Place, info: Info) -> None:
        for key in keys:
            if key.default is not None:
                out.fields[key.field][rows] = key.default
            if key.name not in info:
                continue
            values, mask = info[key.name], cast(Any, info.get(f"_{key.name}"))
            if not isinstance(rows, (np.ndarray, slice)):
                self._put(key, out, rows, values)
            elif not isinstance(values, np.ndarray) or values.dtype == object:
                each = split_infos({key.name: values, f"_{key.name}": mask})
                for i in sorted(each.keys() & np.arange(len(out.phase))[rows].tolist()):
                    self._put(key, out, i, each[i][key.name])
            else:
                is_all = mask is None or mask.all()
                given = rows if is_all else np.arange(len(mask))[rows][mask[rows]]
                if len(values := values[given]):
                    self._put(key, out, given, values)

    def _put(self, key: InfoKey, out: Rows, place: Place, value: Any) -> None:
        """A foreign value that does not fit is left to the info. A mask then allows nothing."""
        target = out.fields[key.field]
        try:
            value = key.read(key.name, value, target[place])
        except Exception:
            if not self._lenient or key.read is _column:
                raise
            value = 0 if key.field == "masks" else None
        if value is not None:
            target[place] = value

    def _mask(self, _: str, value: Any, place: np.ndarray) -> np.ndarray | None:
        if value is None:
            return None
        self._discovered[Discovered.MASKS] = 1
        try:
            if place.ndim == 1:
                return self._mask_shape.row(value)
            if value.shape == place.shape and value.dtype.kind in "biu":
                return value
            return np.reshape([self._mask_shape.row(each) for each in value], place.shape)
        except ValueError as error:
            raise ValueError(f"{error}; layout='minimal_nomask' ignores masks") from None

    def _components(self, name: str, value: Any, place: np.ndarray) -> np.ndarray:
        parts = list(value.values() if isinstance(value, dict) else value)
        if (count := len(parts if place.ndim == 1 else parts[0])) > MAX_REWARD_COMPONENTS:
            raise ValueError(
                f"{name}: expected at most {MAX_REWARD_COMPONENTS} but received {count}"
            )
        padded = np.zeros_like(place)
        padded[..., :count] = _finite(name, parts, place[..., :count])
        if count > self._discovered[Discovered.REWARD_COMPONENTS]:
            self._discovered[Discovered.REWARD_COMPONENTS] = count
        return padded

    def _read_env(self, out: Rows, i: int, handle: EnvHandle, *, add: bool) -> None:
        """Its state and events. With ``add``, they go after those that the row already holds."""
        if not self._drains:
            return
        new, dropped = handle.drain_events()
        handle.latest_events = handle.latest_events + new if add else new
        if self.due:
            state = bytes(handle.state_bytes()) if handle.state_bytes else out.obs_bytes(i)
            out.fields["state_fingerprint"][i] = hash_bytes(state)
            out.fields["events_fingerprint"][i] = events_fingerprint(handle.latest_events)
        if capacity := self._layout.options.event_capacity:
            kept = out.fields["events"][i] if add else b""
            events = pickle.loads(kept) + new if kept else new
            out.totals[Total.EVENT_OVERFLOWS] += dropped + max(len(events) - capacity, 0)
            events = events[-capacity:]
            out.fields["events"][i] = pickle.dumps(events, 5) if events else b""
            seats = range(len(self._layout.spec.agents)) or [int(out.fields["actor"][i])]
            for codes, seat in zip(np.atleast_2d(out.fields["event_codes"][i]), seats, strict=True):
                codes[:] = 0
                codes[: len(events)] = [event.type_id for event in seen_by(events, seat)]
            out.fields["event_counts"][i] = len(events)


class AgentExtras(Extras):
    """For simultaneous agents: the same, and a row of its own for each agent."""

    def forbids(self, before: Rows, i: int, action: Any) -> bool:
        return "masks" in before.fields and any(
            not self._mask_shape.allows(before.fields["masks"][i, agent], entry_of(action, agent))
            for agent in np.flatnonzero(before.fields["needs_action"][i]).tolist()
        )

    def after_step(self, before: Rows, out: Rows, i: int, handle: EnvHandle, info: Info) -> None:
        fields, outcome = out.fields, handle.core.outcome
        acted = fields["agent.valid"][i] = before.fields["needs_action"][i]
        fields["agent.rewards"][i] = _finite("rewards", outcome.rewards, acted)
        fields["agent.rewards64"][i] = outcome.rewards
        fields["agent.terminated"][i] = outcome.terminated
        fields["agent.truncated"][i] = outcome.truncated
        for name, gain in (
            ("agent.episode_return", outcome.rewards),
            ("agent.episode_length", acted),
        ):
            fields[name][i] = before.fields[name][i] * (before.phase[i] != Phase.FRESH) + gain
            fields[name][i, outcome.live & ~acted] = 0  # just born
        self.after_reset(out, i, handle, info, stepped=False)
        given = ["agent.rewards64", "agent.terminated", "agent.truncated"]
        self._check(out, i, handle, given + [key.field for key in self._step_keys])
        ended = np.flatnonzero(outcome.terminated | outcome.truncated)
        for final, current in out.finals:
            if final.ndim > 1:
                final[i, ended] = current[i, ended]

    def after_reset(
        self, out: Rows, i: int, handle: EnvHandle, info: Info, *, stepped: bool
    ) -> None:
        out.fields["needs_action"][i] = handle.core.outcome.live
        for agent in range(len(self._layout.spec.agents)):
            if not stepped:
                self._read(self._step_keys, out, (i, agent), info.get(agent, {}))
            self.read_decision(out, (i, agent), info.get(agent, {}))
        self._read_env(out, i, handle, add=stepped)
        self._check(out, i, handle, ["needs_action", *["masks"] * bool(self._layout.mask_width)])


def _integer(name: str, value: Any, place: np.ndarray) -> Any:
    # An env that has never heard of envloom may use the key for something else.
    if not (value.dtype.kind in "iu" if place.ndim else isinstance(value, numbers.Integral)):
        return None
    low, high = _RANGES[name]
    for extreme in (value.min(), value.max()) if place.ndim else (value,):
        if not low <= int(extreme) <= high:
            raise ValueError(f"info[{name!r}]: expected {low} to {high} but received {extreme}")
    return value


def _column(name: str, value: Any, place: np.ndarray) -> np.ndarray:
    return exact_array(value, place.dtype, place.shape, f"info[{name!r}]")


def _finite(name: str, value: Any, place: np.ndarray) -> np.ndarray:
    array = exact_array(value, np.dtype(np.float32), place.shape, name)
    if not np.isfinite(array).all():
        raise ValueError(f"{name}: expected finite numbers but received {array}")
    return array
