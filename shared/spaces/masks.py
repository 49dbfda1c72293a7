"""Legal-action masks: their shape for an action space, and the three formats they come in."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom.shared.spaces.leaves import children

MAX_ID_ACTIONS = 65_536


class MaskShape:
    """How one row of a mask lines up with an action space.

    A branch is one discrete choice: a ``Discrete`` space, or one entry of a ``MultiDiscrete``.
    A row holds the branches side by side, in the space's order. Other spaces take up no room.

    Attributes:
        sizes: The number of actions in each branch.
        starts: The first action of each branch.
        offsets: Where in a row each branch begins.
        width: The length of a row; 0 if the space has nothing to mask.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.sizes: list[int] = []
        self.starts: list[int] = []
        self._parts: dict[Any, MaskShape] = {}
        if isinstance(space, spaces.Discrete):
            self.sizes, self.starts = [int(space.n)], [int(space.start)]
        elif isinstance(space, spaces.MultiDiscrete):
            self.sizes, self.starts = space.nvec.ravel().tolist(), space.start.ravel().tolist()
        elif isinstance(space, spaces.Dict | spaces.Tuple):
            for key, child in children(space):
                part = MaskShape(child)
                if part.width:
                    self._parts[key] = part
                    self.sizes += part.sizes
                    self.starts += part.starts
        self.offsets: list[int] = list(accumulate(self.sizes, initial=0))[:-1]
        self.width: int = sum(self.sizes)
        self._tuple_length = len(space) if isinstance(space, spaces.Tuple) else None

    def row(self, value: Any) -> np.ndarray:
        """An env's mask as a new bool array of ``width`` entries.

        ``value`` is an array or list, a sequence with an array per branch, or a dict or tuple
        that mirrors the space, as ``Space.sample(mask=...)`` takes.
        """
        if type(value) is np.ndarray and value.shape == (self.width,) and value.dtype.kind in "biu":
            return value.astype(bool)
        if isinstance(value, Mapping):
            return self._from_parts(value)
        if not (isinstance(value, tuple | list) and value and _is_nested(value[0])):
            return _flags(value, self.width)
        if len(value) == len(self.sizes) and all(map(_is_flat, value, self.sizes)):
            return np.concatenate(list(map(_flags, value, self.sizes)))
        if len(value) == self._tuple_length:
            return self._from_parts(dict(enumerate(value)))
        if not self._parts and all(map(_is_group, value)):
            # A MultiDiscrete of several dimensions nests its branches as deep.
            return self.row([branch for group in value for branch in group])
        received = [len(part) if hasattr(part, "__len__") else part for part in value]
        raise ValueError(f"expected masks of sizes {self.sizes} but received {received}")

    def allows(self, mask_row: np.ndarray, action: Any) -> bool:
        """Whether ``action`` is in range and legal in every branch."""
        if self._parts:
            offset = 0
            for key, part in self._parts.items():
                if not part.allows(mask_row[offset : offset + part.width], action[key]):
                    return False
                offset += part.width
            return True
        if not self.width:
            return True
        choices = [action] if isinstance(action, int | np.integer) else np.ravel(action).tolist()
        if len(choices) != len(self.sizes):
            return False
        branches = zip(choices, self.starts, self.sizes, self.offsets, strict=True)
        for choice, start, size, offset in branches:
            index = int(choice) - start
            if not (0 <= index < size and mask_row[offset + index]):
                return False
        return True

    def _from_parts(self, value: Mapping[Any, Any]) -> np.ndarray:
        if not self._parts or any(key not in value for key in self._parts):
            expected = f"masks for {list(self._parts)}" if self._parts else "an array as the mask"
            raise ValueError(f"expected {expected} but received the keys {list(value)}")
        return np.concatenate([part.row(value[key]) for key, part in self._parts.items()])


def pack_bits(dense: np.ndarray) -> np.ndarray:
    """``[n, width]`` flags as uint64 ``[n, ceil(width / 64)]``: bit j of word k is 64k + j."""
    rows, width = _dense_shape(dense)
    packed = np.zeros((rows, -(-width // 64) * 8), np.uint8)
    packed[:, : -(-width // 8)] = np.packbits(dense, axis=1, bitorder="little")
    return packed.view("<u8")


def pack_ids(dense: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """``[n, width]`` flags as uint16 ids and uint32 offsets.

    Row ``i``'s legal actions are ``ids[offsets[i]:offsets[i + 1]]``, in rising order.
    """
    rows, width = _dense_shape(dense)
    if width > MAX_ID_ACTIONS:
        expected = f"at most {MAX_ID_ACTIONS:,} actions for masks as ids"
        raise ValueError(f"expected {expected} but received {width:,}")
    legal = np.flatnonzero(dense)
    offsets = np.searchsorted(legal, np.arange(rows + 1) * width)
    return (legal % max(width, 1)).astype(np.uint16), offsets.astype(np.uint32)


def _dense_shape(dense: np.ndarray) -> tuple[int, ...]:
    if dense.ndim != 2:
        raise ValueError(f"expected masks of shape (n, actions) but received {dense.shape}")
    return dense.shape


def _is_nested(value: Any) -> bool:
    return value is None or isinstance(value, tuple | list | Mapping) or np.ndim(value) > 0


def _is_flat(value: Any, size: int) -> bool:
    is_sequence = isinstance(value, tuple | list | np.ndarray) and _is_nested(value)
    return is_sequence and len(value) == size and not _is_nested(value[0])


def _is_group(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(map(_is_nested, value))


def _flags(value: Any, width: int) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"expected a mask of bools or integers but received {value!r:.80}")
    if array.size != width:
        raise ValueError(f"expected a mask of {width} actions but received {array.size}")
    # An additive mask (0 for legal, -inf for not) would read as its own opposite.
    if array.dtype.kind == "f" and not ((array == 0) | (array == 1)).all():
        raise ValueError(f"expected a float mask to hold only 0 and 1 but received {value!r:.80}")
    return array.astype(bool).ravel()
