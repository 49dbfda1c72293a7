"""One shard's info dicts as one message.

Pickling a NumPy scalar takes microseconds, and MuJoCo returns several on every step. So the plain
numbers with which the dicts begin travel as a packed table, which an adapter can also read by
key. Whatever else they hold is pickled. A vector env's have a form of their own: ``vector_infos``.
"""

import functools
import pickle
import struct
from itertools import islice, takewhile
from typing import Any, NamedTuple

import numpy as np

from envloom.shared.memory.mailbox import dumps
from envloom.shared.memory.vector_infos import MARK, Info, decode_parts, is_mask, split_infos
from envloom.shared.speedups import Infos, InfoTable, pack_rows

_SIZES = struct.Struct("=II")  # of the table's head and of its rows, which the rest follows
_NO_TABLE = InfoTable((), (), "", pickle.dumps(((), ())))
NUMBERS: dict[type, str] = {
    float: "d", int: "q", bool: "?", np.float64: "d", np.float32: "f", np.bool_: "?",
    np.int64: "q", np.int32: "i", np.int16: "h", np.int8: "b",
    np.uint64: "Q", np.uint32: "I", np.uint16: "H", np.uint8: "B",
}  # fmt: skip


class Table(NamedTuple):
    indices: np.ndarray
    by_key: list[tuple[str, type, np.ndarray]]  # with the type that the env gave
    rest: Infos


class InfoEncoder:
    """Remembers the last table's keys, which most envs keep from step to step."""

    def __init__(self) -> None:
        self.table = _NO_TABLE

    def encode(self, infos: Infos) -> bytes:
        if not infos:
            return b""
        rows, others = pack_rows(infos, self.table)
        if len(others) == len(infos) and self._learn(min(infos.values(), key=len)):
            rows, others = pack_rows(infos, self.table)
        rest = {i: dict(islice(infos[i].items(), taken, None)) for i, taken in others}
        sizes = _SIZES.pack(len(self.table.head), len(rows))
        return b"".join((sizes, self.table.head, rows, dumps(rest) if rest else b""))

    def _learn(self, info: dict[Any, Any]) -> bool:
        """True if that changes the table."""
        items = list(takewhile(lambda x: type(x[0]) is str and type(x[1]) in NUMBERS, info.items()))
        keys, types = tuple(key for key, _ in items), tuple(type(value) for _, value in items)
        if (keys, types) == self.table[:2]:
            return False
        codes = "".join(NUMBERS[kind] for kind in types)
        self.table = InfoTable(keys, types, codes, pickle.dumps((keys, types)))
        return True


@functools.lru_cache(maxsize=256)
def _table_shape(head: bytes) -> tuple[list[tuple[str, type, str]], np.dtype]:
    keys, types = pickle.loads(head)
    fields = [(key, kind, f"f{k}") for k, (key, kind) in enumerate(zip(keys, types, strict=True))]
    return fields, np.dtype([("index", np.uint32), *((name, kind) for _, kind, name in fields)])


def decode_tables(data: bytes) -> list[Table]:
    if data.startswith(MARK):
        return [_table_of(*part) for part in decode_parts(data)]
    return [_decode_table(data)]


def _table_of(info: Info, envs: np.ndarray) -> Table:
    """Takes the arrays of numbers that all these envs have, and splits the rest."""
    by_key = [
        (key, values.dtype.type, values)
        for key, values in info.items()
        if type(key) is str
        and type(values) is np.ndarray
        and values.dtype.type in NUMBERS
        and not is_mask(key, info)
        and np.all(info.get(f"_{key}", True))
    ]
    taken = {name for key, _, _ in by_key for name in (key, f"_{key}")}
    rest = split_infos({key: values for key, values in info.items() if key not in taken})
    return Table(envs, by_key, {int(envs[entry]): each for entry, each in rest.items()})


def _decode_table(data: bytes) -> Table:
    head, size = _SIZES.unpack_from(data)
    start = _SIZES.size + head
    fields, dtype = _table_shape(data[_SIZES.size : start])
    table = np.frombuffer(data, dtype, size // dtype.itemsize, start)
    rest = pickle.loads(data[start + size :]) if len(data) > start + size else {}
    return Table(table["index"], [(key, kind, table[name]) for key, kind, name in fields], rest)


def decode_infos(data: bytes) -> Infos:
    if not data:
        return {}
    if data.startswith(MARK):
        parts = decode_parts(data)
        return {int(envs[k]): x for info, envs in parts for k, x in split_infos(info).items()}
    indices, by_key, rest = _decode_table(data)
    keys = [key for key, _, _ in by_key]
    values = [x.tolist() if kind in (float, int, bool) else list(x) for _, kind, x in by_key]
    infos = {i: dict(zip(keys, row)) for i, row in zip(indices.tolist(), zip(*values))}  # noqa: B905
    return infos | {i: infos.get(i, {}) | more for i, more in rest.items()}
