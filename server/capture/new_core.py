"""Gives an env that has crashed a new core, under the wrappers that it has."""

import contextlib
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from envloom.server.capture.kinds import Kind, is_plain, kind_of
from envloom.server.capture.loader import (
    Path,
    assign,
    cores_in,
    follow,
    has_own_snapshot,
    layers_of,
)
from envloom.server.capture.pickling import root_of
from envloom.server.capture.survey import TWIN, Survey, links_in
from envloom.shared.errors import StateError

Reference = tuple[Any, Path, str | None, bool]  # holder, the core's part, its method, is it data


def close_core(env: Any) -> Callable[[Any], None]:
    """Closes the core and not its wrappers. Returns what gives it the core of a newly built env.

    That env must then be neither used nor closed. If the old core's own ``snapshot()`` raises, so
    does this, and the core stays open.
    """
    layers = layers_of(env)
    cores, references = cores_in(layers), _references(layers)
    snapshots = {k: layers[k].snapshot() for k in cores if has_own_snapshot(layers[k])}
    for index in cores:
        with contextlib.suppress(Exception):  # it has crashed, after all
            layers[index].close()

    def replace(fresh: Any) -> None:
        as_built = _references(layers_of(fresh))
        _take_cores(layers, layers_of(fresh))
        for index, snapshot in snapshots.items():
            layers[index].restore(snapshot)
        for path, (holder, part, method, is_data) in references.items():
            # Data that no constructor shares, such as the last observation, is the wrapper's.
            if not is_data or path in as_built:
                with contextlib.suppress(KeyError, AttributeError):  # the new core has none yet
                    found = follow(layers, part)
                    assign(holder, path[-1], getattr(found, method) if method else found)
        if survey := Survey.of(env):
            survey.note_new_cores()

    return replace


def _references(layers: list[Any]) -> dict[Path, Reference]:
    """Finds what leads from a wrapper, or from something that it holds, to a part of a core."""
    cores, links, found = cores_in(layers), links_in(layers), dict[Path, Reference]()
    parts = {id(x.value): x.first for x in links if x.first[0] in cores}
    for path, holder, value, _ in links:
        if path[0] in cores or isinstance(holder, (tuple, types.MethodType)):
            continue
        if (part := parts.get(id(value))) and not isinstance(value, (tuple, type)):
            is_data = len(part) > 1 and kind_of(value) in (Kind.VALUE, Kind.CONTAINER)
            found[path] = holder, part, None, is_data
        elif hasattr(type(value), "__self__") and id(value.__self__) in parts:
            found[path] = holder, parts[id(value.__self__)], value.__name__, False
    return found


def _take_cores(layers: list[Any], fresh: list[Any]) -> None:
    old, new = (" > ".join(type(layer).__name__ for layer in x) for x in (layers, fresh))
    if old != new:
        raise StateError(f"the env is {old}, but was rebuilt as {new}")
    if len(layers) == 1 and not is_plain(type(layers[0])):
        raise StateError(f"{old} has slots or C fields, and no wrapper: use the new env")
    cores = cores_in(fresh)
    for index, layer in enumerate(fresh):
        if index not in cores:
            vars(layers[index]).update({k: x for k, x in vars(layer).items() if _views_mujoco(x)})
        elif is_plain(type(layer)):
            # One dict for both, so that closures over either object stay true.
            layers[index].__class__, layers[index].__dict__ = type(layer), vars(layer)
            vars(layer)[TWIN] = layer
        else:
            layers[index] = layer


def _views_mujoco(value: Any) -> bool:
    if type(value) is np.ndarray:
        value = root_of(value).base
        if type(value).__name__ == "PyCapsule":
            return True
    return type(value).__module__ == "mujoco._structs" and kind_of(value) is Kind.BINDING
