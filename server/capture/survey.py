"""Notes what an env's constructors made: another env of its kind has the same, at the same path."""

from __future__ import annotations

import itertools
import weakref
from typing import Any

from envloom.server.capture.kinds import ATOMS, Kind, has_finalizer, is_plain, kind_of
from envloom.server.capture.loader import (
    HANDLERS,
    SEQUENCES,
    Path,
    inner_layers,
    layers_of,
    members,
    note_defaults,
    plain_pickle,
)
from envloom.server.capture.pickling import digest
from envloom.shared.sharing import is_shared_memory

TWIN = "_envloom_twin"  # in a replaced core: the newly built object whose attributes it shares
NO_STATE = frozenset({
    *("metadata", "_metadata", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "env_fns"),
    *("_cached_spec", "_padding_plan", TWIN),
})  # fmt: skip
# dm_control's Physics keeps these for rendering, for indexing and as scratch space.
PHYSICS_PARTS = frozenset({
    "_contexts", "_contexts_lock", "_named", "_warnings", "_warnings_before", "_new_warnings",
})  # fmt: skip
_DEPTH, _WIDTH = 8, 64  # what lies beyond is still captured, but never found in the target
_HEAVY_BYTES = 1024
_RESOURCE, _NATIVE, _HEAVY = 1, 2, 4
_surveys: weakref.WeakValueDictionary[int, Survey] = weakref.WeakValueDictionary()


def _length(value: Any) -> int | None:
    return len(value) if isinstance(value, (dict, set, str, bytes, bytearray, *SEQUENCES)) else None


def _may_be_large(value: Any) -> bool:
    size = value.nbytes if hasattr(type(value), "nbytes") else 8 * (_length(value) or 0)
    return is_plain(type(value)) or (type(size) is int and size > _HEAVY_BYTES)


