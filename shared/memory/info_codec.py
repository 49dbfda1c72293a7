"""One shard's info dicts as one message.

Pickling a NumPy scalar takes microseconds, and MuJoCo returns several on every step. So where
all dicts have the same keys and plain numbers, they travel as a packed table, which an adapter
can also read by column. Anything else is pickled.
"""

import functools
import pickle
import struct
from itertools import chain
from typing import Any

import numpy as np

from envloom.shared.memory.mailbox import dumps

Infos = dict[int, dict[Any, Any]]  # by index within the shard; empty dicts are left out

_TABLE = b"T"  # a pickle starts with 0x80
_CODES: dict[type, str] = {
    float: "d", int: "q", bool: "?", np.float64: "d", np.float32: "f", np.bool_: "?",
    np.int64: "q", np.int32: "i", np.int16: "h", np.int8: "b",
    np.uint64: "Q", np.uint32: "I", np.uint16: "H", np.uint8: "B",
}  # fmt: skip


class InfoEncoder:
    """Remembers the last table's shape, which most envs keep from step to step."""

    def __init__(self) -> None:
        self._shape: tuple[list[int], list[Any], list[type]] = ([], [], [])
        self._head = b""
        self._pack = struct.Struct("").pack

    def encode(self, infos: Infos) -> bytes:
        if not infos:
            return b""
        dicts = infos.values()
        values = list(chain.from_iterable(map(dict.values, dicts)))
        shape = (list(infos), list(chain.from_iterable(dicts)), list(map(type, values)))
        if shape == self._shape or self._learn(*shape):
            try:
                return self._head + self._pack(*values)
            except struct.error:  # an integer past 64 bits
                pass
        return dumps(infos)

    def _learn(self, indices: list[int], keys: list[Any], types: list[type]) -> bool:
        count = len(indices)
        width = len(keys) // count
        row_keys, row_types = keys[:width], types[:width]
        if not (
            all(kind in _CODES for kind in row_types)
            and all(type(key) is str for key in row_keys)
            and len(set(row_keys)) == width
            and (keys, types) == (row_keys * count, row_types * count)
        ):
            return False
        head = pickle.dumps((indices, row_keys, row_types))
        self._head = _TABLE + len(head).to_bytes(4, "little") + head
        self._pack = struct.Struct("=" + "".join(_CODES[kind] for kind in types)).pack
        self._shape = (indices, keys, types)
        return True


@functools.lru_cache(maxsize=256)
def _table_shape(head: bytes) -> tuple[list[int], list[str], list[type], np.dtype]:
    indices, keys, types = pickle.loads(head)
    return indices, keys, types, np.dtype([(f"f{k}", np.dtype(t)) for k, t in enumerate(types)])


def decode_table(data: bytes) -> tuple[list[int], list[tuple[str, type, np.ndarray]]] | None:
    """The indices and each ``(key, value type, column)``, if the message is a table."""
    if data[:1] != _TABLE:
        return None
    start = 5 + int.from_bytes(data[1:5], "little")
    indices, keys, types, dtype = _table_shape(data[5:start])
    table = np.frombuffer(data, dtype, offset=start)
    return indices, [(key, types[k], table[f"f{k}"]) for k, key in enumerate(keys)]


def decode_infos(data: bytes) -> Infos:
    table = decode_table(data)
    if table is None:
        return pickle.loads(data) if data else {}
    indices, columns = table
    keys = [key for key, _, _ in columns]
    values = [c.tolist() if kind in (float, int, bool) else list(c) for _, kind, c in columns]
    rows = zip(*values, strict=True)
    return {i: dict(zip(keys, row, strict=True)) for i, row in zip(indices, rows, strict=True)}
