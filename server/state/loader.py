"""Loads a captured state into an env.

Emitted tests carry a copy of this source, so it imports only the standard library and NumPy,
and MuJoCo for an env that has it. A path is a layer's index, followed by keys of ``members``.
"""

import collections
import contextlib
import copy
import ctypes
import enum
import functools
import io
import itertools
import os
import pathlib
import pickle
import random
import re
import struct
import sys
import types
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

Path = tuple[Any, ...]
SEQUENCES = (list, tuple, collections.deque)
_GAMES = {"AECEnv", "ParallelEnv"}
_DATA = (
    *(type, types.FunctionType, types.BuiltinFunctionType, enum.Enum, pathlib.PurePath, range),
    *(np.ndarray, np.generic, np.dtype, complex, dict, *SEQUENCES, types.SimpleNamespace),
)
_MAX_PLAIN_BYTES = 1 << 16
_ale_offsets: list[int] = []


class Misfit(ValueError):
    """The state is of another kind of env. Nothing was changed."""


def _lineage(value: Any) -> set[str]:
    return {kind.__name__ for kind in type(value).__mro__}


def inner_layers(layer: Any) -> list[Any]:
    """Empty for a core."""
    own, lineage = vars(layer), _lineage(layer)
    if lineage & {"Wrapper", "VectorWrapper"} and "env" in own:
        return [own["env"]]
    if "SyncVectorEnv" in lineage:
        return list(own["envs"])
    if getattr(type(layer), "adapts_pettingzoo", False):
        return [own["game"]]
    held = [own.get("env"), own.get("aec_env")] if lineage & _GAMES else []
    return [inner for inner in held if _lineage(inner) & _GAMES][:1]


def layers_of(env: Any) -> list[Any]:
    """From the outermost wrapper to the core. A SyncVectorEnv is followed by each env's layers."""
    return [env, *(layer for inner in inner_layers(env) for layer in layers_of(inner))]


def members(holder: Any) -> dict[Any, Any]:
    """What an object holds directly. A function holds its cells and its defaults."""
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
            if is_odd or _lineage(value) & {"Env", "VectorEnv", "Space", *_GAMES}:
                raise pickle.PicklingError
        return NotImplemented


def plain_pickle(value: Any) -> bytes | None:
    """Equal for equal data. None for what is large, or is not plain data."""
    file = io.BytesIO()

    def write(chunk: Any) -> None:
        if file.tell() + memoryview(chunk).nbytes > _MAX_PLAIN_BYTES:
            raise pickle.PicklingError
        file.write(chunk.raw() if isinstance(chunk, pickle.PickleBuffer) else chunk)

    pickler = _PlainPickler(types.SimpleNamespace(write=write), 5)
    pickler.fast = True  # no memo, which would tell equal strings apart
    try:
        pickler.dump(value)
    except Exception:
        return None
    return file.getvalue()


def note_defaults(env: Any, holders: Iterable[Path]) -> dict[Path, bytes | None]:
    """What the constructors of a new env have put into these holders."""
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
    """Not by ``__getattr__``, nor by holding an inner layer's method."""
    for name in "snapshot", "restore":
        method = vars(layer).get(name, getattr(type(layer), name, None))
        owner = getattr(method, "__self__", None)
        if not callable(method) or any(owner is x for x in layers_of(layer)[1:]):
            return False
    return True


def generator_of(core: Any) -> Any:
    """Gymnasium's own property would make a generator where there is none yet."""
    getter = getattr(getattr(type(core), "np_random", None), "fget", None)
    if getter is None or getter.__module__.startswith("gymnasium."):
        found = vars(core).get("_np_random" if getter else "np_random")
    else:
        found = getattr(core, "np_random", None)
    known = (np.random.Generator, np.random.RandomState, random.Random)
    return found if isinstance(found, known) else None


def _engine(generator: Any) -> Any:
    return getattr(generator, "bit_generator", generator)


