"""Gymnasium spaces as flat lists of leaves.

Dict and Tuple nest. Box, Discrete, MultiDiscrete and MultiBinary are arrays in shared memory.
Every other space is opaque: its values are pickled, one mailbox per env.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom.shared.fingerprints import hash_bytes

MAX_DEPTH = 32
MAX_LEAVES = 4096
OPAQUE = np.dtype(object)

_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


@dataclass(frozen=True)
class Leaf:
    path: tuple[Any, ...]
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def opaque(self) -> bool:
        return self.dtype == OPAQUE

    def label(self, root: str) -> str:
        return root + "".join(f"[{key!r}]" for key in self.path)

    def pick(self, value: Any, root: str) -> Any:
        """This leaf's part of a nested value."""
        try:
            for key in self.path:
                value = value[key]
        except (LookupError, TypeError):
            raise ValueError(
                f"expected {self.label(root)} but received a {type(value).__name__} without it"
            ) from None
        return value


def leaves_of(space: spaces.Space) -> list[Leaf]:
    found = list(_walk(space, ()))
    if len(found) > MAX_LEAVES:
        raise ValueError(
            f"expected a space of at most {MAX_LEAVES} parts but received {len(found)}"
        )
    return found


def _walk(space: spaces.Space, path: tuple[Any, ...]) -> Iterator[Leaf]:
    if len(path) > MAX_DEPTH:
        raise ValueError(f"expected a space nested at most {MAX_DEPTH} deep but received a deeper")
    if isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            yield from _walk(part, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _walk(part, (*path, index))
    elif isinstance(space, _ARRAYS):
        yield Leaf(path, np.dtype(space.dtype), tuple(int(n) for n in space.shape or ()))
    elif isinstance(space, spaces.Space):
        yield Leaf(path, OPAQUE, ())
    else:
        raise ValueError(f"expected a Gymnasium space but received {space!r:.80}")


def assemble(space: spaces.Space, values: Iterable[Any]) -> Any:
    """Nest one value per leaf the way that ``space`` is nested."""
    remaining = iter(values)
    if isinstance(space, spaces.Dict):
        return {key: assemble(part, remaining) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple([assemble(part, remaining) for part in space.spaces])
    return next(remaining)


def describe(space: Any, *, bounds: bool = True) -> Any:
    """Plain data that is equal for equal spaces, in every process and run."""

    def again(part: Any) -> Any:
        return None if part is None else describe(part, bounds=bounds)

    if isinstance(space, spaces.Dict):
        return ["Dict", [[repr(key), again(part)] for key, part in space.spaces.items()]]
    if isinstance(space, (spaces.Tuple, spaces.OneOf)):
        kind = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
        return [kind, [again(part) for part in space.spaces]]
    if isinstance(space, _ARRAYS):
        kind = next(base.__name__ for base in _ARRAYS if isinstance(space, base))
        names = ("low", "high", "n", "nvec", "start") if bounds else ()
        limits = b"".join(
            np.asarray(getattr(space, n)).tobytes() for n in names if hasattr(space, n)
        )
        shape = [int(n) for n in space.shape or ()]
        return [kind, np.dtype(space.dtype).str, shape, hash_bytes(limits)]
    if isinstance(space, spaces.Text):
        return ["Text", space.min_length, space.max_length, sorted(space.character_set)]
    if isinstance(space, spaces.Sequence):
        return ["Sequence", again(space.feature_space), space.stack]
    if isinstance(space, spaces.Graph):
        return ["Graph", again(space.node_space), again(space.edge_space)]
    return [type(space).__qualname__]


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    """``tree``'s dicts and tuples, with ``function`` applied to everything else in them."""
    if isinstance(tree, Mapping):
        return {key: map_tree(function, child) for key, child in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_tree(function, child) for child in tree)
    return function(tree)


def entry_of(batched: Any, index: int) -> Any:
    """One env's part of a value that has an entry per env in each of its leaves."""
    return map_tree(operator.itemgetter(index), batched)
