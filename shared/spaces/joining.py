"""The smallest space that holds two others, where values are padded with zeros at the end."""

from __future__ import annotations

from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from gymnasium import Space, spaces

from envloom.shared.spaces.leaves import describe, leaves_of
from envloom.shared.spaces.masks import MaskShape

_KINDS = (
    *(spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary),
    *(spaces.Dict, spaces.Tuple),
)


class Unjoinable(ValueError):
    """No space holds both."""


class RowSpaces(NamedTuple):
    """Of one row, or joined for several."""

    observation_space: Space
    action_space: Space
    masked: bool = False  # the rows differ in their discrete actions, so all of them get masks

    def join(self, other: RowSpaces) -> RowSpaces:
        return RowSpaces(
            join(self.observation_space, other.observation_space),
            join(self.action_space, other.action_space, of_actions=True),
            self.masked or other.masked or _branches(self) != _branches(other),
        )

    def identity(self) -> list[object]:
        return [describe(self.observation_space), describe(self.action_space), self.masked]


def join(one: Space | None, other: Space | None, *, of_actions: bool = False) -> Space:
    """None stands for a part that a ``Dict`` or a ``Tuple`` lacks, and so for zeros."""
    given = [space for space in (one, other) if space is not None]
    if len(given) == 2 and describe(given[0]) == describe(given[1]):
        return given[0]
    kind = next((x for x in _KINDS if all(isinstance(space, x) for space in given)), None)
    if kind is None:
        raise _refusal(given, "a Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple in all")
    if kind is spaces.Dict:
        ones, others = (getattr(space, "spaces", {}) for space in (one, other))
        keys = {**ones, **others}
        return spaces.Dict(
            [(x, join(ones.get(x), others.get(x), of_actions=of_actions)) for x in keys]
        )
    if kind is spaces.Tuple:
        pairs = zip_longest(*(getattr(space, "spaces", ()) for space in (one, other)))
        return spaces.Tuple(join(*pair, of_actions=of_actions) for pair in pairs)
    return _join_arrays(kind, given, of_actions)


def _join_arrays(kind: type, given: list[Space], of_actions: bool) -> Space:
    shapes = [space.shape or () for space in given]
    if len(set(map(len, shapes))) > 1:
        raise _refusal(given, "the same number of dimensions")
    shape = tuple(map(max, zip(*shapes, strict=True)))
    if kind is spaces.MultiBinary:
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    dtypes = [np.dtype(space.dtype) for space in given]
    dtype, floats = np.result_type(*dtypes), [x.kind == "f" for x in dtypes]
    if dtype.kind == "f" and not (all(floats) if of_actions else any(floats)):
        raise _refusal(given, "floats in both, or integers that one dtype holds")
    lows, highs = np.zeros((2, 2, *shape), dtype)  # a lacking space stays zeros
    for k, space in enumerate(given):
        place = (k, *corner(space.shape or ()))
        lows[place], highs[place] = limits(space)
    low, high = np.asarray(lows.min(axis=0)), np.asarray(highs.max(axis=0))
    if kind is spaces.Box:
        return spaces.Box(low, high, shape, dtype.type)
    counts = high.astype(np.int64) - low.astype(np.int64) + 1
    if kind is spaces.MultiDiscrete:
        return spaces.MultiDiscrete(counts, dtype.type, start=low)
    if dtype == np.int64:  # older releases of Gymnasium know no other
        return spaces.Discrete(int(counts), start=int(low))
    return spaces.Discrete(int(counts), start=int(low), dtype=dtype.type)


def corner(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Where a value of this shape lies in a padded one."""
    return tuple(map(slice, shape))


def limits(space: Space) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value in each entry of a Box, Discrete or MultiDiscrete."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    assert isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.asarray(space.start), np.asarray(space.start + (counts - 1))


def _branches(row: RowSpaces) -> list[object]:
    shapes = ((leaf, MaskShape(leaf.space)) for leaf in leaves_of(row.action_space))
    return [(leaf.path, leaf.shape, x.starts, x.sizes) for leaf, x in shapes if x.width]


def _refusal(given: list[Space], expected: str) -> Unjoinable:
    second = f"{given[1]!s:.200}" if len(given) == 2 else "nothing in its place"
    return Unjoinable(f"expected {expected} but received {given[0]!s:.200} and {second}")


def advice(one: RowSpaces, other: RowSpaces) -> str:
    """What to tell a user whose spaces differ, and who has not asked for padding."""
    try:
        one.join(other)
    except Unjoinable as error:
        return f"pad=True cannot join them either: {error}"
    return "Pass pad=True for them to share the smallest spaces that hold them all"
