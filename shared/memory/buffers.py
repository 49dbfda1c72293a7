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

PROTOCOL_VERSION = 2  # of the messages and of shared memory
KEPT = 2  # added to a slot's number: its rows as the server wrote them
_ALIGNMENT = 128  # two cache lines, which are fetched as a pair
_HEADER = struct.Struct("<8sQQ")  # magic, protocol version, hash of the layout


class Regions:
    """The places of some fields in one segment."""

    def __init__(self, fields: Iterable[Field]) -> None:
        self.places: list[tuple[Field, int, int]] = []
        self.size = _ALIGNMENT
        for field in fields:
            dtype = np.dtype(field.dtype)
            item = HEADER + field.inline if dtype == OPAQUE else dtype.itemsize
            size = item * math.prod(field.shape)
            self.places.append((field, self.size, size))
            self.size += -(-size // _ALIGNMENT) * _ALIGNMENT
        plan = [(f.name, np.dtype(f.dtype).str, f.shape, start) for f, start, _ in self.places]
        self._header = _HEADER.pack(b"envloom\0", PROTOCOL_VERSION, hash_bytes(repr(plan).encode()))

    def create(self, make: Callable[[int], int] = create_segment) -> int:
        descriptor = make(self.size)
        memory = map_segment(descriptor)
        memory[: _HEADER.size] = np.frombuffer(self._header, np.uint8)
        for field, start, size in self.places:
            if field.fill:
                memory[start : start + size].view(field.dtype).fill(field.fill)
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
        mapped: dict[str, Values] = {"memory": memory}
        for field, start, size in self.places:
            raw = memory[start : start + size]
            if np.dtype(field.dtype) == OPAQUE:
                assert spill is not None
                mapped[field.name] = Mailboxes(
                    raw.data, field.inline, spill, spill.take(math.prod(field.shape))
                )
            else:
                mapped[field.name] = raw.view(field.dtype).reshape(field.shape)
        return mapped


def _cells(layout: MemoryLayout) -> int:
    fields = *layout.regions(), *layout.server_regions()
    return sum(math.prod(x.shape) for x in fields if np.dtype(x.dtype) == OPAQUE)


class Buffers:
    """One process's map of a pool's data: two output slots, the actions and the journal."""

    def __init__(self, layout: MemoryLayout, shared: int, own: int, spill: int) -> None:
        """The caller keeps the descriptors."""
        self.layout = layout
        spill_file = SpillFile(os.dup(spill), _cells(layout))
        self._mapped = Regions(layout.server_regions()).map(own, spill_file)
        self._mapped |= Regions(layout.regions()).map(shared, spill_file)
        count = layout.options.num_envs
        for name, field in layout.slot_fields.items():
            kept = f"{'kept' if field.has_copy else 'slots'}/{name}"
            for slot, envs in enumerate((range(count), range(count, 2 * count))):
                self._mapped[f"{slot}/{name}"] = self.part(f"slots/{name}", envs)
                self._mapped[f"{slot + KEPT}/{name}"] = self.part(kept, envs)

    @classmethod
    def create(
        cls, layout: MemoryLayout, make: Callable[[int], int] = create_segment
    ) -> tuple[Buffers, list[int]]:
        """New buffers, and the descriptors from which other processes map them."""
        descriptors = [
            Regions(layout.regions()).create(make),
            Regions(layout.server_regions()).create(create_sparse_segment),
            SpillFile.create(_cells(layout)),
        ]
        buffers = cls(layout, *descriptors)
        for slot in (0, 1):
            ids = buffers[f"{slot}/env_id"]
            ids[:] = np.arange(len(ids)) + layout.first_env_id
            buffers[f"{slot}/spec_hash"].fill(layout.spec_hash)
            buffers[f"{slot}/seed_origin"][:, 0] = layout.options.seed or 0
            buffers[f"{slot}/seed_origin"][:, 2] = ids
            if layout.spec.agents:
                buffers[f"{slot}/agent_id"][:] = np.arange(len(layout.spec.agents))
        return buffers, descriptors

    @classmethod
    def scratch(cls, layout: MemoryLayout) -> Buffers:
        """For this process alone."""
        buffers, descriptors = cls.create(layout, create_sparse_segment)
        for descriptor in descriptors:
            os.close(descriptor)
        return buffers

    def __getitem__(self, name: str) -> Values:
        return self._mapped[name]

    def part(self, name: str, envs: range) -> Values:
        whole = self._mapped[name]
        return whole.part(envs) if isinstance(whole, Mailboxes) else whole[envs.start : envs.stop]

    def slot(self, slot: int, envs: range) -> dict[str, Values]:
        """Some envs' part of every field in one output slot."""
        return {name: self.part(f"{slot}/{name}", envs) for name in self.layout.slot_fields}

    def actions(self, envs: range) -> list[Values]:
        count = len(self.layout.spec.action_leaves)
        return [self.part(f"actions.{k}", envs) for k in range(count)]
