"""A rollout's arrays as they cross the network, and as the learner joins the groups' parts.

Two things are left out. ``next_obs`` is the following step's ``obs`` but where an episode ended.
And of a large observation, such as a screen, only the words that changed in a step are sent.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from envloom.client.core.rollouts.arrays import Arrays, Entry, Request
from envloom.client.keeping.rollouts import Spares
from envloom.client.keeping.views import lock

_LARGE_ROW_BYTES = 4096
_MOST_CHANGED = 0.25  # of the words; past that their places cost as much as is saved


class Changes(NamedTuple):
    """An array ``[steps, rows, ...]``, by the 64-bit words in which each step differs."""

    first: np.ndarray
    places: np.ndarray
    words: np.ndarray
    counts: list[int]  # for each later step

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.counts) + 1, *self.first.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.first.dtype

    def write(self, target: np.ndarray) -> None:
        """Its last steps, as many as ``target`` has."""
        current, start, skipped = self.first.copy(), 0, len(self.counts) + 1 - len(target)
        words = current.reshape(-1).view(np.uint64)
        for step, count in enumerate([0, *self.counts], -skipped):
            part = slice(start, start := start + count)
            words[self.places[part]] = self.words[part]
            if step >= 0:
                target[step] = current


class Successors(NamedTuple):
    """A ``next_`` array: its last step, and its entries where an episode ended before that."""

    last: np.ndarray
    ended: tuple[np.ndarray, ...]
    finals: np.ndarray


Packed = dict[str, np.ndarray | Changes | Successors]


def pack(arrays: Arrays) -> Packed:
    ended = np.nonzero(arrays["terminated"][:-1] | arrays["truncated"][:-1])
    return {
        name: Successors(x[-1], ended, x[ended]) if name.startswith("next_") else _shrunk(x)
        for name, x in arrays.items()
    }


def _shrunk(array: np.ndarray) -> np.ndarray | Changes:
    step_bytes = array[0].nbytes
    if (
        len(array) < 2
        or array[0, 0].nbytes < _LARGE_ROW_BYTES
        or step_bytes % 8
        or step_bytes >> 35
    ):
        return array
    words = array.reshape(len(array), -1).view(np.uint64)
    places, values, room = [], [], _MOST_CHANGED * words.shape[1]
    for step in range(1, len(words)):
        changed = (words[step] != words[step - 1]).nonzero()[0]
        room += _MOST_CHANGED * words.shape[1] - len(changed)
        if room < 0:
            return array
        places.append(changed.astype(np.uint32))
        values.append(words[step][changed])
    return Changes(array[0], np.concatenate(places), np.concatenate(values), [*map(len, places)])


def size_of(packed: Packed) -> int:
    parts = (y for x in packed.values() for y in (x if isinstance(x, tuple) else [x]))
    return sum(part.nbytes for part in parts if isinstance(part, np.ndarray))


def size_of_request(request: Request) -> int:
    _, structure, weights = request.policy or (0, b"", [])
    return len(structure) + sum(x.nbytes for x in [*weights, *request.actions, *request.state])


def extras_of(packed: Packed) -> tuple[Entry, ...]:
    return tuple(
        (name.removeprefix("extra."), x.dtype.str, x.shape[2:])
        for name, x in packed.items()
        if name.startswith("extra.") and not isinstance(x, Successors)
    )


class Joined(Mapping[str, np.ndarray]):
    """The groups' arrays side by side. Each is put together when it is first read."""

    def __init__(self, parts: list[Packed], spares: Spares) -> None:
        self._parts, self._spares = parts, spares
        self._made: Arrays = {}
        self._ends = np.cumsum([0, *(len(part["valid"][0]) for part in parts)]).tolist()

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts[0])

    def __len__(self) -> int:
        return len(self._parts[0])

    def __getitem__(self, name: str) -> np.ndarray:
        with lock:
            if name not in self._made:
                self._made[name] = self._join(name)
            return self._made[name]

    def _join(self, name: str) -> np.ndarray:
        like = self._parts[0][name.removeprefix("next_")]
        assert not isinstance(like, Successors)
        whole = self._spares.room_for(
            name, (like.shape[0], self._ends[-1], *like.shape[2:]), like.dtype
        )
        for part, start, end in zip(self._parts, self._ends, self._ends[1:], strict=False):
            piece, target = part[name], whole[:, start:end]
            if isinstance(piece, Successors):
                # From what was sent, since the learner may have written to its `obs`.
                _write(part[name.removeprefix("next_")], target[:-1])
                target[-1], target[piece.ended] = piece.last, piece.finals
            else:
                _write(piece, target)
        return whole


def _write(piece: np.ndarray | Changes | Successors, target: np.ndarray) -> None:
    if isinstance(piece, Changes):
        piece.write(target)
    else:
        target[...] = piece[len(piece) - len(target) :]
