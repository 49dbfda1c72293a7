"""Notes what an env's constructors made: another env of its kind has the same, at the same path."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Collection, Iterable, Sized
from typing import Any, NamedTuple

from envloom.server.capture.kinds import ATOMS, Kind, has_finalizer, kind_of
from envloom.server.capture.loader import (
    HANDLERS,
    SEQUENCES,
    Path,
    cores_in,
    layers_of,
    members,
    note_defaults,
    plain_pickle,
)
from envloom.server.capture.pickling import Own, digest
from envloom.shared.sharing import is_shared_memory

TWIN = "_envloom_twin"  # in a replaced core: the newly built object whose attributes it shares
_NO_STATE = frozenset({
    *("metadata", "_metadata", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "env_fns"),
    *("_cached_spec", "_padding_plan", TWIN),
})  # fmt: skip
# dm_control's Physics keeps these for rendering, for indexing and as scratch space.
_PHYSICS_PARTS = frozenset({
    "_contexts", "_contexts_lock", "_named", "_warnings", "_warnings_before", "_new_warnings",
})  # fmt: skip
_SUBSPACES = ("spaces", "feature_space", "node_space", "edge_space")
_DEPTH, _WIDTH = 8, 64  # what lies beyond is still captured, but never found in the target
_DATA = (Kind.VALUE, Kind.CONTAINER)
_surveys: weakref.WeakValueDictionary[int, Survey] = weakref.WeakValueDictionary()


class Link(NamedTuple):
    """A link is a reference from a holder to an object, which may have other links too."""

    path: Path
    holder: Any
    value: Any
    first: Path  # the shortest that leads to it, from the innermost layer that has it


def links_in(layers: list[Any]) -> list[Link]:
    """Follows the references that lead from an env's layers, nearest first."""
    first, links = {key: path for key, (path, _) in _layers_by_id(layers).items()}, []
    for index in reversed(range(len(layers))):
        queue: list[tuple[Path, Any]] = [((index,), layers[index])]
        for path, holder in queue:
            hidden = hidden_in(path, holder)
            for name, value in _items(path, holder):
                if type(value) not in ATOMS and type(name) in ATOMS and name not in hidden:
                    here = (*path, name)
                    links.append(Link(here, holder, value, first.setdefault(id(value), here)))
                    if first[id(value)] == here and len(here) < _DEPTH:
                        queue.append((here, value))
    return links


def _layers_by_id(layers: list[Any]) -> Own:
    return {id(x): ((k,), x) for k, y in enumerate(layers) for x in (y, vars(y).get(TWIN, y))}


def hidden_in(path: Path, holder: Any) -> Collection[str]:
    """Names the holder's attributes that are no state."""
    kind = Kind.OBJECT if len(path) == 1 else kind_of(holder)
    return _NO_STATE if kind is Kind.OBJECT else _PHYSICS_PARTS if kind is Kind.BINDING else ()


def _items(path: Path, holder: Any) -> Iterable[tuple[Any, Any]]:
    kind = Kind.OBJECT if len(path) == 1 else kind_of(holder)
    if kind is Kind.CONTAINER:
        items = enumerate(holder) if isinstance(holder, SEQUENCES) else members(holder).items()
        return itertools.islice(items, _WIDTH)
    if kind is Kind.SPACE:
        return [(name, vars(holder).get(name)) for name in _SUBSPACES]
    wraps_a_native = kind is Kind.BINDING and type(holder).__name__ in HANDLERS
    return members(holder).items() if len(path) == 1 or wraps_a_native or _is_open(holder) else ()


def _is_open(value: Any) -> bool:
    """Tells whether it could be loaded in place: an object, a script's function, or a Physics."""
    if (kind := kind_of(value)) is Kind.FUNCTION:
        return "<" in value.__qualname__ or value.__module__ == "__main__"
    return kind is Kind.OBJECT or (kind is Kind.BINDING and "_named" in members(value))


def _is_resource(value: Any) -> bool:
    kind = kind_of(value)
    return kind is Kind.RESOURCE or (kind is Kind.VALUE and is_shared_memory(value))


