"""Reads and sets an env's attributes: through its wrappers, and past dots into its objects."""

from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

from envloom.server.capture import layers_of
from envloom.shared.checks import suggestion

_MISSING = object()


def get_attribute(env: Any, name: str) -> Any:
    first, *rest = name.split(".")
    if not rest or _has(env, name):
        return _from_layers(env, name)
    found = _from_layers(env, first)
    for part in rest:
        found = found[part] if _is_key(found, part) else getattr(found, part)
    return found


def set_attribute(env: Any, name: str, value: Any, *, outermost: bool) -> str | None:
    """Returns a warning if there was no such attribute. It is set even so."""
    if _has(env, name):
        _set_on_layers(env, name, value, outermost)
        return None
    first, *rest = name.split(".")
    if not (rest and _has(env, first)):
        known = (x for layer in layers_of(env) for x in dir(layer))
        remark = _unknown(name, "the env and its wrappers have", first, known)
        _set_on_layers(env, name, value, outermost)
        return remark
    holder, path, warning = _from_layers(env, first), first, None
    for number, part in enumerate(rest, 1):
        inner = holder[part] if _is_key(holder, part) else getattr(holder, part, _MISSING)
        if inner is _MISSING:
            names = map(str, holder) if isinstance(holder, Mapping) else dir(holder)
            warning = _unknown(name, f"{path} has", part, names)
        if number == len(rest):
            _set_on(holder, part, value, warning)
        elif warning:
            _set_on_layers(env, name, value, outermost)
            break
        holder, path = inner, f"{path}.{part}"
    return warning


def _set_on(holder: Any, name: str, value: Any, warning: str | None) -> None:
    if isinstance(holder, MutableMapping) and (name in holder or not hasattr(holder, name)):
        holder[name] = value
        return
    try:
        setattr(holder, name, value)
    except AttributeError as error:
        raise AttributeError(warning) if warning else error from None


def _unknown(name: str, holder_has: str, part: str, known: Iterable[str]) -> str:
    hint = suggestion(part, (x for x in known if not x.startswith("__")))
    return f"set_attr({name!r}): {holder_has} no {part!r}, so nothing may read this.{hint}"


def _is_key(holder: Any, part: str) -> bool:
    return isinstance(holder, Mapping) and part in holder


def _has(env: Any, name: str) -> bool:
    """A property is not read for this: it may be one that can only be set."""
    return any(hasattr(type(layer), name) or hasattr(layer, name) for layer in layers_of(env))


def _from_layers(env: Any, name: str) -> Any:
    if hasattr(env, "get_wrapper_attr"):
        return env.get_wrapper_attr(name)
    layers = layers_of(env)
    return getattr(next((x for x in layers if hasattr(x, name)), layers[-1]), name)


def _set_on_layers(env: Any, name: str, value: Any, outermost: bool) -> None:
    if not outermost and hasattr(env, "set_wrapper_attr"):
        env.set_wrapper_attr(name, value)
    else:
        holders = (x for x in layers_of(env) if outermost or hasattr(x, name))
        setattr(next(holders, env), name, value)
