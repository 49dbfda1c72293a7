"""Loads a captured state into an env.

Emitted tests carry a copy of this source and of the three that it imports, so it takes nothing
else of envloom. A path is a layer's index, followed by keys of ``members``.
"""

import collections
import contextlib
import enum
import functools
import io
import itertools
import pathlib
import pickle
import random
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from envloom.server.capture.natives.ale import Emulator
from envloom.server.capture.natives.mujoco import Data, Model
from envloom.shared.generators import put_back

Path = tuple[Any, ...]
Notes = tuple[dict[Path, Any], dict[Path, bytes | None], dict[Path, Any]]
HANDLERS: dict[str, Any] = {"MjModel": Model, "MjData": Data, "ALEInterface": Emulator}
SEQUENCES = (list, tuple, collections.deque)
_GAMES = {"AECEnv", "ParallelEnv"}
_DATA = (
    *(type, types.FunctionType, types.BuiltinFunctionType, enum.Enum, pathlib.PurePath, range),
    *(np.ndarray, np.generic, np.dtype, complex, dict, *SEQUENCES, types.SimpleNamespace),
)
_MAX_PLAIN_BYTES = 1 << 16


class Misfit(ValueError):
    """The state is of another kind of env. Nothing was changed."""


class TooLarge(pickle.PicklingError):
    """A pickle would pass this many bytes."""


class Limited(io.BytesIO):
    """This is a file for a pickle of limited size."""

    def __init__(self, limit: float) -> None:
        self.limit = limit

    def write(self, chunk: Any) -> int:
        if self.tell() + memoryview(chunk).nbytes > self.limit:
            raise TooLarge(f"{self.limit:,}")
        return super().write(chunk.raw() if isinstance(chunk, pickle.PickleBuffer) else chunk)


@functools.lru_cache(1024)
def _lineage(kind: Any) -> set[str]:
    return {base.__name__ for base in kind.__mro__}


def inner_layers(layer: Any) -> list[Any]:
    """Lists the layers directly inside this one. A core has none."""
    own, lineage = getattr(layer, "__dict__", {}), _lineage(layer.__class__)
    if lineage & {"Wrapper", "VectorWrapper"} and "env" in own:
        return [own["env"]]
    if "SyncVectorEnv" in lineage:
        return list(own["envs"])
    if getattr(type(layer), "adapts_pettingzoo", False):
        return [own["game"]]
    held: list[Any] = [own.get("env"), own.get("aec_env")] if lineage & _GAMES else []
    return [inner for inner in held if _lineage(inner.__class__) & _GAMES][:1]


def layers_of(env: Any) -> list[Any]:
    """Lists the layers from the outermost to the core, and those of each env of a SyncVectorEnv."""
    return [env, *(layer for inner in inner_layers(env) for layer in layers_of(inner))]


def cores_in(layers: list[Any]) -> list[int]:
    return [index for index, layer in enumerate(layers) if not inner_layers(layer)]


def members(holder: Any) -> dict[Any, Any]:
    """Returns what an object holds directly. A function holds its cells and its defaults."""
    if isinstance(holder, dict):
        return holder
    if isinstance(holder, SEQUENCES):
        return dict(enumerate(holder))
    if isinstance(holder, functools.partial):
        return {"func": holder.func, "args": holder.args, "keywords": holder.keywords}
    if isinstance(holder, types.MethodType):
        return {"__self__": holder.__self__, "__func__": holder.__func__}
    if not isinstance(holder, types.FunctionType):
        return getattr(holder, "__dict__", {})
    found = {"__defaults__": holder.__defaults__, "__kwdefaults__": holder.__kwdefaults__}
    for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # an empty cell
            found[name] = cell.cell_contents
    return {**vars(holder), **found}


def assign(holder: Any, name: Any, value: Any) -> None:
    if isinstance(holder, SEQUENCES):
        holder[name] = value  # type: ignore[index]
    elif not isinstance(holder, types.FunctionType):
        members(holder)[name] = value
    elif holder.__closure__ and name in holder.__code__.co_freevars:
        holder.__closure__[holder.__code__.co_freevars.index(name)].cell_contents = value
    else:
        setattr(holder, name, value)


def follow(layers: list[Any], path: Path) -> Any:
    found = layers[path[0]]
    for key in path[1:]:
        held = members(found)
        if key not in held:  # a defaultdict would make one
            raise KeyError(key)
        found = held[key]
    return found


