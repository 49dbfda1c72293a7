"""How to build the envs, in a form that travels to the server and into panic reports."""

from __future__ import annotations

import contextlib
import copy
import operator
import os
import secrets
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import cloudpickle
import gymnasium

from envloom.shared.options import Options

MAX_RECIPE = 1 << 29


@dataclass(frozen=True, eq=False)
class Originals:
    """The learner's own objects, for envs that are built in its process or in a fork of it."""

    makers: list[Any]
    kwargs: list[dict[str, Any]]
    wrappers: list[Any]


_ORIGINALS: weakref.WeakValueDictionary[str, Originals] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Recipe:
    """``makers`` and ``kwargs`` hold one pickle for all envs, or one for each."""

    name: str  # the id, or a label for the callables
    makers: list[bytes]  # empty for an id
    kwargs: list[bytes]
    wrappers: bytes
    registrations: dict[str, bytes]
    path: list[str]
    cwd: str
    unpicklable: str = ""  # why the pickles are empty, which only an inherited recipe allows
    originals_key: str = ""

    def __post_init__(self) -> None:
        # Not a field, so it never travels. It lives as long as any recipe with its key.
        object.__setattr__(self, "_originals", _ORIGINALS.get(self.originals_key))

    @property
    def originals(self) -> Originals | None:
        """Of an inherited recipe, in the process that made it and in that one's forks."""
        return _ORIGINALS.get(self.originals_key)

    @classmethod
    def of(cls, env: Any, options: Options, *, inherited: bool = False) -> Recipe:
        """With ``inherited``, envs are built from the objects themselves, which need not pickle."""
        env = _from_main(env)
        makers = [] if isinstance(env, str) else env if isinstance(env, Sequence) else [env]
        if not all(map(callable, makers)) or not (makers or isinstance(env, str)):
            raise TypeError(
                "env: expected a Gymnasium id, 'module:callable', a callable or a list of "
                f"callables but received {env!r:.200}"
            )
        kwargs = options.env_kwargs or {}
        given = Originals(
            list(makers),
            kwargs if isinstance(kwargs, list) else [kwargs],
            list(map(_from_main, options.wrappers)),
        )
        recipe = cls(
            name=env if isinstance(env, str) else _label(makers[0]),
            makers=[b""] if makers else [],
            kwargs=[b""],
            wrappers=b"",
            registrations={},
            path=[os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)],
            cwd=os.getcwd(),
        )
        if inherited:
            recipe = replace(recipe, originals_key=_keep(given))
        try:
            return _with_pickles(recipe, given)
        except (TypeError, ValueError) as error:
            if not inherited:
                raise
            return replace(recipe, unpicklable=str(error.__cause__ or error))

    def only(self, envs: range) -> Recipe:
        """The recipe for some of the envs, numbered from 0."""

        def cut(pickles: list[bytes]) -> list[bytes]:
            return pickles[envs.start : envs.stop] if len(pickles) > 1 else pickles

        return replace(self, makers=cut(self.makers), kwargs=cut(self.kwargs), originals_key="")

    def stored(self) -> dict[str, Any]:
        """What a report holds of it."""
        kept = [x for x in fields(self) if x.name != "originals_key"]
        return {x.name: getattr(self, x.name) for x in kept if getattr(self, x.name) != x.default}


def _keep(originals: Originals) -> str:
    key = secrets.token_hex(8)
    _ORIGINALS[key] = originals
    return key


def _with_pickles(recipe: Recipe, given: Originals) -> Recipe:
    recipe = replace(
        recipe,
        makers=_pickles(given.makers, "env"),
        kwargs=_pickles(given.kwargs, "env_kwargs"),
        wrappers=_pickles([given.wrappers], "wrappers")[0],
        registrations=_registrations(None if given.makers else recipe.name),
    )
    size = sum(map(len, [*recipe.makers, *recipe.kwargs, recipe.wrappers]))
    if size > MAX_RECIPE:
        raise ValueError(
            f"env: expected at most {MAX_RECIPE:,} bytes when pickled but received {size:,}. "
            "Load large data in the env's constructor."
        )
    return recipe


def _from_main(reference: Any) -> Any:
    """What ``"__main__:name"`` means here: the server's ``__main__`` is not the learner's."""
    if isinstance(reference, str) and reference.startswith("__main__:"):
        with contextlib.suppress(AttributeError):
            return operator.attrgetter(reference.partition(":")[2])(sys.modules["__main__"])
    return reference


def _label(maker: Any) -> str:
    maker = getattr(maker, "func", maker)  # of a functools.partial
    return str(getattr(maker, "__qualname__", type(maker).__name__))


def _pickles(values: Sequence[Any], what: str) -> list[bytes]:
    distinct = {id(value): value for value in values}
    try:
        pickles = {key: cloudpickle.dumps(value) for key, value in distinct.items()}
    except Exception as error:
        raise TypeError(
            f"{what} cannot be sent to the workers: {error}. Create locks, files and "
            "connections inside the env's constructor."
        ) from error
    return [pickles[id(value)] for value in values]


def _registrations(env_id: str | None) -> dict[str, bytes]:
    """The learner's Gymnasium registry: a callable, or an env inside an env, may use any of it."""
    found = {}
    for name, spec in list(gymnasium.registry.items()):
        spec = copy.copy(spec)
        spec.entry_point = _from_main(spec.entry_point)
        spec.vector_entry_point = _from_main(spec.vector_entry_point)
        if name == env_id:
            found[name] = _pickles([spec], f"the registration of {name}")[0]
        else:
            with contextlib.suppress(Exception):  # it matters only if an env asks for it
                found[name] = cloudpickle.dumps(spec)
    return found
