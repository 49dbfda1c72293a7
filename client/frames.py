"""Where a batch's data is: in an output slot, in several, or in arrays of its own."""

from __future__ import annotations

import abc
import pickle
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from envloom.shared.checks import Integer
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.fields import Discovered, Phase, Values
from envloom.shared.memory.info_codec import InfoEncoder, decode_infos
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.memory.mailbox import Mailboxes
from envloom.shared.spaces.leaves import assemble
from envloom.shared.speedups import all_zero

InfoBlobs = list[tuple[int, bytes]]  # each shard's first env within the frame, and its infos
INFO_KINDS = ("step_infos", "reset_infos")
_InfosByKind = dict[str, InfoBlobs]
_Fields = dict[str, Values]


class Frame(abc.ABC):
    """Some envs' slot fields, by their names in the layout."""

    timelines_by_id: np.ndarray | None = None  # the pool's, which it replaces and never changes
    steps_taken: np.ndarray | None = None  # in a chunk
    is_shared = False  # whether `per_env` gives views of memory that will be written again

    def __init__(self, layout: MemoryLayout, discovered: np.ndarray, size: int) -> None:
        self.layout = layout
        self.discovered = discovered
        self.size = size
        self.num_rows = size * (len(layout.spec.agents) or 1)
        self.rows: _Fields = {}  # what `per_row` has given
        self.copiers: dict[str, Callable[[], np.ndarray]] = {}  # of small fields in shared memory
        self.decoded: dict[str, Any] = {}

    @property
    def rewards(self) -> Values:
        return self.per_row("rewards")

    @property
    def terminated(self) -> Values:
        return self.per_row("terminated")

    @property
    def truncated(self) -> Values:
        return self.per_row("truncated")

    @abc.abstractmethod
    def per_env(self, name: str) -> Values:
        """An entry per env: an array, or a sequence of pickles."""

    @abc.abstractmethod
    def info_blobs(self, kind: str) -> InfoBlobs: ...

    def is_quiet(self) -> bool:
        """True only if no env gave an info or faulted."""
        return False

    def per_row(self, name: str) -> Values:
        """An entry per row, which is per agent where there are agents; None if not laid out."""
        if name in self.rows:
            return self.rows[name]
        field, agents = self.layout.shown(name), len(self.layout.spec.agents)
        if field is None:
            return None
        rows = self.per_env(field.name)
        if agents and not field.per_agent:
            return rows.repeat(agents, axis=0)  # a copy, so not one to keep
        if agents:
            rows = rows.reshape(self.size * agents, *rows.shape[2:])
        self.rows[name] = rows
        return rows

    def copy_of(self, name: str) -> Values:
        """Copy a field's rows, for a caller that wants an array that nobody else has."""
        return self.per_row(name).copy()

    @property
    def mask_format(self) -> str | None:
        """None where a batch shows no masks."""
        options = self.layout.options
        shown = self.discovered[Discovered.MASKS] and options.layout != "minimal_nomask"
        return options.mask_format if shown else None

    def dense_masks(self) -> np.ndarray | None:
        """Bools, in whichever format the batch shows them."""
        return self.per_row("masks") if self.mask_format else None

    def observations(self, *, final: bool = False, narrow: bool = True, copy: bool = False) -> Any:
        """Nested as the space is. ``narrow=False`` gives the space's own dtypes in any layout."""
        prefix, parts = "final_" if final else "", []
        for k, leaf in enumerate(self.layout.spec.obs_leaves):
            name, narrowed = f"{prefix}obs.{k}", f"{prefix}obs_i16.{k}"
            if leaf.opaque:
                parts.append(self._unpickled(name, final=final))
                continue
            name = narrowed if narrow and narrowed in self.layout.slot_fields else name
            parts.append(self.copy_of(name) if copy else self.per_row(name))
        return assemble(self.layout.spec.observation_space, parts)

    def actions(self) -> Any:
        """The actions that led to the rows, nested as the space is."""
        spec = self.layout.spec
        parts = [
            self._unpickled(f"actions.{k}", final=False)
            if leaf.opaque
            else self.per_row(f"actions.{k}")
            for k, leaf in enumerate(spec.action_leaves)
        ]
        return assemble(spec.action_space, parts)

    @property
    def timelines(self) -> np.ndarray:
        """A number for each env, which changes when the learner resets it or gives it a state.

        Within one timeline, an episode and a step name one decision. No two pools share one.
        """
        if self.timelines_by_id is None:
            return np.zeros(self.size, np.uint64)
        return self.timelines_by_id[self.per_env("env_id")]

    def _unpickled(self, name: str, *, final: bool) -> Any:
        if name not in self.decoded:
            wanted = self.terminated | self.truncated | (not final)
            pairs = zip(self.per_env(name), wanted, strict=True)
            self.decoded[name] = tuple(pickle.loads(x) if x and ok else None for x, ok in pairs)
        return self.decoded[name]

    def locate(self, row: Integer) -> tuple[int, int | None]:
        """A row's env within the frame, and its agent."""
        try:
            index = range(self.num_rows)[row]
        except IndexError:
            raise IndexError(f"expected a row below {self.num_rows} but received {row}") from None
        agents = len(self.layout.spec.agents)
        return divmod(index, agents) if agents else (index, None)

    def env_infos(self, kind: str) -> dict[int, dict[Any, Any]]:
        """The infos of one of ``INFO_KINDS``, for the envs that gave one."""
        if kind not in self.decoded:
            self.decoded[kind] = {
                start + i: info
                for start, data in self.info_blobs(kind)
                for i, info in decode_infos(data).items()
            }
        return self.decoded[kind]

    def info(self, row: Integer, *, final: bool) -> dict[Any, Any]:
        env, agent = self.locate(row)
        if final and not (self.terminated[row] or self.truncated[row]):
            return {}
        was_reset = not final and self.per_env("phase")[env] == Phase.FRESH
        info = self.env_infos("reset_infos" if was_reset else "step_infos").get(env, {})
        return info if agent is None else info.get(agent, {})

    def copy(self, given: Mapping[str, Values] = MappingProxyType({})) -> OwnedFrame:
        """Copy every field, but for those that are given."""
        fields = self.layout.slot_fields
        prefix = "agent." if self.layout.spec.agents else ""
        ended = np.nonzero(self.per_env(f"{prefix}terminated") | self.per_env(f"{prefix}truncated"))
        arrays = dict(given)
        for name in [name for name in fields if name not in given]:
            values = self.per_env(name)
            if not isinstance(values, np.ndarray):
                arrays[name] = list(values)
            elif name.startswith("final_") and values.nbytes > 4096 and fields[name].per_agent:
                # Most rows mean nothing here, and zeros that are never touched cost no memory.
                arrays[name] = np.zeros(values.shape, values.dtype)
                arrays[name][ended] = values[ended]
            else:
                arrays[name] = values.copy()
        info_blobs = {kind: self.info_blobs(kind) for kind in INFO_KINDS}
        owned = OwnedFrame(self.layout, self.discovered.copy(), arrays, info_blobs)
        owned.timelines_by_id, owned.steps_taken = self.timelines_by_id, self.steps_taken
        return owned


