"""A replay buffer that is fed a pool's batches, and the file in which it is saved."""

import json
import math
import os
import secrets
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3

from envloom.client.batch import Batch, frame_of
from envloom.client.learning.ring_batch import (
    RingBatch,
    count_rows,
    map_tree,
    matching_leaves,
    tree_leaves,
)
from envloom.shared.spaces.action_map import ActionMap, action_columns, stack_actions
from envloom.shared.spaces.leaves import assemble

FORMAT_VERSION = 1
MAX_HEADER_BYTES = 2**20
MAX_SAMPLE_SIZE = 2**24

_MAGIC = b"ENVLOOMT"
_PREFIX = struct.Struct("<8sII")  # magic, format version, header length
_DIGEST_BYTES = 32


@dataclass(frozen=True, eq=False)
class Transitions:
    """Transitions from a ``TransitionStore``, a row each, in arrays that the caller owns.

    Attributes:
        obs: The observation on which the action was chosen.
        actions: That action.
        rewards: What the seat that acted got for it.
        next_obs: The observation that followed; at an episode's end, its last one.
        terminated: The episode ended, and nothing follows ``next_obs``.
        truncated: The episode was cut short.
        actor: The seat that acted.
        next_actor: The seat to act on ``next_obs``, -1 for none.
        next_masks: The legal actions in ``next_obs`` as dense bools; ``None`` without masks.
    """

    obs: Any
    actions: Any
    rewards: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    actor: Any
    next_actor: Any
    next_masks: Any = None