class _PlainPickler(pickle.Pickler):
    """Refuses all but data, and objects that are no more than their attributes."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, _DATA):
            hooks = {"__reduce__", "__reduce_ex__", "__getstate__"}
            is_odd = any(hooks & vars(kind).keys() for kind in type(value).__mro__[:-1])
            if is_odd or _lineage(value.__class__) & {"Env", "VectorEnv", "Space", *_GAMES}:
                raise pickle.PicklingError
        return NotImplemented


def plain_pickle(value: Any) -> bytes | None:
    """Returns equal bytes for equal data, and None for what is large or is not plain data."""
    pickler = _PlainPickler(file := Limited(_MAX_PLAIN_BYTES), 5)
    pickler.fast = True  # no memo, which would tell equal strings apart
    try:
        pickler.dump(value)
    except Exception:
        return None
    return file.getvalue()


def note_defaults(env: Any, holders: Iterable[Path]) -> dict[Path, bytes | None]:
    """Notes what the constructors of a new env have put into these holders."""
    layers = layers_of(env)
    found: dict[Path, bytes | None] = {}
    for path in holders:
        with contextlib.suppress(KeyError, IndexError):
            held = members(follow(layers, path))
            found |= {(*path, name): plain_pickle(value) for name, value in held.items()}
    return found


def _put_default(holder: Any, name: Any, default: bytes | None) -> None:
    if default and (name not in members(holder) or plain_pickle(members(holder)[name]) != default):
        assign(holder, name, pickle.loads(default))


def has_own_snapshot(layer: Any) -> bool:
    """Tells whether the layer itself has both methods, and does not pass on an inner layer's."""
    for name in "snapshot", "restore":
        method = vars(layer).get(name, getattr(type(layer), name, None))
        owner = getattr(method, "__self__", None)
        if not callable(method) or any(owner is x for x in layers_of(layer)[1:]):
            return False
    return True


def generator_of(core: Any) -> Any:
    """Finds the core's generator. Gymnasium's own property would make one where there is none."""
    getter = getattr(getattr(type(core), "np_random", None), "fget", None)
    if getter is None or getter.__module__.startswith("gymnasium."):
        found = vars(core).get("_np_random" if getter else "np_random")
    else:
        found = getattr(core, "np_random", None)
    known = (np.random.Generator, np.random.RandomState, random.Random)
    return found if isinstance(found, known) else None


