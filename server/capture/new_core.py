"""Gives an env a new core under the wrappers that it has, after a crash or for a replay."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from envloom.server.capture.kinds import ATOMS, Kind, is_plain, kind_of
from envloom.server.capture.loader import (
    Path,
    assign,
    follow,
    has_own_snapshot,
    inner_layers,
    layers_of,
    members,
)
from envloom.server.capture.pickling import root_of
from envloom.server.capture.survey import NO_STATE, TWIN, Survey
from envloom.shared.errors import StateError

_DEPTH, _WIDTH = 4, 256
_OPEN = (Kind.OBJECT, Kind.CONTAINER, Kind.FUNCTION, Kind.BINDING)


class Reference(NamedTuple):
    """A reference leads from a wrapper, or from something that it holds, to a part of the core."""

    holder: Any
    part: Path
    method: str | None
    is_data: bool


class OldCore(NamedTuple):
    """This has what must be read from a core while it is still open."""

    snapshots: dict[int, Any]
    references: dict[Path, Reference]


def _reach(
    layers: list[Any], indices: list[int], seen: set[int]
) -> Iterator[tuple[Any, Path, Any]]:
    """Yields each holder, path and value near these layers, nearest first, outside ``seen``."""
    queue: list[tuple[Path, Any]] = [((index,), layers[index]) for index in indices]
    for path, holder in queue:
        for name, value in members(holder).items():
            if type(value) in ATOMS or name in NO_STATE:
                continue
            yield holder, (*path, name), value
            is_long = isinstance(value, (dict, list, tuple)) and len(value) > _WIDTH
            if (
                id(value) not in seen
                and kind_of(value) in _OPEN
                and len(path) < _DEPTH
                and not is_long
            ):
                seen.add(id(value))
                queue.append(((*path, name), value))


def _references(layers: list[Any]) -> dict[Path, Reference]:
    cores = [k for k, layer in enumerate(layers) if not inner_layers(layer)]
    wrappers = [k for k in range(len(layers)) if k not in cores]
    stack = set(map(id, layers))
    parts: dict[int, Path] = {id(layers[index]): (index,) for index in cores}
    for _, path, value in _reach(layers, cores, set(stack)):
        if not isinstance(value, (tuple, type)) and id(value) not in stack:
            parts.setdefault(id(value), path)
    found = {}
    for holder, path, value in _reach(layers, wrappers, {*parts, *stack}):
        if isinstance(holder, (tuple, types.MethodType)):
            continue
        if id(value) in parts:
            is_data = len(parts[id(value)]) > 1 and kind_of(value) in (Kind.VALUE, Kind.CONTAINER)
            found[path] = Reference(holder, parts[id(value)], None, is_data)
        elif hasattr(type(value), "__self__") and id(value.__self__) in parts:
            found[path] = Reference(holder, parts[id(value.__self__)], value.__name__, False)
    return found


def _read_core(env: Any) -> OldCore:
    layers = layers_of(env)
    snapshots = {
        index: layer.snapshot()
        for index, layer in enumerate(layers)
        if not inner_layers(layer) and has_own_snapshot(layer)
    }
    return OldCore(snapshots, _references(layers))


def _is_mujoco_view(value: Any) -> bool:
    if type(value) is np.ndarray:
        value = root_of(value).base
        if type(value).__name__ == "PyCapsule":
            return True
    return type(value).__module__ == "mujoco._structs" and kind_of(value) is Kind.BINDING


def close_core(env: Any) -> OldCore:
    """Close the core and not its wrappers, before its successor is built.

    If the core's own ``snapshot()`` raises, so does this, and the core stays open.
    """
    old_core = _read_core(env)
    for layer in layers_of(env):
        if not inner_layers(layer):
            with contextlib.suppress(Exception):  # it has crashed, after all
                layer.close()
    return old_core


def replace_core(env: Any, fresh: Any, old_core: OldCore | None = None) -> None:
    """``env`` takes the core of ``fresh``, which must then be neither used nor closed.

    ``old_core`` is from ``close_core``. The env's ``Capturer`` stays valid. Reset the env next.
    """
    layers, fresh_layers = layers_of(env), layers_of(fresh)
    names = [[type(layer).__name__ for layer in stack] for stack in (layers, fresh_layers)]
    if names[0] != names[1]:
        raise StateError(
            f"the env is {' > '.join(names[0])}, but was rebuilt as {' > '.join(names[1])}"
        )
    if len(layers) == 1 and not is_plain(type(env)):
        raise StateError(f"{names[0][0]} has slots or C fields, and no wrapper: use the new env")
    old_core, as_built = old_core or _read_core(env), _references(fresh_layers)
    for index, new in enumerate(fresh_layers):
        if inner_layers(new):
            vars(layers[index]).update({k: x for k, x in vars(new).items() if _is_mujoco_view(x)})
            continue
        if is_plain(type(new)):
            # One dict for both, so that closures over either object stay true.
            layers[index].__class__, layers[index].__dict__ = type(new), vars(new)
            vars(new)[TWIN] = new
        else:
            layers[index] = new
        if index in old_core.snapshots:
            layers[index].restore(old_core.snapshots[index])
    for path, (holder, part, method, is_data) in old_core.references.items():
        # Data that the constructors did not share, such as the last observation, is the wrapper's.
        if not is_data or path in as_built:
            with contextlib.suppress(KeyError, AttributeError):  # the new core has none yet
                found = follow(layers, part)
                assign(holder, path[-1], getattr(found, method) if method else found)
    if survey := Survey.of(env):
        survey.note_new_cores()
