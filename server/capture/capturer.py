"""Takes an env's state as one pickle of everything, and looks closer only if that fails."""

from __future__ import annotations

import collections
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker

from envloom.server.capture.kinds import (
    ATOMS,
    Kind,
    is_box2d_world,
    is_connection,
    is_display,
    is_plain,
    kind_of,
    package_of,
    why_left_out,
)
from envloom.server.capture.known import LIBRARIES, is_known_class
from envloom.server.capture.loader import (
    Limited,
    Path,
    TooLarge,
    cores_in,
    follow,
    generator_of,
    has_own_snapshot,
    members,
)
from envloom.server.capture.pickling import DeepPickler, LeftOut, Memory, Own, is_namespace
from envloom.server.capture.survey import Survey, hidden_in
from envloom.shared.state.env_state import EnvState, Omission, Reason

_NUMBERS = ATOMS - {str, bytes}


class Capturer:
    """This captures one env. Make it right after the env is built, and keep it as long."""

    def __init__(self, env: Any) -> None:
        self._survey = Survey(env)
        self._classes: set[type] = set()

    def capture(self, *, limit: int, core: bool = True, is_used: bool = True) -> EnvState:
        """An attribute that pickles to more than ``limit`` bytes is left out."""
        capture = _Capture(self._survey, limit, core)
        data, self._classes = capture.dump()
        for path in self.lasting_worlds() if is_used and core else ():
            capture.left_out[path] = Reason.LASTING_WORLD, ""
        names = tuple(type(layer).__name__ for layer in self._survey.layers)
        omissions = tuple(
            Omission((names[k], *map(str, keys)), reason, detail, k, k in capture.cores)
            for (k, *keys), (reason, detail) in capture.left_out.items()
        )
        return EnvState(names, data, omissions, has_core=core, changes_only=not core)

    def lasting_worlds(self) -> list[Path]:
        """Finds the Box2D worlds that a constructor made, and that no reset has replaced."""
        survey = self._survey
        return [
            path
            for path, value in survey.resources.items()
            if is_box2d_world(value)
            and members(survey.holders.get(path[:-1])).get(path[-1]) is value
        ]

    def contents(self) -> set[object]:
        """Names the kinds of things in the last capture, so that a new one can be noticed.

        Those are the user's classes, the attributes of the user's layers that are set, and the
        numbers and strings in those layers' classes.
        """
        found: set[object] = {
            x.__qualname__ for x in self._classes if package_of(x) not in LIBRARIES
        }
        for k, layer in enumerate(self._survey.layers):
            kind: Any = type(layer)
            if not is_known_class(kind):
                found |= {(k, name) for name, x in vars(layer).items() if x is not None}
                for cls in (x for x in kind.__mro__ if package_of(x) not in LIBRARIES):
                    found |= {
                        (k, name, repr(x)) for name, x in vars(cls).items() if type(x) in ATOMS
                    }
        return found


