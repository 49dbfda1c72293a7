"""A fixed number of rows of arrays or tensors, written round and round."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy import ndarray

from envloom.shared.checks import Integer, any_integer, integer
from envloom.shared.spaces.leaves import map_tree, tree_leaves

MAX_CAPACITY = 2**32


class RingBatch:
    """``capacity`` rows, in which row ``index`` is kept at ``index % capacity``.

    The first push sets the structure, shapes and dtypes, and fills the ring with zeros. Data is
    a NumPy array or a torch tensor with rows along its first axis, or dicts and tuples of them.

    Args:
        capacity: The number of rows, from 1 to 2**32.
        device: On ``"cpu"``, arrays stay arrays and tensors stay tensors. On any other torch
            device, everything is kept as tensors there.

    >>> ring = RingBatch(4)
    >>> ring.push(3, np.array([1, 2]))
    >>> ring.sample([0, 1, 2, 3])
    array([2, 0, 0, 1])
    """

    def __init__(self, capacity: Integer, device: object = "cpu") -> None:
        self._capacity = integer(1, MAX_CAPACITY)("capacity", capacity)
        self._device = checked_device(device)
        self._storage: Any = None
        # The last array, or flat dict of arrays, that passed the checks: its like needs no more.
        self._dtype: np.dtype | None = None
        self._shape: tuple[int, ...] | None = None
        self._fields: list[tuple[Any, ndarray, tuple[int, ...], np.dtype]] = []

    @classmethod
    def from_array(cls, data: Any, device: object = "cpu") -> "RingBatch":
        """Return a ring on ``device`` that holds a copy of ``data``, and has just its rows."""
        ring = cls(count_rows(data), device)
        ring.push(0, data)
        return ring

    @property
    def capacity(self) -> int:
        """The number of rows."""
        return self._capacity

    @property
    def device(self) -> str:
        """Where the rows are kept."""
        return self._device

    @property
    def storage(self) -> Any:
        """All the rows, not copied; ``None`` before the first push."""
        return self._storage

    def push(self, index: Integer, data: Any) -> None:
        """Copy rows into the ring, wrapping around at its end.

        Args:
            index: Where the first row goes.
            data: The rows, or a view of ``storage``. Gradients are dropped, and empty data
                is ignored. Of more than ``capacity`` rows, the last ``capacity`` are kept, where
                pushing them one by one would have left them.

        Raises:
            ValueError: The data differs from the first in structure, row shape or dtype. Nothing
                has been written.
        """
        # The usual push should cost little more than its copy, so it makes no further call.
        if (
            type(data) is ndarray
            and data.shape == self._shape
            and data.dtype is self._dtype
            and type(index) is int
        ):
            start = index % self._capacity
            end = start + len(data)
            if end <= self._capacity:
                self._storage[start:end] = data
                return
        elif type(data) is dict and type(index) is int and self._push_like_fields(index, data):
            return
        self._push_any(any_integer("index", index), data)

    def sample(self, indices: Any) -> Any:
        """Return a copy of some rows. Those that were never written are zeros.

        Args:
            indices: Integers, which wrap around as in ``push``.

        Raises:
            ValueError: Nothing has been pushed yet.
        """
        if self._storage is None:
            raise ValueError("expected a push before the first sample but received none")
        array = as_array(indices)
        if array.size and array.dtype.kind not in "iu":
            raise TypeError(f"expected integer indices but received {array.dtype}")
        rows = array.astype(np.int64).ravel() % self._capacity
        return map_tree(lambda x: x[rows].reshape((*array.shape, *x.shape[1:])), self._storage)

    def copy(self) -> "RingBatch":
        """Return a ring with the same rows that shares no memory with this one."""
        if self._storage is None:
            return type(self)(self._capacity, self._device)
        return self.from_array(self._storage, self._device)

    def __repr__(self) -> str:
        return f"RingBatch({self._capacity}, device={self._device!r})"

    def _push_like_fields(self, index: int, data: dict[Any, Any]) -> bool:
        fields = self._fields
        if not fields or len(fields) != len(data):
            return False
        for key, _, shape, dtype in fields:
            given = data.get(key)
            if type(given) is not ndarray or given.shape != shape or given.dtype is not dtype:
                return False
            if (given.base is not None or shape[0] == self._capacity) and self._may_share(given):
                return False
        start = index % self._capacity
        end = start + shape[0]
        if end > self._capacity:
            return False
        span = slice(start, end)
        for key, stored, _, _ in fields:
            stored[span] = data[key]
        return True

    def _push_any(self, index: int, data: Any) -> None:
        rows = count_rows(data)
        if not rows:
            return
        if self._device != "cpu":
            data = map_tree(as_tensor, data)
        if self._storage is None:
            self._storage = map_tree(self._allocate, data)
        # A push is several copies, and the first could change what a view of the ring shows.
        data = map_tree(lambda x: _copy_of(x) if self._may_share(x) else x, data)
        pairs = matching_leaves(self._storage, data)
        if type(data) is ndarray:
            self._shape, self._dtype = data.shape, data.dtype
        elif type(data) is dict and all(type(value) is ndarray for value in data.values()):
            self._fields = [(k, self._storage[k], v.shape, v.dtype) for k, v in data.items()]

        skipped = max(rows - self._capacity, 0)
        start = (index + skipped) % self._capacity
        split = skipped + self._capacity - start
        for stored, given in pairs:
            if not isinstance(given, ndarray):
                given = given.detach()
            if rows <= split:
                stored[start : start + rows - skipped] = given[skipped:] if skipped else given
            else:
                stored[start:] = given[skipped:split]
                stored[: rows - split] = given[split:]

    def _may_share(self, given: Any) -> bool:
        if isinstance(given, ndarray) and given.base is None and len(given) != self._capacity:
            return False
        own = tree_leaves(self._storage)
        if isinstance(given, ndarray):
            return any(isinstance(x, ndarray) and np.may_share_memory(x, given) for x in own)
        address = given.untyped_storage().data_ptr()
        return any(_is_tensor(x) and x.untyped_storage().data_ptr() == address for x in own)

    def _allocate(self, leaf: Any) -> Any:
        shape = (self._capacity, *leaf.shape[1:])
        if isinstance(leaf, ndarray):
            return np.zeros(shape, leaf.dtype)
        return leaf.new_zeros(shape, device=self._device)


def count_rows(data: Any) -> int:
    """The number of rows that every array in ``data`` has."""
    counts = set()
    for leaf in tree_leaves(data):
        if not (isinstance(leaf, ndarray) or _is_tensor(leaf)):
            expected = "arrays or tensors, or dicts and tuples of them,"
            raise TypeError(f"expected {expected} but received {type(leaf).__name__}")
        if not leaf.ndim:
            raise ValueError("expected an array of rows but received a scalar")
        counts.add(len(leaf))
    if len(counts) > 1:
        raise ValueError(f"expected arrays of one length but received lengths {sorted(counts)}")
    return counts.pop() if counts else 0


def matching_leaves(stored: Any, data: Any, path: tuple[Any, ...] = ()) -> list[tuple[Any, Any]]:
    """Pair the arrays of two trees, which must agree in all but their number of rows."""
    if type(stored) is dict and isinstance(data, Mapping) and stored.keys() == data.keys():
        keys: Any = stored
    elif type(stored) is tuple and isinstance(data, tuple) and len(stored) == len(data):
        keys = range(len(stored))
    elif type(stored) not in (dict, tuple) and _same_rows(stored, data):
        return [(stored, data)]
    else:
        where = " at " + "".join(f"[{key!r}]" for key in path) if path else ""
        raise ValueError(f"expected {_describe(stored)} but received {_describe(data)}{where}")
    return [pair for key in keys for pair in matching_leaves(stored[key], data[key], (*path, key))]


def _same_rows(stored: Any, data: Any) -> bool:
    same_kind = isinstance(data, ndarray) if isinstance(stored, ndarray) else _is_tensor(data)
    return same_kind and stored.dtype == data.dtype and stored.shape[1:] == data.shape[1:]


def _copy_of(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, ndarray) else leaf.detach().clone()


def _describe(tree: Any) -> str:
    if isinstance(tree, Mapping):
        return f"a dict with keys {list(tree)}"
    if isinstance(tree, tuple):
        return f"a tuple of {len(tree)}"
    return f"{tree.dtype} rows of shape {tuple(tree.shape[1:])}"


def _is_tensor(value: object) -> bool:
    # Whoever has a tensor has imported torch, so the others never pay for the import.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any) -> ndarray:
    """A tensor on any device, or whatever else NumPy takes, as an array."""
    if _is_tensor(value) and value.dtype == sys.modules["torch"].bfloat16:  # NumPy has none
        value = value.float()
    return np.asarray(value.detach().cpu() if _is_tensor(value) else value)


def as_tensor(leaf: Any) -> Any:
    import torch

    # torch takes neither read-only arrays nor negative strides.
    if isinstance(leaf, ndarray):
        usable = leaf.flags.writeable and min(leaf.strides) >= 0
        return torch.from_numpy(leaf if usable else leaf.copy())
    return leaf


def checked_device(device: object) -> str:
    if str(device) == "cpu":
        return "cpu"
    try:
        import torch
    except ImportError:
        raise ImportError(f"device {device!r} needs torch: pip install 'envloom[torch]'") from None
    try:
        return str(torch.empty(0, device=device).device)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise ValueError(f"expected a usable torch device but received {device!r}") from error
