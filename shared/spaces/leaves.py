"""Gymnasium spaces as flat lists of leaves, and the walks over values nested as they are.

Dict and Tuple nest. Box, Discrete, MultiDiscrete and MultiBinary are arrays in shared memory.
Every other space is opaque: its values are pickled, one mailbox per env.
"""

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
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
    path: tuple[Hashable, ...]
    dtype: np.dtype
    shape: tuple[int, ...]
    space: spaces.Space = field(compare=False, repr=False)

    @property
    def opaque(self) -> bool:
        return self.dtype == OPAQUE

    @property
    def continuous(self) -> bool:
        return isinstance(self.space, spaces.Box)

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
    if (count := len(found)) > MAX_LEAVES:
        raise ValueError(f"expected a space of at most {MAX_LEAVES} parts but received {count}")
    return found


def array_leaves(space: spaces.Space) -> list[Leaf]:
    """For what cannot hold opaque values."""
    leaves = leaves_of(space)
    if opaque := [type(leaf.space).__name__ for leaf in leaves if leaf.opaque]:
        raise TypeError(
            "expected a Box, Discrete, MultiDiscrete or MultiBinary space, or a Dict or Tuple of "
            f"them, but received {opaque[0]}"
        )
    return leaves


def children(space: spaces.Dict | spaces.Tuple) -> Iterable[tuple[Hashable, spaces.Space]]:
    return space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)


def _walk(space: spaces.Space, path: tuple[Hashable, ...]) -> Iterator[Leaf]:
    if len(path) > MAX_DEPTH:
        raise ValueError(f"expected a space nested at most {MAX_DEPTH} deep but received a deeper")
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in children(space):
            yield from _walk(part, (*path, key))
    elif isinstance(space, _ARRAYS):
        yield Leaf(path, np.dtype(space.dtype), tuple(int(n) for n in space.shape or ()), space)
    elif isinstance(space, spaces.Space):
        yield Leaf(path, OPAQUE, (), space)
    else:
        raise ValueError(f"expected a Gymnasium space but received {space!r:.80}")


def assemble(space: spaces.Space, values: Iterable[Any]) -> Any:
    """Nest one value per leaf the way that ``space`` is nested."""
    remaining = iter(values)
    if isinstance(space, _ARRAYS):  # first, since the next two checks are slow
        return next(remaining)
    if isinstance(space, spaces.Dict):
        return {key: assemble(part, remaining) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple([assemble(part, remaining) for part in space.spaces])
    return next(remaining)


def split(space: spaces.Space, value: Any, what: str) -> list[Any]:
    """The reverse of ``assemble``, for a value that has exactly the parts of ``space``."""
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or value.keys() != space.spaces.keys():
            keys = list(value) if isinstance(value, Mapping) else type(value).__name__
            raise ValueError(f"expected {what} with keys {list(space)} but received {keys}")
    elif not isinstance(space, spaces.Tuple):
        return [value]
    elif not isinstance(value, tuple | list) or len(value) != len(space):
        parts = len(value) if isinstance(value, tuple | list) else type(value).__name__
        raise ValueError(f"expected {what} as a tuple of {len(space)} parts but received {parts}")
    return [leaf for key, part in children(space) for leaf in split(part, value[key], what)]


def describe(space: spaces.Space, *, bounds: bool = True) -> list[object]:
    """Plain data that is equal for equal spaces, in every process and run."""

    def again(part: spaces.Space | None) -> list[object] | None:
        return None if part is None else describe(part, bounds=bounds)

    if isinstance(space, spaces.Dict):
        return ["Dict", [[repr(key), again(part)] for key, part in space.spaces.items()]]
    if isinstance(space, (spaces.Tuple, spaces.OneOf)):
        kind = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
        return [kind, [again(part) for part in space.spaces]]
    if isinstance(space, _ARRAYS):
        kind = next(base.__name__ for base in _ARRAYS if isinstance(space, base))
        names = ("low", "high", "n", "nvec", "start") if bounds else ()
        limits = [np.asarray(getattr(space, n)).tobytes() for n in names if hasattr(space, n)]
        shape = [int(n) for n in space.shape or ()]
        return [kind, np.dtype(space.dtype).str, shape, hash_bytes(b"".join(limits))]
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


def tree_leaves(tree: Any) -> list[Any]:
    """What ``map_tree`` would visit, in order."""
    if isinstance(tree, np.ndarray) or not isinstance(tree, tuple | Mapping):
        return [tree]
    children = tree if isinstance(tree, tuple) else tree.values()
    return [leaf for child in children for leaf in tree_leaves(child)]


def entry_of(batched: Any, index: int | np.ndarray) -> Any:
    """One row, or an array of rows, of a value that is batched in each of its leaves."""
    return map_tree(operator.itemgetter(index), batched)