def read_memory(address: int, size: int) -> bytes:
    """As much of it as can be read. Through a pipe, a wrong address is an error and no crash."""
    found, (reader, writer) = bytearray(), os.pipe()
    write = ctypes.PyDLL(None).write
    try:
        while left := size - len(found):
            at = address + len(found)
            count = min(left, 4096 - at % 4096)  # within one page, and what any pipe holds
            if (sent := write(writer, ctypes.c_void_p(at), ctypes.c_size_t(count))) <= 0:
                break
            found += os.read(reader, sent)
    finally:
        os.close(reader)
        os.close(writer)
    return bytes(found)


def ale_memory(ale: Any) -> list[Any] | None:
    """The screen, the RAM's copy and the action that may stick, where they lie in the emulator.

    ALE's own state lacks them and it has no call for them. None if this build's layout is unknown.
    """

    def word(address: int) -> int:
        return ctypes.c_size_t.from_address(address).value

    interface = id(ale) + ctypes.c_int32.from_address(id(ale) + 16).value  # as nanobind lays it out
    pixels = ale.getScreen()
    if not _ale_offsets:
        with contextlib.suppress(ValueError, struct.error):
            block = read_memory(struct.unpack("4P", read_memory(interface, 32))[3], 1 << 20)
            at = block.index(ale.getRAM().tobytes(), block.index(struct.pack("2i", *pixels.shape)))
            screen = block.rindex(struct.pack("2i", *pixels.shape), 0, at) + 8
            ram, tail = screen + 24, struct.unpack_from("64i", block, screen + 24 + 128)
            second = tail.index(18)  # the second player's action, which is always its no-op
            shown = read_memory(struct.unpack_from("P", block, screen)[0], pixels.size)
            if at == ram and shown == pixels.tobytes() and 0 <= tail[second - 1] < 18:
                _ale_offsets.extend([screen, ram, ram + 128 + 4 * (second - 1)])
    if not _ale_offsets:
        return None
    screen, ram, action = (word(interface + 24) + offset for offset in _ale_offsets)
    spans = (word(screen), pixels.size), (ram, 128), (action, 16)
    return [(ctypes.c_char * size).from_address(address) for address, size in spans]


def _plan_ale(ale: Any, state: Any, hidden: list[bytes] | None) -> Callable[[], None]:
    roms = [re.findall(rb"[0-9a-f]{32}", pickle.dumps(x))[:1] for x in (state, ale.cloneState())]
    memory = ale_memory(ale) if hidden else []
    if roms[0] != roms[1] or memory is None:
        raise ValueError("it runs another game, or another build of ALE")

    def apply() -> None:
        ale.restoreState(state)
        for span, saved in zip(memory, hidden or [], strict=True):
            span.raw = zlib.decompress(saved)

    return apply


def _plan_arrays(native: Any, names: str, raw: bytes) -> Callable[[], None]:
    arrays = [getattr(native, name) for name in names.split()]
    ends = [0, *itertools.accumulate(array.nbytes for array in arrays)]
    if ends[-1] != len(raw):
        raise ValueError("its MuJoCo model has other sizes")

    def apply() -> None:
        for array, start in zip(arrays, ends, strict=False):
            array.data.cast("B")[:] = raw[start : start + array.nbytes]

    return apply


def _plan_model(model: Any, names: str, raw: bytes, settings: Any) -> Callable[[], None]:
    write = _plan_arrays(model, names, raw)

    def apply() -> None:
        write()
        for (group, name), value in settings.items():
            setattr(getattr(model, group), name, value)

    return apply


def _plan_data(
    data: Any, names: str, raw: bytes, time: float, contacts: bytes, forces: bytes
) -> Callable[[], None]:
    import mujoco  # type: ignore[import-untyped]

    write_arrays, model = _plan_arrays(data, names, raw), data.model

    def write() -> None:
        write_arrays()
        data.time = time

    def apply() -> None:
        # Contacts and constraints lie in an arena that only MuJoCo can lay out.
        write()
        mujoco.mj_forward(model, data)
        write()
        if data.contact.pos.tobytes() != contacts:  # a step leaves those of before it integrated
            for stage in "collision", "makeConstraint", "island", "projectConstraint":
                getattr(mujoco, f"mj_{stage}")(model, data)
            mujoco.mj_referenceConstraint(model, data)
            write()
        if data.efc_force.nbytes == len(forces):
            data.efc_force[:] = np.frombuffer(forces)

    return apply


