"""Fields laid out in a segment and mapped as arrays and mailboxes."""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Callable, Iterable

import numpy as np

from envloom.shared.errors import SpecMismatch
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.memory.fields import Field, Values
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.memory.mailbox import HEADER, Mailboxes, SpillFile
from envloom.shared.memory.segment import create_segment, create_sparse_segment, map_segment
from envloom.shared.spaces.leaves import OPAQUE

PROTOCOL_VERSION = 3  # of the messages and of shared memory
KEPT = 2  # added to a slot's number: its rows as the server wrote them
_ALIGNMENT = 128  # two cache lines, which are fetched as a pair
_HEADER = struct.Struct("<8sQQ")  # magic, protocol version, hash of the layout


class Regions:
    """The places of some fields in one segment."""

    def __init__(self, fields: Iterable[Field]) -> None:
        self.places: list[tuple[Field, int, int]] = []
        self.size, self.cells = _ALIGNMENT, 0
        for field in fields:
            dtype = np.dtype(field.dtype)
            item = HEADER + field.inline if dtype == OPAQUE else dtype.itemsize
            size = item * math.prod(field.shape)
            self.cells += math.prod(field.shape) * (dtype == OPAQUE)
            self.places.append((field, self.size, size))
            self.size += -(-size // _ALIGNMENT) * _ALIGNMENT
        plan = [(f.name, np.dtype(f.dtype).str, f.shape, start) for f, start, _ in self.places]
        self._header = _HEADER.pack(b"envloom\0", PROTOCOL_VERSION, hash_bytes(repr(plan).encode()))

    def create(self, make: Callable[[int], int] = create_segment) -> int:
        descriptor = make(self.size)
        memory = map_segment(descriptor)
        memory[: _HEADER.size] = np.frombuffer(self._header, np.uint8)
        return descriptor

    def map(self, descriptor: int, spill: SpillFile | None = None) -> dict[str, Values]:
        """Each field by name, and all the bytes under ``"memory"``."""
        memory = map_segment(descriptor)
        header = memory[: _HEADER.size].tobytes()
        if header != self._header:
            raise SpecMismatch(
                f"expected segment header {_HEADER.unpack(self._header)} but received "
                f"{_HEADER.unpack(header)}: are both sides the same release of envloom?"
            )
        return self.within(memory, spill, spill.take(self.cells) if spill else 0)

    def within(self, memory: np.ndarray, spill: SpillFile | None, cell: int) -> dict[str, Values]:
        """The same in some bytes that are mapped. The mailboxes spill from that ``cell`` on."""
        mapped: dict[str, Values] = {"memory": memory}
        for field, start, size in self.places:
            raw = memory[start : start + size]
            if np.dtype(field.dtype) == OPAQUE:
                assert spill is not None
                mapped[field.name] = Mailboxes(raw.data, field.inline, spill, cell)
                cell += math.prod(field.shape)
            else:
                mapped[field.name] = raw.view(field.dtype).reshape(field.shape)
        return mapped


class BufferPlan:
    """This has the regions of a pool. Each shard's journal has the room of the largest.

    Workers get it as a pickle, since working it out would be a tenth of their start.
    """

    def __init__(self, layout: MemoryLayout) -> None:
        self.layout = layout
        workers, sizes = len(layout.shards), set(map(len, layout.shards))
        self.journals = {size: Regions(layout.journal_regions(size)) for size in sizes}
        room = max(x.size for x in self.journals.values())
        self.journal_cells = max(x.cells for x in self.journals.values())
        self.shared = Regions(layout.regions())
        self.own = Regions([*layout.server_regions(), Field("journals", np.uint8, (workers, room))])
        self.cells = self.shared.cells + self.own.cells + workers * self.journal_cells


class Buffers:
    """One process's map of a pool's data: two output slots, the actions and the journal."""

    def __init__(self, plan: BufferPlan, shared: int, own: int, spill: int) -> None:
        """The caller keeps the descriptors."""
        self.plan, self.layout = plan, plan.layout
        self._spill = SpillFile(os.dup(spill), plan.cells)
        self._spill.take(len(plan.layout.shards) * plan.journal_cells)
        self._mapped = plan.own.map(own, self._spill) | plan.shared.map(shared, self._spill)

    @classmethod
    def create(cls, layout: MemoryLayout, only: range | None = None) -> tuple[Buffers, list[int]]:
        """Returns new buffers, and the descriptors from which other processes map them.

        With ``only``, they are sparse, and the rows of other envs take neither room nor time.
        """
        plan, envs = BufferPlan(layout), only or range(layout.options.num_envs)
        descriptors = [
            plan.shared.create(create_sparse_segment if only else create_segment),
            plan.own.create(create_sparse_segment),
            SpillFile.create(plan.cells),
        ]
        buffers, ids = cls(plan, *descriptors), np.array(envs) + layout.first_env_id
        fills: dict[str, Values] = {x.name: x.fill for x in layout.slot_fields.values() if x.fill}
        fills |= {"env_id": ids, "spec_hash": layout.spec_hash}
        if layout.spec.agents:
            fills["agent_id"] = np.arange(len(layout.spec.agents))
        for slot in range(2 + KEPT):
            for name, value in fills.items():
                buffers.part(f"{slot}/{name}", envs)[...] = value
            origins = buffers.part(f"{slot}/seed_origin", envs)
            origins[:, 0], origins[:, 2] = layout.options.seed or 0, ids
        return buffers, descriptors

    @classmethod
    def scratch(cls, layout: MemoryLayout, envs: range | None = None) -> Buffers:
        """Returns buffers for this process alone, with rows for these envs or for all."""
        buffers, descriptors = cls.create(layout, envs or range(layout.options.num_envs))
        for descriptor in descriptors:
            os.close(descriptor)
        return buffers

    def __getitem__(self, name: str) -> Values:
        """Views are made only when asked for, or each of a thousand workers would make all."""
        if name not in self._mapped:
            folder, _, field = name.partition("/")
            if folder.isdigit():
                everyone = range(self.layout.options.num_envs)
                self._mapped[name] = self._in_slot(int(folder), field, everyone)
            elif folder.startswith("journal."):
                self._map_journal(int(folder.removeprefix("journal.")))
        return self._mapped[name]

    def _map_journal(self, worker: int) -> None:
        plan, memory = self.plan, self._mapped["journals"][worker]
        regions = plan.journals[len(self.layout.shards[worker])]
        fields = regions.within(memory, self._spill, worker * plan.journal_cells)
        self._mapped |= {f"journal.{worker}/{name}": x for name, x in fields.items()}

    def part(self, name: str, envs: range) -> Values:
        whole = self[name]
        return whole.part(envs) if isinstance(whole, Mailboxes) else whole[envs.start : envs.stop]

    def slot(self, slot: int, envs: range) -> dict[str, Values]:
        """Some envs' part of every field in one output slot."""
        return {name: self._in_slot(slot, name, envs) for name in self.layout.slot_fields}

    def _in_slot(self, slot: int, name: str, envs: range) -> Values:
        folder = "kept" if slot >= KEPT and self.layout.slot_fields[name].has_copy else "slots"
        first = slot % KEPT * self.layout.options.num_envs
        return self.part(f"{folder}/{name}", range(first + envs.start, first + envs.stop))

    def actions(self, envs: range) -> list[Values]:
        count = len(self.layout.spec.action_leaves)
        return [self.part(f"actions.{k}", envs) for k in range(count)]