def _uncopied(links: list[Link]) -> dict[Path, Any]:
    """Picks what a state names by its path: all but data, and objects that hold only data."""
    parts = {x.path: x.value for x in links if x.path == x.first}
    resources = {path for path, x in parts.items() if _is_resource(x)}
    owning = {
        path[:end]
        for path, x in parts.items()
        if kind_of(x) in (Kind.NATIVE, Kind.BINDING) or path in resources or has_finalizer(type(x))
        for end in range(2, len(path) + 1)
    }
    for path, _, _, first in reversed(links):
        if first in owning and path[: len(first)] != first:
            owning.update(path[:end] for end in range(2, len(path)))
    return {
        path: x
        for path, x in parts.items()
        if (path in owning if kind_of(x) is Kind.OBJECT else kind_of(x) not in _DATA)
        or path in resources
    }


class Survey:
    """This holds the notes on one env. Make it right after the env is built."""

    def __init__(self, env: Any) -> None:
        self.layers = layers_of(env)
        self.built: dict[Path, Any] = {}  # what the target has too
        self.natives: dict[Path, Any] = {}  # the handlers of some of those
        self._add(_uncopied(links := links_in(self.layers)))
        # The rest outlives a core, since a new one has been given the learner's settings already.
        self.types = {x.path: type(x.value) for x in links if x.path == x.first}
        self.aliases = {  # wrappers' attributes that are parts of inner layers
            path: first
            for path, _, value, first in links
            if len(path) == 2 <= len(first) and first[0] != path[0] and not isinstance(value, tuple)
        }
        self.defaults = note_defaults(env, self.holders)
        self._atoms: dict[Path, Any] = {}
        self._large: dict[Path, tuple[int | None, bytes | None]] = {}  # lengths and digests
        self._changed: set[Path] = set()
        self._note_values(links)
        _surveys[id(env)] = self

    @staticmethod
    def of(env: Any) -> Survey | None:
        return _surveys.get(id(env))

    def _add(self, parts: dict[Path, Any]) -> None:
        self.built |= parts
        for path, x in parts.items():
            if kind_of(x) is Kind.NATIVE:
                self.natives[path] = HANDLERS[type(x).__name__](x)
        built = self.built.items()
        self.own = _layers_by_id(self.layers) | {id(x): (path, x) for path, x in built}
        self.resources = {path: x for path, x in built if _is_resource(x)}
        self.spaces = {path: x for path, x in built if kind_of(x) is Kind.SPACE}
        self.holders: dict[Path, Any] = {(k,): x for k, x in enumerate(self.layers)}
        self.holders |= {path: x for path, x in built if _is_open(x)}  # they are loaded in place

    def _note_values(self, links: list[Link]) -> None:
        """Notes the attributes of the holders, and of the objects that a capture may open."""
        objects = dict(self.holders)
        for path, _, value, first in links:
            if path == first and path[:-1] in objects and (type(value) is dict or _is_open(value)):
                objects[path] = value
        for path, holder in objects.items():
            hidden = hidden_in(path, holder)
            for name, x in members(holder).items() if type(holder) is not dict else ():
                here = (*path, name)
                if type(x) in ATOMS:
                    self._atoms[here] = x
                if self.defaults.get(here) or name in hidden or id(x) in self.own:
                    continue
                if kind_of(x) in _DATA and not plain_pickle(x):
                    self._large[here] = _length(x), digest(x, self.own)

    def note_new_cores(self) -> None:
        """Forgets the old cores' parts, and wrappers' views of them."""
        self.layers = layers_of(self.layers[0])
        cores = cores_in(self.layers)
        parts = {
            path: x
            for path, x in _uncopied(links_in(self.layers)).items()
            if path[0] in cores or (kind_of(x) is Kind.BINDING and path in self.built)
        }
        self.built = {path: x for path, x in self.built.items() if path[0] not in cores}
        self.natives = {path: x for path, x in self.natives.items() if path[0] not in cores}
        self._add(parts)

    def is_default(self, path: Path, value: Any) -> bool:
        """Tells whether it is small, plain and as built. What changed once is not read again."""
        if path in self._changed or (default := self.defaults.get(path)) is None:
            return False
        if self._atoms.get(path, self) is value or plain_pickle(value) == default:
            return True
        self._changed.add(path)
        return False

    def is_unchanged(self, path: Path, value: Any) -> bool:
        """Tells whether a large value is as built. One of another length is not read."""
        length, before = self._large.get(path, (None, None))
        return before is not None and length == _length(value) and before == digest(value, self.own)

    def has_grown(self, path: Path, value: Sized) -> bool:
        return len(value) > (self._large.get(path, (0,))[0] or 1)


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, (dict, set, str, bytes, bytearray, *SEQUENCES)) else None