class _Capture:
    def __init__(self, survey: Survey, limit: int, core: bool) -> None:
        self.survey, self.limit, self.layers = survey, limit, survey.layers
        self.own: Own = dict(survey.own)
        self.cores = cores_in(self.layers)
        self.skipped = [] if core else self.cores
        self.left_out: dict[Path, tuple[Reason, str]] = {}
        self.unchanged: list[Path] = []
        self.holders: list[tuple[Path, Any, dict[Any, Any], list[Any]]] = []
        self.snapshots: dict[int, Any] = {}
        self.generators: dict[int, Any] = {}
        self.ids: dict[int, tuple[Any, ...]] = {}
        for index in self.cores:
            if (generator := generator_of(self.layers[index])) is not None:
                self.generators[index] = generator
                self.ids[id(generator)] = "generator", index, pickle.dumps(generator, 5)
        for index, layer in enumerate(self.layers):
            self._take_snapshot(index, layer)
        for path, holder in survey.holders.items():
            if self._is_captured(path):
                self._add_holder(path, holder)

    def _is_captured(self, path: Path) -> bool:
        return path[0] not in self.snapshots and path[0] not in self.skipped

    def _take_snapshot(self, index: int, layer: Any) -> None:
        if has_own_snapshot(layer):
            try:
                self.snapshots[index] = layer.snapshot()
            except Exception as error:
                self.left_out[index, "snapshot()"] = Reason.UNPICKLABLE, f"it raised {error!r:.200}"
        elif not is_plain(type(layer)):
            detail = "the class keeps fields in slots or in C"
            self.left_out[index, "__slots__"] = Reason.UNPICKLABLE, detail

    def _add_holder(self, path: Path, holder: Any) -> None:
        hidden = hidden_in(path, holder)
        if type(holder) in (OrderEnforcing, PassiveEnvChecker):
            hidden = {*hidden, "step", "reset"}  # which the pool plants there
        values, kept = {}, list(hidden)
        for name, value in members(holder).items():
            here = (*path, name)
            if name in hidden:
                continue
            if type(value) in ATOMS or self._is_wanted(here, value):
                values[name] = value
                if self.survey.is_default(here, value):
                    self.unchanged.append(here)
            else:
                kept.append(name)
        self.holders.append((path, holder, values, kept))

    def _is_wanted(self, path: Path, value: Any) -> bool:
        kind, first = kind_of(value), self.own.get(id(value), (None,))[0]
        if first is not None and len(first) == 1:
            return True  # a layer, whatever its name
        if kind is Kind.RESOURCE or first in self.survey.resources:
            self.left_out[path] = why_left_out(value)
            return False
        if type(value) in (list, tuple) and value and all(map(is_connection, value)):
            self.left_out[path] = why_left_out(value[0])
            return False
        if kind is Kind.DISPLAY and package_of(type(value)) == "pygame":
            self.left_out[path] = Reason.STATELESS, type(value).__name__  # a reset may make it
        return not (is_display(value) or (kind is Kind.SPACE and first == path))

    def _memories(self) -> Iterator[Memory]:
        for native in self.survey.natives.values():
            yield from ((array, native.handle, name) for name, array in native.arrays.items())
        for _, value in self.own.values():
            if isinstance(value, np.ndarray) and value.flags.forc:
                yield value, value, None

    def _dump(self, value: Any, limit: float) -> tuple[bytes, DeepPickler]:
        pickler = DeepPickler(
            file := Limited(limit), self.own, self.ids, self._memories, self.limit
        )
        pickler.dump(value)
        return file.getvalue(), pickler

    def _sift(self) -> None:
        """Tries each attribute alone. An object that fails joins the holders, and has its turn."""
        for path, _, values, kept in self.holders:
            for name, value in list(values.items()):
                if type(value) in _NUMBERS:
                    continue
                try:
                    self._dump(value, self.limit)
                except Exception as error:
                    if not self._open((*path, name), value, error):
                        del values[name]
                        kept.append(name)

    def _open(self, path: Path, value: Any, error: Exception) -> bool:
        """Has it loaded in place if the target has such an object too, or else leaves it out."""
        reason = error.reason if isinstance(error, LeftOut) else Reason.UNPICKLABLE
        is_large = isinstance(error, TooLarge)
        is_record = type(value) is dict and all(type(key) is str for key in value)
        if self.survey.types.get(path) is type(value) and (
            kind_of(value) is Kind.OBJECT or (is_record and not (is_large or is_namespace(value)))
        ):
            self.own[id(value)] = path, value
            self._add_holder(path, value)
            return True
        if is_large and self.survey.is_unchanged(path, value):
            reason, self.own[id(value)] = Reason.UNCHANGED, (path, value)  # for others who hold it
        elif is_large:
            is_list = type(value) in (list, collections.deque)
            has_grown = is_list and self.survey.has_grown(path, value)
            reason = Reason.GROWN if has_grown else Reason.TOO_LARGE
        self.left_out[path] = reason, f"{error!s:.200}"
        return False

    def _aliases(self) -> list[tuple[Path, Path]]:
        found = []
        for path, first in self.survey.aliases.items():
            try:
                if follow(self.layers, path) is follow(self.layers, first):
                    found.append((path, first))
            except KeyError:
                continue
        return found

    def _natives(self) -> list[tuple[Path, str, Any, tuple[Any, ...]]]:
        found = []
        for path, native in self.survey.natives.items():
            if self._is_captured(path):
                try:
                    found.append((path, native.kind, native.handle, saved := native.save()))
                except ValueError as error:
                    self.left_out[path] = Reason.UNPICKLABLE, str(error)
                    continue
                if saved == getattr(native, "as_built", None):
                    self.unchanged.append(path)
        return sorted(found, key=lambda entry: entry[1] != "model")  # data follows from the model

    def _attributes(self) -> dict[str, Any]:
        """Pickles the numbers and names apart, since each object costs the deep pickle a call."""
        holders, flat = [], []
        for path, holder, values, kept in self.holders:
            numbers = {name: x for name, x in values.items() if type(x) in _NUMBERS}
            holders.append((holder, {name: x for name, x in values.items() if name not in numbers}))
            flat.append((path, numbers, kept))
        return {"objects": holders, "flat": pickle.dumps((flat, self.unchanged), 5)}

    def dump(self) -> tuple[bytes, set[type]]:
        """Returns the pickle that ``loader`` takes, and the classes of what is in it."""
        payload: dict[str, Any] = {
            "spaces": [
                (path, space, generator)
                for path, space in self.survey.spaces.items()
                if (generator := vars(space).get("_np_random")) is not None
            ],
            "natives": self._natives(),
            "snapshots": self.snapshots,
            "generators": self.generators,
            "aliases": self._aliases(),
        }
        try:
            data, pickler = self._dump(payload | self._attributes(), self.limit)
        except Exception:
            self._sift()
            data, pickler = self._dump(payload | self._attributes(), float("inf"))
        for path, value in pickler.met.values():
            if path in self.survey.resources:
                self.left_out[path] = why_left_out(value)
        return data, pickler.classes