class SlotFrame(Frame):
    """Views of neighbouring workers' rows in one slot. It is made once and serves many batches."""

    is_shared = True

    def __init__(self, buffers: Buffers, slot: int, workers: range) -> None:
        shards = buffers.layout.shards[workers.start : workers.stop]
        self._envs = range(shards[0].start, shards[-1].stop)
        super().__init__(buffers.layout, buffers["discovered"], len(self._envs))
        self.buffers, self._slot = buffers, slot
        self.index = np.array(self._envs) + slot * buffers.layout.options.num_envs  # in both slots
        self._starts = [shard.start - self._envs.start for shard in shards]
        self._infos: dict[str, Mailboxes] = {
            kind: buffers.part(f"{slot & 1}/{kind}", workers) for kind in INFO_KINDS
        }
        self._views: _Fields = {}
        self._news = [self.per_env("engine_status").data]
        self._news += [x.header(k) for x in self._infos.values() for k in range(len(x))]

    def per_env(self, name: str) -> Values:
        values = self._views.get(name)
        if values is None:
            values = self._views[name] = self.buffers.part(f"{self._slot}/{name}", self._envs)
        return values

    def info_blobs(self, kind: str) -> InfoBlobs:
        cells = self._infos[kind]
        return [(start, cells[k]) for k, start in enumerate(self._starts) if cells.sizes[k]]

    def is_quiet(self) -> bool:
        return all_zero(self._news)


class GatheredFrame(Frame):
    """Workers that are not neighbours in one slot. A field is copied when it is first read."""

    def __init__(self, both_slots: _Fields, parts: Sequence[SlotFrame]) -> None:
        self._both_slots, self._parts = both_slots, parts
        self._index = np.concatenate([part.index for part in parts])
        super().__init__(parts[0].layout, parts[0].discovered, len(self._index))

    def per_env(self, name: str) -> Values:
        values = self._both_slots[name]
        if type(values) is np.ndarray:
            return values.take(self._index, 0)
        return [values[cell] for cell in self._index.tolist()]

    def info_blobs(self, kind: str) -> InfoBlobs:
        return JoinedFrame(self._parts).info_blobs(kind)


class JoinedFrame(Frame):
    """Frames one after another. A field is gathered when it is first read."""

    def __init__(self, parts: Sequence[Frame]) -> None:
        super().__init__(parts[0].layout, parts[0].discovered, sum(part.size for part in parts))
        self._parts = parts

    def per_env(self, name: str) -> Values:
        pieces = [part.per_env(name) for part in self._parts]
        if isinstance(pieces[0], np.ndarray):
            return np.concatenate(pieces)
        return [data for piece in pieces for data in piece]

    def info_blobs(self, kind: str) -> InfoBlobs:
        info_blobs, offset = [], 0
        for part in self._parts:
            info_blobs += [(offset + start, data) for start, data in part.info_blobs(kind)]
            offset += part.size
        return info_blobs


class ChosenFrame(Frame):
    """Some of a frame's envs, by their places in it."""

    def __init__(self, whole: Frame, envs: list[int]) -> None:
        super().__init__(whole.layout, whole.discovered, len(envs))
        self._whole, self._envs = whole, envs

    def per_env(self, name: str) -> Values:
        values = self._whole.per_env(name)
        if isinstance(values, np.ndarray):
            return values.take(self._envs, 0)
        return [values[env] for env in self._envs]

    def info_blobs(self, kind: str) -> InfoBlobs:
        infos = {
            start + i: info
            for start, data in self._whole.info_blobs(kind)
            for i, info in decode_infos(data).items()
        }
        chosen = {place: infos[env] for place, env in enumerate(self._envs) if env in infos}
        return [(0, InfoEncoder().encode(chosen))] if chosen else []


class OwnedFrame(Frame):
    """Fields that are in arrays of the frame's own."""

    def __init__(
        self, layout: MemoryLayout, discovered: np.ndarray, arrays: _Fields, infos: _InfosByKind
    ) -> None:
        super().__init__(layout, discovered, len(arrays["env_id"]))
        self.arrays, self.infos = arrays, infos

    def per_env(self, name: str) -> Values:
        return self.arrays[name]

    def info_blobs(self, kind: str) -> InfoBlobs:
        return self.infos[kind]