class TransitionStore:
    """The latest ``capacity`` transitions of one pool. Give it every batch, in order.

    Args:
        capacity: The number of transitions, from 1 to 2**32.
        device: On ``"cpu"`` samples are NumPy arrays; on any other torch device, tensors.
    """

    def __init__(self, capacity: int, device: Any = "cpu") -> None:
        self._ring = RingBatch(capacity, device)
        self._added = 0
        # The open half of each row's next transition. A row is an env, or an agent in one.
        self._slot_of: dict[tuple[int, int], int] = {}
        self._seen: Any = None
        self._actions: Any = None
        self._has_action = np.zeros(0, bool)

    @property
    def capacity(self) -> int:
        """The most transitions that it holds."""
        return self._ring.capacity

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def __repr__(self) -> str:
        return f"<TransitionStore with {len(self):,} of {self.capacity:,} transitions>"

    def add(self, batch: Any, actions: Any = None) -> None:
        """Copy in a batch, pairing each ``valid`` row with that row's previous observation.

        Args:
            batch: What ``reset``, ``step`` or ``recv`` returned.
            actions: What ``step`` was given: a row per row of ``batch``, or a map by entity.
                Leave it out after a reset, and when ``record_actions`` was told of them.
        """
        keys = _row_keys(batch)
        seen = {"obs": batch.obs, "actor": batch.actor}
        count_rows(seen)  # refuses observations that are not arrays
        if self._seen is not None:
            matching_leaves(self._seen, seen)
        slots = self._slots(keys)
        paired = batch.valid & (slots >= 0)
        rows = np.flatnonzero(paired)
        if actions is not None:
            taken = _take(_stacked(batch, actions, keys, needed=paired), rows)
        else:
            rows = rows[self._has_action[slots[rows]]]
            # A batch from a reset, even of some envs, has a row that is not valid.
            if len(keys) and paired.all() and not len(rows):
                raise ValueError(
                    "expected the actions that led to this batch but received none: pass them "
                    "to add, or to record_actions when they are sent"
                )
            taken = _take(self._actions, slots[rows]) if len(rows) else None
        if len(rows):
            before = _take(self._seen, slots[rows])
            self._ring.push(self._added, {**before, "actions": taken, **_outcome(batch, rows)})
            self._added += len(rows)
        self._remember(keys, slots, seen)

    def record_actions(self, batch: Any, actions: Any) -> None:
        """Note the actions chosen for the rows of ``batch``, which has been added.

        This is for ``send`` and ``recv``, where the rows come back in other batches. ``add``
        then finds each row's action by itself.
        """
        keys = _row_keys(batch)
        slots = self._slots(keys)
        if (slots < 0).any():
            raise ValueError("expected a batch that has been added but received a new one")
        stacked = _stacked(batch, actions, keys, needed=batch.needs_action)
        self._actions = _put(self._actions, slots, stacked, len(self._has_action))
        self._has_action[slots] = True

    def sample(self, size: int, rng: np.random.Generator | int | None = None) -> Transitions:
        """Draw ``size`` transitions (at most 2**24) uniformly, with replacement.

        ``rng`` is a NumPy generator, or a seed for a new one.
        """
        if isinstance(size, bool) or not isinstance(size, int | np.integer):
            raise TypeError(f"expected an integer size but received {type(size).__name__}")
        if not 0 <= size <= MAX_SAMPLE_SIZE:
            raise ValueError(f"expected a size from 0 to {MAX_SAMPLE_SIZE:,} but received {size}")
        return self._rows(np.random.default_rng(rng).integers(max(len(self), 1), size=size))

    def export(self) -> Transitions:
        """A copy of all the transitions, oldest first."""
        return self._rows(np.arange(len(self)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the transitions to one file. An older file there is replaced whole, or stays."""
        path = Path(path)
        temporary = path.with_name(f".envloom-{secrets.token_hex(8)}.tmp")
        digest = blake3()
        try:
            with open(temporary, "xb") as file:
                for chunk in self._file_chunks():
                    digest.update(chunk)
                    file.write(chunk)
                file.write(digest.digest())
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
        finally:
            temporary.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Any = "cpu") -> "TransitionStore":
        """Read what ``save`` wrote. Nothing in the file is run as code.

        The store has no open episodes: each row starts afresh from the next batch added.
        A file that is cut off, damaged, foreign or from a newer release is a ``ValueError``.
        """
        header, body = _read_verified(Path(path))
        try:
            capacity, rows, transitions = _decode(header, body)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise ValueError(
                f"expected saved transitions in {path} but received a malformed header: {error}"
            ) from error
        store = cls(capacity, device)
        store._ring.push(0, transitions)
        store._added = rows
        return store

    def _rows(self, positions: np.ndarray) -> Transitions:
        if not self._added:
            raise ValueError("expected at least one transition but the store is empty")
        return Transitions(**self._ring.sample(positions + (self._added - len(self))))

    def _slots(self, keys: list[tuple[int, int]]) -> np.ndarray:
        return np.array([self._slot_of.get(key, -1) for key in keys], np.int64)

    def _remember(self, keys: list[tuple[int, int]], slots: np.ndarray, seen: Any) -> None:
        for row in np.flatnonzero(slots < 0).tolist():
            slots[row] = self._slot_of.setdefault(keys[row], len(self._slot_of))
        if len(self._slot_of) > len(self._has_action):
            self._has_action = _grown(self._has_action, len(self._slot_of))
        self._seen = _put(self._seen, slots, seen, len(self._has_action))
        self._has_action[slots] = False

    def _file_chunks(self) -> Iterator[Any]:
        storage = self._ring.storage or {}
        header = {"capacity": self.capacity, "rows": len(self), "tree": _encode_tree(storage)}
        encoded = json.dumps(header).encode()
        if len(encoded) > MAX_HEADER_BYTES:
            raise ValueError(
                f"expected a header of at most {MAX_HEADER_BYTES:,} bytes "
                f"but these spaces need {len(encoded):,}"
            )
        yield _PREFIX.pack(_MAGIC, FORMAT_VERSION, len(encoded)) + encoded
        oldest = (self._added - len(self)) % self.capacity
        for leaf in tree_leaves(storage):
            for part in leaf[oldest : len(self)], leaf[:oldest]:
                yield _as_array(part).reshape(-1).view(np.uint8).data


def _row_keys(batch: Any) -> list[tuple[int, int]]:
    if not isinstance(batch, Batch):
        raise TypeError(f"expected a Batch but received {type(batch).__name__}")
    env_ids = batch.env_id.tolist()
    agent_ids = [0] * len(env_ids) if batch.agent_id is None else batch.agent_id.tolist()
    return list(zip(env_ids, agent_ids, strict=True))


def _stacked(batch: Any, actions: Any, keys: list[tuple[int, int]], needed: Any) -> Any:
    """``actions`` in the dtypes and structure of the action space, a row per row of ``batch``."""
    space = frame_of(batch).layout.spec.action_space
    # The keys of a Dict space's own parts are never pairs.
    if isinstance(actions, ActionMap) or (
        isinstance(actions, Mapping) and all(isinstance(key, tuple) for key in actions)
    ):
        return stack_actions(space, actions, keys, needed)
    return assemble(space, action_columns(space, actions, len(keys)))


def _outcome(batch: Any, rows: np.ndarray) -> dict[str, Any]:
    """What the step led to in ``rows``, from before any autoreset."""
    terminated, truncated = batch.terminated[rows], batch.truncated[rows]
    following = {"next_obs": batch.obs, "next_actor": batch.actor}
    masks = frame_of(batch).dense_masks()
    if masks is not None:
        following["next_masks"] = masks
    following = _take(following, rows)
    ended = np.flatnonzero(terminated | truncated)
    if len(ended) and batch.final_obs is not None:
        final = {"next_obs": batch.final_obs, "next_actor": batch.final_actor}
        if masks is not None:
            final["next_masks"] = batch.final_masks
        _put(following, ended, _take(final, rows[ended]), len(rows))
    flags = {"terminated": terminated, "truncated": truncated}
    return {"rewards": batch.rewards[rows], **flags, **following}


def _take(tree: Any, rows: np.ndarray) -> Any:
    return map_tree(lambda array: array[rows], tree)


def _put(tree: Any, rows: np.ndarray, values: Any, size: int) -> Any:
    """Write ``values`` to ``rows`` of ``tree``, made or grown to ``size`` rows if need be."""
    if tree is None:
        tree = _take(values, rows[:0])
    if count_rows(tree) < size:
        tree = map_tree(lambda array: _grown(array, size), tree)
    for stored, given in matching_leaves(tree, values):
        stored[rows] = given
    return tree


def _grown(array: np.ndarray, size: int) -> np.ndarray:
    return np.concatenate([array, np.zeros((size - len(array), *array.shape[1:]), array.dtype)])


def _as_array(leaf: Any) -> np.ndarray:
    return leaf if isinstance(leaf, np.ndarray) else leaf.cpu().numpy()


def _encode_tree(tree: Any) -> dict[str, Any]:
    if isinstance(tree, dict):
        if not all(isinstance(key, str | int) for key in tree):
            raise TypeError(f"expected str or int keys to save but received {list(tree)}")
        return {"dict": [[key, _encode_tree(child)] for key, child in tree.items()]}
    if isinstance(tree, tuple):
        return {"tuple": [_encode_tree(child) for child in tree]}
    return {"dtype": _numeric(_as_array(tree[:0]).dtype).str, "shape": list(tree.shape[1:])}


def _numeric(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind not in "biufc":
        raise TypeError(f"expected numeric arrays but received {dtype}")
    return dtype


def _read_verified(path: Path) -> tuple[bytes, np.ndarray]:
    """A file's header and the bytes of its arrays, once its version and checksum hold."""
    with open(path, "rb") as file:
        prefix = file.read(_PREFIX.size)
        if not _MAGIC.startswith(prefix[: len(_MAGIC)]):
            raise ValueError(f"expected saved transitions in {path} but received another format")
        damaged = f"expected saved transitions in {path} but received a cut-off or damaged file"
        if len(prefix) < _PREFIX.size:
            raise ValueError(damaged)
        _, version, header_size = _PREFIX.unpack(prefix)
        if version > FORMAT_VERSION:
            raise ValueError(
                f"expected format version {FORMAT_VERSION} in {path} but received {version}: "
                "upgrade envloom to read it"
            )
        # Mapped, so that loading needs memory for one copy only.
        contents = np.asarray(np.memmap(file, np.uint8, "r"))
    signed, digest = contents[:-_DIGEST_BYTES], contents[-_DIGEST_BYTES:].tobytes()
    if header_size > MAX_HEADER_BYTES or blake3(signed.data).digest() != digest:
        raise ValueError(damaged)
    body_start = _PREFIX.size + header_size
    return signed[_PREFIX.size : body_start].tobytes(), signed[body_start:]


def _decode(encoded_header: bytes, body: np.ndarray) -> tuple[int, int, dict[str, Any]]:
    header = json.loads(encoded_header)
    capacity, rows = header["capacity"], header["rows"]
    if type(capacity) is not int or type(rows) is not int or not 0 <= rows <= capacity:
        raise ValueError(f"{rows!r:.40} rows in a capacity of {capacity!r:.40}")
    offset = 0

    def decode_tree(node: Any) -> Any:
        nonlocal offset
        if "dict" in node:
            return {key: decode_tree(child) for key, child in node["dict"]}
        if "tuple" in node:
            return tuple(map(decode_tree, node["tuple"]))
        dtype, shape = _numeric(np.dtype(str(node["dtype"]))), (rows, *node["shape"])
        if not all(type(side) is int and side >= 0 for side in shape):
            raise ValueError(f"the shape {shape!r:.80}")
        start, offset = offset, offset + math.prod(shape) * dtype.itemsize
        return body[start:offset].view(dtype).reshape(shape)

    transitions = decode_tree(header["tree"])
    if offset != len(body):
        raise ValueError(f"{offset:,} bytes of arrays where the file has {len(body):,}")
    names = {field.name for field in fields(Transitions)}
    if rows and not (isinstance(transitions, dict) and {*transitions, "next_masks"} == names):
        raise ValueError("other fields than those of a transition")
    return capacity, rows, transitions
