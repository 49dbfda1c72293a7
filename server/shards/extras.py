"""What an env may offer beyond observations and rewards: masks, seats, columns and events.

One table of info keys serves single envs and batched infos. A shard calls in here only while
``active``, so that a plain env pays nothing.
"""

import functools
import math
import numbers
import pickle
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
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

Place = Index | tuple[int, int]  # some envs, or an env and one of its agents


class InfoKey(NamedTuple):
    name: str
    field: str
    default: int | None  # None: what the row holds already
    # From an env's value, or many stacked, and the shape to store. None is for the default.
    read: Callable[[Any, tuple[int, ...]], np.ndarray | int | None]


class Extras:
    def __init__(self, buffers: Buffers, handles: Iterable[EnvHandle]) -> None:
        self._layout = layout = buffers.layout
        self._options, spec = layout.options, layout.spec
        self._discovered = buffers["discovered"].data
        self._mask_shape = MaskShape(spec.action_space)
        self._mask_leaves = [
            k
            for k, leaf in enumerate(spec.obs_leaves)
            if leaf.path == ("action_mask",) and math.prod(leaf.shape) == layout.mask_width
        ]
        debug = self._options.layout == "debug"
        self._drains = bool(
            self._options.event_capacity or self._options.fingerprint_every or debug
        )
        self.due = False  # whether the command in hand fills the fingerprints

        columns = [
            InfoKey(key, f"column.{key}", 0, functools.partial(_column, key, np.dtype(dtype).base))
            for key, dtype in layout.columns.items()
        ]
        of_step = [
            InfoKey(
                "seat_rewards", "seat_rewards", None, functools.partial(_finite, "seat_rewards")
            ),
            InfoKey("reward_components", "reward_components", 0, self._components),
        ]
        of_decision = [
            InfoKey("action_mask", "masks", 1, self._mask),
            _integer_key("actor", -1, 127, -1 if spec.seats else 0),
            _integer_key("decision_kind", -1, 127, -1),
            _integer_key("decision_id", 0, 0xFFFF_FFFF, None),
        ]
        self._lenient = spec.foreign and not self._options.check_actions
        if self._lenient:
            of_step, of_decision = list(map(_lenient, of_step)), list(map(_lenient, of_decision))
        self._step_keys = columns + [x for x in of_step if x.field in layout.slot_fields]
        self._decision_keys = [x for x in of_decision if x.field in layout.slot_fields]
        self._all_keys = self._step_keys + self._decision_keys
        self._waking = {key.name for key in self._decision_keys}
        handles = list(handles)
        masked = layout.mask_width and (self._mask_leaves or any(x.action_masks for x in handles))
        wanted = masked or self._drains or layout.columns or spec.seats or spec.agents
        self._checks_state = not spec.foreign or self._drains
        wanted = wanted or (self._checks_state and any(handle.state_bytes for handle in handles))
        self.active = False
        if wanted or self._discovered[Discovered.EXTRAS]:
            self.active = self._discovered[Discovered.EXTRAS] = True

    def follow(self, other: "Extras") -> None:
        self.active = self._discovered[Discovered.EXTRAS] = other.active

    def discovered(self) -> list[int]:
        return self._discovered.tolist()

    def discover(self, found: list[int]) -> None:
        """What a saved state's pool had found out about its envs."""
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
        ask = handle.action_masks
        if ask and (out.terminated[i] or out.truncated[i]):
            ask = functools.partial(self._last_mask, ask)
        self.read_decision(out, i, info, ask)
        self._read_env(out, i, handle, add=False)
        self._check(out, i, handle, [x.field for x in self._all_keys if x.name in info])

    def _last_mask(self, action_masks: Callable[[], Any]) -> np.ndarray | None:
        """Ask for the mask after an episode's end, where an env need not have one."""
        try:
            return self._mask_shape.row(action_masks())
        except Exception:
            return None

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
        self, out: Rows, rows: Place, info: Info, action_masks: Callable[[], Any] | None = None
    ) -> None:
        """A mask comes from the env's method, or else its info, or else its observation."""
        keys = self._decision_keys
        if self._layout.mask_width:
            try:
                mask = action_masks() if action_masks else None
            except Exception:
                if not self._lenient:
                    raise
                mask = np.zeros(self._layout.mask_width, bool)
            if mask is not None:
                info = {**info, "action_mask": mask, "_action_mask": None}
            elif self._mask_leaves:
                shown = out.obs[self._mask_leaves[0]][rows]
                out.fields["masks"][rows] = keys[0].read(shown, out.fields["masks"][rows].shape)
                keys = [keys[0]._replace(default=None), *keys[1:]]
        self._read(
            keys[: bool(self._layout.mask_width)] if self._layout.spec.agents else keys,
            out,
            rows,
            info,
        )

    def _read(self, keys: list[InfoKey], out: Rows, rows: Place, info: Info) -> None:
        for name, field, default, read in keys:
            target = out.fields[field]
            if default is not None:
                target[rows] = default
            if name not in info:
                continue
            given: Iterable[tuple[Place, Any]] = [(rows, info[name])]
            if isinstance(rows, np.ndarray):
                given = _batched_values(info, name, rows)
            for place, value in given:
                checked = read(value, target[place].shape)
                if checked is not None:
                    target[place] = checked

    def _mask(self, value: Any, shape: tuple[int, ...]) -> np.ndarray | None:
        if value is None:
            return None
        self._discovered[Discovered.MASKS] = 1
        try:
            if len(shape) == 1:
                return self._mask_shape.row(value)
            if value.shape == shape and value.dtype.kind in "biu":
                return value
            return np.reshape([self._mask_shape.row(each) for each in value], shape)
        except ValueError as error:
            raise ValueError(f"{error}; layout='minimal_nomask' ignores masks") from None

    def _components(self, value: Any, shape: tuple[int, ...]) -> np.ndarray:
        parts = list(value.values() if isinstance(value, dict) else value)
        count = len(parts if len(shape) == 1 else parts[0])
        if count > MAX_REWARD_COMPONENTS:
            raise ValueError(
                f"reward_components: expected at most {MAX_REWARD_COMPONENTS} but received {count}"
            )
        padded = np.zeros(shape, np.float32)
        padded[..., :count] = _finite("reward_components", parts, (*shape[:-1], count))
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
        if capacity := self._options.event_capacity:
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
        fields["agent.rewards"][i] = _finite("rewards", outcome.rewards, acted.shape)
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