_PLANS: dict[str, Any] = {"ale": _plan_ale, "model": _plan_model, "data": _plan_data}


class _Unpickler(pickle.Unpickler):
    """Gives the target's own object for each persistent id. It changes nothing."""

    def __init__(self, data: bytes, layers: list[Any], built: dict[Path, Any]) -> None:
        super().__init__(io.BytesIO(data))
        self.layers, self.built = layers, built
        self.generators: dict[int, tuple[Any, Any]] = {}
        self.classes: dict[str, type] = {}

    def persistent_load(self, pid: Any) -> Any:
        return getattr(self, f"load_{pid[0]}")(*pid[1:])

    def find_class(self, module: str, name: str) -> Any:
        if name == "Outcome" and module.startswith("envloom") and module not in sys.modules:
            return types.SimpleNamespace  # of the pool's PettingZoo adapter, which a test lacks
        return super().find_class(module, name)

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
        """The core's own if it has one, since objects that are not loaded may hold it too."""
        if index not in self.generators:
            saved, own = pickle.loads(pickled), generator_of(self.layers[index])
            self.generators[index] = (
                own if type(_engine(own)) is type(_engine(saved)) else saved,
                saved,
            )
        return self.generators[index][0]

    def load_class(self, name: str, base: type, address: str, pickled: bytes) -> type:
        """A script's class. Unpickling one that is here already would rewrite it or double it."""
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


def load(
    env: Any,
    names: list[str],
    data: bytes,
    core: bool = True,
    built: dict[Path, Any] | None = None,
    defaults: dict[Path, bytes | None] | None = None,
    changes_only: bool = False,
) -> None:
    """``built`` and ``defaults`` have what the constructors made, for an env that has been used.

    With ``changes_only``, what was still as built becomes what this env's constructors made of it,
    and what only they make stays.
    """
    layers, built, defaults = layers_of(env), built or {}, defaults or {}
    here = [type(layer).__name__ for layer in layers]
    for index, (saved, own) in enumerate(itertools.zip_longest(names, here, fillvalue="nothing")):
        if saved != own:
            raise Misfit(f"layer {index} is {saved} in the state, but {own} in this env")
    unpickler = _Unpickler(data, layers, built)
    state = unpickler.load()
    skipped = set() if core else {k for k, x in enumerate(layers) if not inner_layers(x)}
    unchanged = set(state["unchanged"] if changes_only else ())
    plans = []
    for path, kind, native, saved in state["natives"]:
        try:
            if path[0] not in skipped and path not in unchanged:
                plans.append(_PLANS[kind](native, *saved))
        except (ValueError, AttributeError) as error:
            raise Misfit(f"the state does not fit {unpickler.describe(path)}: {error}") from None
    for index in state["snapshots"]:
        if not has_own_snapshot(layers[index]):
            raise Misfit(f"the state has a snapshot of {here[index]}, which has no restore()")

    for path, holder, values, kept in state["holders"]:
        if path[0] not in skipped:
            if not isinstance(holder, types.FunctionType):
                for name in members(holder).keys() - values.keys() - set(kept):
                    if changes_only and (*path, name) in defaults:
                        _put_default(holder, name, defaults[(*path, name)])
                    else:
                        del members(holder)[name]
            for name, value in values.items():
                default = defaults.get((*path, name))
                if (*path, name) in unchanged and plain_pickle(value) != default:
                    _put_default(holder, name, default)
                else:  # an equal one too, since other loaded values may share it
                    assign(holder, name, value)
    for path, holder in state["as_built"]:
        if path[0] not in skipped and path in built:
            assign(holder, path[-1], copy.copy(built[path]))
        elif path[0] not in skipped:
            _put_default(holder, path[-1], defaults.get(path))
    for path, space, generator in state["spaces"]:
        if path[0] not in skipped:
            vars(space)["_np_random"] = generator
    for plan in plans:
        plan()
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
    _set_global_generators(*state["globals"])


def _set_global_generators(python: Any = None, numpy: Any = None, torch_state: Any = None) -> None:
    if python is not None:
        random.setstate(python)
        np.random.set_state(numpy)
    if torch_state is not None and (torch := sys.modules.get("torch")):
        torch.set_rng_state(torch.from_numpy(torch_state))