class Survey:
    """This holds the notes on one env. Make it right after the env is built."""

    def __init__(self, env: Any) -> None:
        self.layers = layers_of(env)
        self.own: dict[int, tuple[Path, Any]] = {}  # by id: what the target has too
        self.built: dict[Path, Any] = {}  # the same by path
        self.resources: dict[Path, Any] = {}  # those of them that cannot leave this process
        self.types: dict[Path, type] = {}  # of all objects and containers
        self.holders: dict[Path, Any] = {}  # loaded in place
        self.spaces: dict[Path, Any] = {}
        self.natives: dict[Path, Any] = {}  # their handlers
        self.aliases: dict[Path, Path] = {}  # wrappers' attributes that are parts of inner layers
        self._contents: dict[Path, tuple[int | None, bytes | None]] = {}
        self._note(range(len(self.layers)))
        # These outlive a core, since a new one has been given the learner's settings already.
        self.defaults = note_defaults(env, self.holders)
        self._atoms = {
            (*path, name): value
            for path, holder in self.holders.items()
            for name, value in members(holder).items()
            if type(value) in ATOMS
        }
        self._changed: set[Path] = set()
        _surveys[id(env)] = self

    @staticmethod
    def of(env: Any) -> Survey | None:
        return _surveys.get(id(env))

    def note_new_cores(self) -> None:
        self.layers = layers_of(self.layers[0])
        cores = [k for k, layer in enumerate(self.layers) if not inner_layers(layer)]
        self.own = {key: entry for key, entry in self.own.items() if entry[0][0] not in cores}
        notes: Any
        for notes in (
            self.built,
            self.resources,
            self.types,
            self.holders,
            self.spaces,
            self.natives,
            self._contents,
        ):
            for path in [path for path in notes if path[0] in cores]:
                del notes[path]
        for path, old in self.built.items():
            if len(path) == 2 and kind_of(old) is Kind.BINDING:  # a wrapper's view of the core
                new = self.built[path] = vars(self.layers[path[0]]).get(path[1], old)
                self.own.pop(id(old), None)
                if kind_of(new) is Kind.BINDING:
                    self.own[id(new)] = path, new
        self._note(cores)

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
        length, before = self._contents.get(path, (None, None))
        return before is not None and length == _length(value) and before == digest(value, self.own)

    def has_grown(self, path: Path, value: Any) -> bool:
        return len(value) > (self._contents.get(path, (0,))[0] or 1)

    def _note(self, indices: Any) -> None:
        self._seen: dict[int, tuple[Path, int, Any]] = {}
        self._heavy: dict[Path, Any] = {}
        for index in indices:
            layer = self.layers[index]
            self.own[id(layer)] = (index,), layer
            if TWIN in vars(layer):
                self.own[id(vars(layer)[TWIN])] = (index,), vars(layer)[TWIN]
        for index in reversed(indices):  # a part that wrappers share belongs to the inner layer
            self.holders[index,] = self.layers[index]
            self._look_inside(self.layers[index], (index,), Kind.OBJECT, NO_STATE)
        for path, value in self._heavy.items():
            self._contents[path] = _length(value), digest(value, self.own)
        self._seen, self._heavy = {}, {}

    def _look_inside(self, holder: Any, path: Path, kind: Kind, hidden: Any = ()) -> int:
        """Returns what kinds of things it holds, at any depth."""
        if isinstance(holder, SEQUENCES):
            items: Any = enumerate(holder)
        else:
            items = members(holder).items()
        found, has_attributes = 0, kind is not Kind.CONTAINER
        if not has_attributes and (_length(holder) or 0) > _WIDTH:
            found, items = _HEAVY, itertools.islice(items, _WIDTH)
        for name, value in items:
            if type(value) in ATOMS:
                holds = _HEAVY if type(value) in (str, bytes) and len(value) > _HEAVY_BYTES else 0
            elif type(name) in ATOMS and name not in hidden:
                holds = self._visit(value, (*path, name))
            else:
                continue
            found |= holds
            if holds & _HEAVY and has_attributes and kind_of(value) in (Kind.VALUE, Kind.CONTAINER):
                self._heavy[(*path, name)] = value
        return found

    def _visit(self, value: Any, path: Path) -> int:
        if id(value) in self._seen:
            first, holds, _ = self._seen[id(value)]
            if len(path) == 2 and first[0] != path[0] and not isinstance(value, tuple):
                self.aliases[path] = first
            return holds
        if id(value) in self.own or len(path) > _DEPTH:
            return 0
        self._seen[id(value)] = path, 0, value
        kind, holds, is_own = kind_of(value), 0, True
        if kind is Kind.RESOURCE or (kind is Kind.VALUE and is_shared_memory(value)):
            self.resources[path], holds = value, _RESOURCE
        elif kind is Kind.VALUE:
            holds, is_own = _HEAVY * _may_be_large(value), False
        elif kind is Kind.CONTAINER or kind is Kind.OBJECT:
            self.types[path] = type(value)
            holds = self._look_inside(value, path, kind, NO_STATE if kind is Kind.OBJECT else ())
            holds |= _RESOURCE * has_finalizer(type(value))
            is_own = kind is Kind.OBJECT and bool(holds & (_RESOURCE | _NATIVE))
            if is_own:
                self.holders[path] = value
        elif kind is Kind.FUNCTION:
            if "<" in value.__qualname__ or value.__module__ == "__main__":
                self.holders[path] = value
                holds = self._look_inside(value, path, kind) & _RESOURCE
        elif kind is Kind.SPACE:
            self.spaces[path] = value
            for name in "spaces", "feature_space", "node_space", "edge_space":
                if vars(value).get(name) is not None:
                    self._visit(vars(value)[name], (*path, name))
        elif kind is Kind.NATIVE:
            self.natives[path], holds = HANDLERS[type(value).__name__](value), _NATIVE
        elif kind is Kind.BINDING:
            holds = _NATIVE
            if type(value).__name__ in HANDLERS:
                self._look_inside(value, path, kind)
            elif "_named" in members(value):
                self.holders[path] = value
                self._look_inside(value, path, kind, PHYSICS_PARTS)
        if is_own:
            self.own[id(value)], self.built[path] = (path, value), value
        self._seen[id(value)] = path, holds, value
        return holds
