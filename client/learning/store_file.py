"""The file of a ``TransitionStore``: in an envelope, a JSON header and then the arrays' bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from envloom.client.learning.priorities import Priorities
from envloom.client.learning.ring_batch import MAX_CAPACITY, count_rows, matching_leaves
from envloom.client.learning.stored_observations import UNKNOWN
from envloom.client.learning.transition_ring import TransitionRing
from envloom.shared.envelope import Envelope, file_name
from envloom.shared.file_writer import StrPath
from envloom.shared.spaces.leaves import map_tree, tree_leaves

FORMAT_VERSION = 2
MAX_HEADER_BYTES = 2**20

_ENVELOPE = Envelope(b"ENVLOOMT", FORMAT_VERSION, "a file of saved transitions", ValueError)
_PIECE_BYTES = 2**24
_COLUMNS = {"rewards", "terminated", "truncated", "actor", "next_actor"}
_OPTIONAL_COLUMNS = {"next_masks", "seat_rewards"}
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class Settings(NamedTuple):
    """The arguments of a store, which its file keeps."""

    capacity: int
    n_step: int = 1
    gamma: float = 0.99
    frame_stack: int | None = None

    def new_ring(self, obs: Any, actions: Any, columns: dict[str, np.ndarray]) -> TransitionRing:
        return TransitionRing(
            self.capacity, obs, actions, columns, n_step=self.n_step, frame_stack=self.frame_stack
        )


class Contents(NamedTuple):
    settings: Settings
    ring: TransitionRing | None = None  # None for an empty store
    priorities: Priorities | None = None


class _Node(msgspec.Struct, omit_defaults=True, rename={"by_key": "dict", "parts": "tuple"}):
    """A dict, a tuple, or else an array with rows of this dtype and shape."""

    by_key: list[tuple[str | int | bool, _Node]] | None = None
    parts: list[_Node] | None = None
    dtype: str | None = None
    shape: list[_Count] | None = None
    rows: _Count | None = None  # by default, the header's


class _Header(msgspec.Struct):
    capacity: Annotated[int, msgspec.Meta(ge=1, le=MAX_CAPACITY)]
    rows: _Count
    tree: _Node
    # Version 1 has only those.
    n_step: int = 1
    gamma: float = 0.99
    frame_stack: int | None = None
    added: _Count = 0
    highest_priority: Annotated[float, msgspec.Meta(gt=0)] = 1.0


@dataclass
class _Gathered:
    """An array that is written in pieces, so that saving takes no second copy of it."""

    gather: Callable[[Any], np.ndarray]
    index: np.ndarray

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.gather(self.index[rows])


def write(path: StrPath, contents: Contents) -> None:
    settings, ring, priorities = contents
    tree, rows, added = ({}, 0, 0) if ring is None else (_tree_of(ring), len(ring), ring.added)
    if priorities:
        tree["priorities"] = priorities.values[:rows]
    highest = priorities.highest if priorities else 1.0
    header = msgspec.json.encode(
        _Header(
            rows=rows,
            tree=_node_of(tree, rows),
            added=added,
            highest_priority=highest,
            **settings._asdict(),
        )
    )
    if len(header) > MAX_HEADER_BYTES:
        expected = f"a header of at most {MAX_HEADER_BYTES:,} bytes"
        raise ValueError(f"expected {expected} but these spaces need {len(header):,}")
    body = chain.from_iterable(map(_pieces, tree_leaves(tree)))
    _ENVELOPE.write(path, chain([len(header).to_bytes(4, "little"), header], body), private=False)


def read(path: StrPath) -> Contents:
    version, contents = _ENVELOPE.read(path)
    header_size = int.from_bytes(contents[:4], "little")
    encoded, body = np.split(np.frombuffer(contents[4:], np.uint8), [header_size])
    try:
        if header_size > MAX_HEADER_BYTES:
            raise ValueError(f"more than {MAX_HEADER_BYTES:,} bytes")
        header = msgspec.json.decode(encoded.data, type=_Header)
        if header.rows > header.capacity:
            raise ValueError(f"{header.rows} rows in a capacity of {header.capacity}")
        settings = Settings(header.capacity, header.n_step, header.gamma, header.frame_stack)
        tree = _arrays(header, body)
        if not header.rows:
            return Contents(settings)
        if not isinstance(tree, dict):
            raise TypeError("no fields of a transition")
        if version == 1:
            return Contents(Settings(header.capacity), ring_of_version_1(header.capacity, tree))
        priorities = _priorities_of(header, tree.pop("priorities", None))
        return Contents(settings, _ring_of(settings, header.added, tree), priorities)
    except KeyError as error:
        raise ValueError(f"{file_name(path)} has a malformed header: no {error}") from error
    except (msgspec.DecodeError, ValueError, TypeError, IndexError, RecursionError) as error:
        raise ValueError(f"{file_name(path)} has a malformed header: {error}") from error


def ring_of_version_1(capacity: int, tree: dict[str, Any]) -> TransitionRing:
    """That version has every ``obs`` and ``next_obs`` whole, oldest first."""
    obs, next_obs = tree.pop("obs"), tree.pop("next_obs")
    ring = _filled(Settings(capacity), count_rows((obs, next_obs, tree)), obs, tree)
    for stored, (first, second) in zip(
        ring.observations, matching_leaves(obs, next_obs), strict=True
    ):
        stored.fill(np.arange(2 * len(first)).reshape(2, -1).T, first, second)
    return ring


def _tree_of(ring: TransitionRing) -> dict[str, Any]:
    """Frames that nothing holds are left out, and the others are numbered anew."""
    rows = len(ring)
    numbers, frames = [], []
    for stored in ring.observations:
        in_use = stored.in_use([stored.numbers[:rows]])
        old = stored.numbers[:rows] if stored.is_stack else stored.numbers[:rows, :, 0]
        numbers.append(_Gathered((in_use.cumsum() - 1).take, old))
        frames.append(_Gathered(stored.frames, in_use.nonzero()[0]))
    others = map_tree(lambda x: x[:rows], {"actions": ring.actions, **ring.columns})
    return {"frames": ring.as_obs(frames), "frame_numbers": ring.as_obs(numbers), **others}


def _ring_of(settings: Settings, added: int, tree: dict[str, Any]) -> TransitionRing:
    frames, numbers = tree.pop("frames"), tree.pop("frame_numbers")
    if count_rows((numbers, tree)) != min(added, settings.capacity):
        raise ValueError(f"too few or too many rows for {added} transitions")
    pairs = list(zip(tree_leaves(frames), tree_leaves(numbers), strict=True))
    likes = iter([np.zeros((0, *n.shape[2:], *x.shape[1:]), x.dtype) for x, n in pairs])
    ring = _filled(settings, added, map_tree(lambda _: next(likes), frames), tree)
    if settings.n_step > 1:
        _require_between(UNKNOWN, len(ring), tree["successor"])
    for stored, (own_frames, own_numbers) in zip(ring.observations, pairs, strict=True):
        _require_between(0, len(own_frames), own_numbers)
        stored.fill(own_numbers, own_frames)
    return ring


def _filled(settings: Settings, added: int, obs: Any, tree: dict[str, Any]) -> TransitionRing:
    """A ring with all but its observations."""
    actions = tree.pop("actions")
    if tree.keys() - _OPTIONAL_COLUMNS - {"successor"} != _COLUMNS:
        raise ValueError("other fields than those of a transition")
    ring = settings.new_ring(obs, actions, tree)
    for target, values in matching_leaves((ring.actions, ring.columns), (actions, tree)):
        target[: len(values)] = values
    ring.added = added
    return ring


def _priorities_of(header: _Header, values: np.ndarray | None) -> Priorities | None:
    if values is None:
        return None
    _require_between(0, math.inf, values)
    priorities = Priorities(header.capacity)
    priorities.values[: header.rows] = values
    priorities.highest, priorities.added = header.highest_priority, header.added
    return priorities


def _require_between(low: int, stop: float, values: np.ndarray) -> None:
    if not low <= np.min(values) <= np.max(values) < stop:
        raise ValueError(f"a number outside [{low}, {stop})")


def _pieces(array: np.ndarray | _Gathered) -> Iterator[memoryview]:
    rows = max(_PIECE_BYTES // max(array[:1].nbytes, 1), 1)
    for start in range(0, len(array), rows):
        yield array[start : start + rows].reshape(-1).view(np.uint8).data


def _node_of(tree: Any, rows: int) -> _Node:
    if isinstance(tree, dict):
        if not all(isinstance(key, str | int) for key in tree):
            raise TypeError(f"expected str or int keys to save but received {list(tree)}")
        return _Node(by_key=[(key, _node_of(child, rows)) for key, child in tree.items()])
    if isinstance(tree, tuple):
        return _Node(parts=[_node_of(child, rows) for child in tree])
    like, own_rows = tree[:0], None if len(tree) == rows else len(tree)
    return _Node(dtype=_numeric(like.dtype).str, shape=list(like.shape[1:]), rows=own_rows)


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
        dtype = _numeric(np.dtype(node.dtype))
        shape = (header.rows if node.rows is None else node.rows, *node.shape)
        start, offset = offset, offset + math.prod(shape) * dtype.itemsize
        return body[start:offset].view(dtype).reshape(shape)

    tree = take(header.tree)
    if offset != len(body):
        raise ValueError(f"{offset:,} bytes of arrays where the file has {len(body):,}")
    return tree


def _numeric(dtype: np.dtype) -> np.dtype:
    if dtype.kind not in "biufc":
        raise TypeError(f"expected numeric arrays but received {dtype}")
    return dtype