def _batched_values(info: Info, key: str, rows: np.ndarray) -> list[tuple[Place, Any]]:
    """All at once where they are one array of numbers."""
    values, mask = info[key], info.get(f"_{key}")
    if isinstance(values, np.ndarray) and values.dtype != object:
        rows = rows if mask is None else rows[mask[rows]]
        return [(rows, values[rows])] if len(rows) else []
    each = split_infos({key: values, f"_{key}": mask})
    return [(i, each[i][key]) for i in rows.tolist() if i in each]


def _lenient(key: InfoKey) -> InfoKey:
    """A value that does not fit is left to the info. A mask then allows nothing, to show that."""

    def read(value: Any, shape: tuple[int, ...]) -> np.ndarray | int | None:
        try:
            return key.read(value, shape)
        except Exception:
            return 0 if key.field == "masks" else None

    return key._replace(read=read)


def _integer_key(name: str, low: int, high: int, default: int | None) -> InfoKey:
    def read(value: Any, shape: tuple[int, ...]) -> np.ndarray | int | None:
        # An env that has never heard of envloom may use the key for something else.
        if not (value.dtype.kind in "iu" if shape else isinstance(value, numbers.Integral)):
            return None
        for extreme in (value.min(), value.max()) if shape else (value,):
            if not low <= int(extreme) <= high:
                raise ValueError(f"info[{name!r}]: expected {low} to {high} but received {extreme}")
        return value

    return InfoKey(name, name, default, read)


def _column(key: str, dtype: np.dtype, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    return exact_array(value, dtype, shape, f"info[{key!r}]")


def _finite(what: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = exact_array(value, np.dtype(np.float32), shape, what)
    if not np.isfinite(array).all():
        raise ValueError(f"{what}: expected finite numbers but received {array}")
    return array
