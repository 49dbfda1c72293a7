"""The bounded side channel: cells for byte strings of any length up to ``MAX_MESSAGE``.

A short message sits in the segment. A long one goes to the cell's own stretch of the pool's
sparse spill file, so that room for a 10 MB info costs nothing until one is sent.
"""

from __future__ import annotations

import os
import pickle
import weakref
from collections.abc import Iterator

import cloudpickle

MAX_MESSAGE = 1 << 28
HEADER = 8


def dumps(value: object) -> bytes:
    """Pickle, by value for classes that the other side could not import."""
    try:
        return pickle.dumps(value, 5)
    except (pickle.PicklingError, AttributeError, TypeError):
        return cloudpickle.dumps(value, 5)


def dumps_by_value(value: object) -> bytes:
    """Pickle for a worker, whose ``__main__`` is not the learner's."""
    try:
        return cloudpickle.dumps(value, 5)
    except Exception as error:
        raise TypeError(f"{value!r:.80} cannot be sent to the workers: {error}") from error


class SpillFile:
    """Owns the descriptor for as long as a mailbox can be read."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._cells = 0
        weakref.finalize(self, os.close, descriptor).atexit = False

    def take(self, cells: int) -> int:
        """Set aside so many cells, and return the number of the first."""
        self._cells += cells
        return self._cells - cells

    def write(self, cell: int, data: bytes) -> None:
        if len(data) > MAX_MESSAGE:
            raise ValueError(f"expected at most {MAX_MESSAGE:,} bytes but received {len(data):,}")
        if os.pwrite(self.descriptor, data, cell * MAX_MESSAGE) != len(data):
            raise MemoryError(f"no room for a message of {len(data):,} bytes")

    def read(self, cell: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, cell * MAX_MESSAGE)


class Mailboxes:
    """A run of cells, each with one writer at a time. An empty cell holds ``b""``."""

    def __init__(self, memory: memoryview, inline: int, spill: SpillFile, first_cell: int) -> None:
        self._memory = memory
        self._inline = inline
        self._stride = HEADER + inline
        self.sizes = memory.cast("Q")[:: self._stride // 8]
        self._spill = spill
        self._first_cell = first_cell

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[bytes]:
        return (self[cell] for cell in range(len(self)))

    def __getitem__(self, cell: int) -> bytes:
        size = self.sizes[cell]
        if size > self._inline:
            return self._spill.read(self._first_cell + cell, size)
        start = cell * self._stride + HEADER
        return bytes(self._memory[start : start + size])

    def __setitem__(self, cell: int, data: bytes) -> None:
        size = len(data)
        if size > self._inline:
            self._spill.write(self._first_cell + cell, data)
        else:
            start = cell * self._stride + HEADER
            self._memory[start : start + size] = data
        self.sizes[cell] = size

    def header(self, cell: int) -> memoryview:
        """The bytes of a cell's length. Zeroing them empties it."""
        return self._memory[cell * self._stride : cell * self._stride + HEADER]

    def part(self, cells: range) -> Mailboxes:
        memory = self._memory[cells.start * self._stride : cells.stop * self._stride]
        return Mailboxes(memory, self._inline, self._spill, self._first_cell + cells.start)
