"""The bounded side channel: cells for byte strings of any length up to ``MAX_MESSAGE``.

A short message sits in the segment. A long one goes to the cell's own stretch of the pool's
sparse spill file, so that room for a 10 MB info costs nothing until one is sent.
"""

from __future__ import annotations

import errno
import os
import pickle
import weakref
from collections.abc import Iterator

from envloom.shared import limits, system
from envloom.shared.pickling import by_value
from envloom.shared.system.files import give_back

MAX_MESSAGE = 1 << 28
HEADER = 8


def dumps(value: object) -> bytes:
    """Pickle, by value for classes that the other side could not import."""
    try:
        return pickle.dumps(value, 5)
    except (pickle.PicklingError, AttributeError, TypeError):
        return by_value(value)


def dumps_by_value(value: object) -> bytes:
    """Pickle for a worker, whose ``__main__`` is not the learner's."""
    try:
        return by_value(value)
    except Exception as error:
        raise TypeError(f"{value!r:.80} cannot be sent to the workers: {error}") from error


class SpillFile:
    """Owns the descriptor for as long as a mailbox can be read."""

    def __init__(self, descriptor: int, cells: int) -> None:
        self.descriptor = descriptor
        self._taken = 0
        self._reach = limits.largest_file()  # a learner's may be lower than its server's
        self._stretch = os.fstat(descriptor).st_size // cells
        weakref.finalize(self, os.close, descriptor).atexit = False

    @staticmethod
    def create(cells: int) -> int:
        """The descriptor of a new file. If it may not be long enough, its cells share what is."""
        descriptor = system.scratch_file("envloom-spill")
        size = min(cells * MAX_MESSAGE, limits.largest_file())
        while True:
            try:
                os.ftruncate(descriptor, size)
                return descriptor
            except OSError as error:
                if error.errno != errno.EFBIG:  # a disk's file system has a limit of its own
                    raise
                size //= 2

    def take(self, cells: int) -> int:
        """Set aside so many cells, and return the number of the first."""
        self._taken += cells
        return self._taken - cells

    def write(self, cell: int, data: bytes) -> None:
        if len(data) > self._stretch:
            why = "" if len(data) > MAX_MESSAGE else ". The pool's messages share `ulimit -f`."
            raise ValueError(
                f"expected at most {self._stretch:,} bytes but received {len(data):,}{why}"
            )
        if (end := cell * self._stretch + len(data)) > self._reach:
            raise ValueError(f"this process needs `ulimit -f` to allow {end:,} bytes")
        if system.own_write(os.pwrite(self.descriptor, data, cell * self._stretch)) != len(data):
            raise MemoryError(f"no room for a message of {len(data):,} bytes")

    def read(self, cell: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, cell * self._stretch)

    def free(self, cell: int) -> None:
        give_back(self.descriptor, cell * self._stretch, self._stretch)


class Mailboxes:
    """A run of cells, each with one writer at a time. An empty cell holds ``b""``."""

    def __init__(self, memory: memoryview, inline: int, spill: SpillFile, first_cell: int) -> None:
        self._memory = memory
        self.inline = inline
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
        if size > self.inline:
            return self._spill.read(self._first_cell + cell, size)
        start = cell * self._stride + HEADER
        return bytes(self._memory[start : start + size])

    def __setitem__(self, cell: int, data: bytes) -> None:
        size = len(data)
        if size > self.inline:
            self._spill.write(self._first_cell + cell, data)
        else:
            start = cell * self._stride + HEADER
            self._memory[start : start + size] = data
        self.sizes[cell] = size

    def discard(self, cell: int) -> None:
        """Empties a cell whose message has spilled, and frees its pages."""
        if self.sizes[cell] > self.inline:
            self.sizes[cell] = 0
            self._spill.free(self._first_cell + cell)

    def cell(self, cell: int) -> memoryview:
        """The bytes of a cell's length, and its room for a message."""
        return self._memory[cell * self._stride : (cell + 1) * self._stride]

    def header(self, cell: int) -> memoryview:
        """The bytes of a cell's length. Zeroing them empties it."""
        return self._memory[cell * self._stride : cell * self._stride + HEADER]

    def part(self, cells: range) -> Mailboxes:
        memory = self._memory[cells.start * self._stride : cells.stop * self._stride]
        return Mailboxes(memory, self.inline, self._spill, self._first_cell + cells.start)
