"""The file of a ``TransitionStore``: a prefix, a JSON header, the arrays' bytes and a checksum."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from envloom.shared.envelope import Envelope, file_name
from envloom.shared.spaces.leaves import tree_leaves

FORMAT_VERSION = 1
MAX_HEADER_BYTES = 2**20

_ENVELOPE = Envelope(b"ENVLOOMT", FORMAT_VERSION, "a file of saved transitions", ValueError)
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Node(msgspec.Struct, omit_defaults=True, rename={"by_key": "dict", "parts": "tuple"}):
    """A dict, a tuple, or else an array with rows of this dtype and shape."""

    by_key: list[tuple[str | int | bool, _Node]] | None = None
    parts: list[_Node] | None = None
    dtype: str | None = None
    shape: list[_Count] | None = None


class _Header(msgspec.Struct):
    capacity: _Count
    rows: _Count
    tree: _Node


def write(path: Path, capacity: int, rows: int, oldest: int, tree: dict[str, Any]) -> None:
    """Save the first ``rows`` of each array, starting at ``oldest`` and wrapping around."""
    header = msgspec.json.encode(_Header(capacity, rows, _node_of(tree)))
    if len(header) > MAX_HEADER_BYTES:
        expected = f"a header of at most {MAX_HEADER_BYTES:,} bytes"
        raise ValueError(f"expected {expected} but these spaces need {len(header):,}")
    parts = (part for leaf in tree_leaves(tree) for part in (leaf[oldest:rows], leaf[:oldest]))
    body = (_as_array(part).reshape(-1).view(np.uint8).data for part in parts)
    _ENVELOPE.write(path, chain([len(header).to_bytes(4, "little"), header], body), private=False)


def read(path: Path, names: Iterable[str]) -> tuple[int, int, dict[str, Any]]:
    """The capacity, the number of rows and the arrays, which are those ``names`` of a store."""
    _, contents = _ENVELOPE.read(path)
    header_size = int.from_bytes(contents[:4], "little")
    encoded, body = np.split(np.frombuffer(contents[4:], np.uint8), [header_size])
    try:
        if header_size > MAX_HEADER_BYTES:
            raise ValueError(f"more than {MAX_HEADER_BYTES:,} bytes")
        header = msgspec.json.decode(encoded.data, type=_Header)
        if header.rows > header.capacity:
            raise ValueError(f"{header.rows} rows in a capacity of {header.capacity}")
        tree = _arrays(header, body)
        if header.rows and not (isinstance(tree, dict) and {*tree, "next_masks"} == {*names}):
            raise ValueError("other fields than those of a transition")
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{file_name(path)} has a malformed header: {error}") from error
    return header.capacity, header.rows, tree


def _node_of(tree: Any) -> _Node:
    if isinstance(tree, dict):
        if not all(isinstance(key, str | int) for key in tree):
            raise TypeError(f"expected str or int keys to save but received {list(tree)}")
        return _Node(by_key=[(key, _node_of(child)) for key, child in tree.items()])
    if isinstance(tree, tuple):
        return _Node(parts=list(map(_node_of, tree)))
    return _Node(dtype=_numeric(_as_array(tree[:0]).dtype).str, shape=list(tree.shape[1:]))


def _arrays(header: _Header, body: np.ndarray) -> Any:
    offset = 0

    def take(node: _Node) -> Any:
        nonlocal offset
        if node.by_key is not None:
            return {key: take(child) for key, child in node.by_key}
        if node.parts is not None:
            return tuple(map(take, node.parts))
        if node.dtype is None or node.shape is None:
            raise ValueError("an array without a dtype or a shape")
        dtype, shape = _numeric(np.dtype(node.dtype)), (header.rows, *node.shape)
        start, offset = offset, offset + math.prod(shape) * dtype.itemsize
        return body[start:offset].view(dtype).reshape(shape)

    tree = take(header.tree)
    if offset != len(body):
        raise ValueError(f"{offset:,} bytes of arrays where the file has {len(body):,}")
    return tree


def _as_array(leaf: Any) -> np.ndarray:
    return leaf if isinstance(leaf, np.ndarray) else leaf.cpu().numpy()


def _numeric(dtype: np.dtype) -> np.dtype:
    if dtype.kind not in "biufc":
        raise TypeError(f"expected numeric arrays but received {dtype}")
    return dtype