def _engine(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


class _Unpickler(pickle.Unpickler):
    """Gives the target's own object for each persistent id. It changes nothing."""

    def __init__(self, data: bytes, layers: list[Any], built: dict[Path, Any], core: bool) -> None:
        super().__init__(io.BytesIO(data))
        self.layers, self.built, self.core = layers, built, core
        self.generators: dict[int, tuple[Any, Any]] = {}
        self.classes: dict[str, type] = {}

    def persistent_load(self, pid: Any) -> Any:
        return getattr(self, f"load_{pid[0]}")(*pid[1:])

    def find_class(self, module: str, name: str) -> Any:
        if name == "Outcome" and module.startswith("envloom"):
            return types.SimpleNamespace  # in a state of version 1
        found = super().find_class(module, name)
        if not self.core and isinstance(getattr(found, "__del__", None), types.FunctionType):
            raise Misfit(f"the state is of version 1, and its copy of a {name} would run __del__")
        return found

    def describe(self, path: Path) -> str:
        return ".".join([type(self.layers[path[0]]).__name__, *map(str, path[1:])])

    def load_own(self, path: Path, kind: str) -> Any:
        with contextlib.suppress(KeyError):
            found = self.built[path] if path in self.built else follow(self.layers, path)
            if type(found).__name__ == kind:
                return found
        raise Misfit(f"the state needs a {kind} as {self.describe(path)}, and this env has none")

    def load_method(self, owner: Any, name: str) -> Any:
        return types.MethodType(getattr(type(owner), name), owner)

    def load_fill(self) -> Any:
        return lambda blank, state: members(blank).update(state)

    def load_view(self, owner: Any, name: str | None, layout: dict[str, Any]) -> Any:
        return np.ndarray(buffer=getattr(owner, name) if name else owner, **layout)

    def load_generator(self, index: int, pickled: bytes) -> Any:
        """Gives the core's own if it has one, since objects that are not loaded may hold it too."""
        if index not in self.generators:
            saved, own = pickle.loads(pickled), generator_of(self.layers[index])
            self.generators[index] = (
                own if type(_engine(own)) is type(_engine(saved)) else saved,
                saved,
            )
        return self.generators[index][0]

    def load_class(self, name: str, base: type, address: str, pickled: bytes) -> type:
        """Finds a script's class. Unpickling one that is here would rewrite it or double it."""
        if address not in self.classes:
            kin: list[type] = type.__subclasses__(base)
            found = [x for x in kin if x.__qualname__ == name]
            near = self._classes_in_use() if len(found) > 1 else set()
            found.sort(key=lambda x: (id(x) in near, hex(id(x)) == address))
            self.classes[address] = found[-1] if found else pickle.loads(pickled)
        return self.classes[address]

    def _classes_in_use(self) -> set[int]:
        near = [*self.layers, *(x for layer in self.layers for x in vars(layer).values())]
        for kind in {kind for layer in self.layers for kind in type(layer).__mro__}:
            for method in vars(kind).values():
                if isinstance(method, types.FunctionType):
                    near += members(method).values()
                    near += map(method.__globals__.get, method.__code__.co_names)
        return {id(x if isinstance(x, type) else type(x)) for x in near}


def plan(
    env: Any, names: Sequence[str], data: bytes, core: bool, changes_only: bool, notes: Notes
) -> Callable[[], None]:
    """Checks that a state fits, and returns the call that loads it.

    ``notes`` has what the constructors made: objects, plain values, and handlers for natives.
    With ``changes_only``, what was still as built becomes what this env's constructors made of it,
    and what only they make stays.
    """
    layers, (built, defaults, handlers) = layers_of(env), notes
    here = [type(layer).__name__ for layer in layers]
    for index, (saved, own) in enumerate(itertools.zip_longest(names, here, fillvalue="nothing")):
        if saved != own:
            raise Misfit(f"layer {index} is {saved} in the state, but {own} in this env")
    unpickler = _Unpickler(data, layers, built, core)
    state = unpickler.load()
    if "flat" in state:  # a state of version 1 has its holders in one piece
        flat, state["unchanged"] = pickle.loads(state["flat"])
        state["holders"] = [
            (path, holder, numbers | values, kept)
            for (path, numbers, kept), (holder, values) in zip(flat, state["objects"], strict=True)
        ]
    skipped = [] if core else cores_in(layers)
    unchanged = set(state["unchanged"] if changes_only else ())
    plans = []
    for path, _, native, saved in state["natives"]:
        try:
            if path[0] not in skipped and path not in unchanged:
                handler = handlers.get(path) or HANDLERS[type(native).__name__](native)
                plans.append(handler.plan(*saved))
        except (ValueError, AttributeError) as error:
            raise Misfit(f"the state does not fit {unpickler.describe(path)}: {error}") from None
    for index in state["snapshots"]:
        if not has_own_snapshot(layers[index]):
            raise Misfit(f"the state has a snapshot of {here[index]}, which has no restore()")

    def fill(path: Path, holder: Any, values: dict[Any, Any], kept: list[Any]) -> None:
        if not isinstance(holder, types.FunctionType):
            for name in members(holder).keys() - values.keys() - set(kept):
                if changes_only and (*path, name) in defaults:
                    _put_default(holder, name, defaults[(*path, name)])
                else:
                    del members(holder)[name]
        if not (changes_only or isinstance(holder, types.FunctionType)):
            members(holder).update(values)
            return
        for name, value in values.items():
            default = defaults.get((*path, name))
            if (*path, name) in unchanged and plain_pickle(value) != default:
                _put_default(holder, name, default)
            else:  # an equal one too, since other loaded values may share it
                assign(holder, name, value)

    def apply() -> None:
        for entry in state["holders"]:
            if entry[0][0] not in skipped:
                fill(*entry)
        for path, holder in state.get("as_built", ()):  # which only states of version 1 have
            if path[0] not in skipped:
                _put_default(holder, path[-1], defaults.get(path))
        for path, space, generator in state["spaces"]:
            if path[0] not in skipped:
                vars(space)["_np_random"] = generator
        for each in plans:
            each()
        for index in sorted(state["snapshots"], reverse=True):
            layers[index].restore(state["snapshots"][index])
        for index, generator in state["generators"].items():
            if index not in skipped:
                saved = next(x for own, x in unpickler.generators.values() if own is generator)
                _engine(generator).__setstate__(_engine(saved).__getstate__())
                if generator_of(layers[index]) is not generator:
                    layers[index].np_random = generator
        for (index, name), path in state["aliases"]:
            if path[0] in skipped or path[0] in state["snapshots"]:  # the pickle had only a copy
                with contextlib.suppress(KeyError):
                    assign(layers[index], name, follow(layers, path))
        if shared := state.get("globals"):  # as above
            put_back(pickle.dumps(shared))

    return apply
