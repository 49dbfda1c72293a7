"""Pickling a recipe's objects so that large data travels once, however many of them hold it.

Such data is cut out of the pickles, as *parts*. A pickle names a part by a key, whose kind says how
each env comes to have its own: ``server/instances/unpacking.py`` does that.
"""

import dataclasses
import functools
import io
import itertools
import linecache
import pickle
import re
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from envloom.shared.configs import is_config, pickled_resolvers, reduce_config
from envloom.shared.pickling import ScriptPickler
from envloom.shared.sharing import FileArray, is_process_handle, is_shared_memory

BUFFER = "envloom-buffer-"  # an array's memory, as it is; the others are pickles
CONSTANT = "envloom-constant-"  # a string or bytes
FILE = "envloom-file-"  # where a writable np.memmap lies in its file
FLAT = "envloom-flat-"  # a container of numbers and strings
NESTED = "envloom-nested-"  # a container of containers or arrays
_KEY = re.compile(rb"envloom-(?:buffer|constant|file|flat|nested)-\d+")
_LARGE_LEAF, _LARGE_CONTAINER, _MANY_ITEMS = 1 << 12, 1 << 16, 64
_CONTAINERS = {list, tuple, dict, set, frozenset}
_MUTABLE = {list, dict, set, bytearray, np.ndarray}
_IMMUTABLE = {str, bytes, int, float, complex, bool, type(None)}


class WouldBeCopied(Exception):
    """An object is of use only if it is shared."""


class _NotPlain(Exception):
    pass


@dataclasses.dataclass
class Packed:
    data: bytes
    envs: list[Any]  # the env objects that are in it


@dataclasses.dataclass
class _Container:
    key: str
    mutables: dict[int, object]  # those inside it, by id


class Packer:
    """Of one recipe. It holds on to all that it has cut out, so that no id is used again."""

    def __init__(self, *, copies_shared_memory: bool) -> None:
        self.parts: dict[str, bytes] = {}
        self.has_copied_shared_memory = False
        self._copies_shared_memory = copies_shared_memory
        self._keys: dict[object, str] = {}
        self._containers: dict[int, _Container | None] = {}
        self._held: list[object] = []
        self._lines: dict[str, set[int]] = {}

    @functools.cached_property
    def resolvers(self) -> bytes:
        return pickled_resolvers()

    def pack(self, value: object) -> Packed:
        pickler = _Pickler(self, cuts_containers=True)
        data = pickler.dumps(value)
        groups = [x.mutables for x in pickler.containers.values()]
        if groups and _overlap([pickler.mutables(), *groups]):  # one object would come out as two
            data = _Pickler(self, cuts_containers=False).dumps(value)
        return Packed(data, pickler.envs)

    def sources(self) -> dict[str, str]:
        """By file, the lines of the code that was pickled. All other lines are empty."""
        found = {}
        for file, wanted in self._lines.items():
            lines = linecache.getlines(file)[: max(wanted, default=0)]
            if lines:
                kept = (x.rstrip("\n") * (k in wanted) for k, x in enumerate(lines, 1))
                found[file] = "\n".join(kept)
        return found

    def inspect(self, value: Any) -> None:
        if type(value) is types.CodeType:
            numbers = [line for *_, line in value.co_lines() if line]
            span = range(value.co_firstlineno, max(numbers, default=0) + 1)
            self._lines.setdefault(value.co_filename, set()).update(span)
        elif is_process_handle(value):
            raise WouldBeCopied(f"a multiprocessing {type(value).__name__}")
        elif is_shared_memory(value):
            if not self._copies_shared_memory:
                raise WouldBeCopied(f"shared memory ({type(value).__name__})")
            self.has_copied_shared_memory = True

    def cut_buffer(self, buffer: pickle.PickleBuffer) -> str | None:
        raw = buffer.raw()
        if raw.nbytes < _LARGE_LEAF:
            return None
        place = np.frombuffer(raw, np.uint8).ctypes.data, raw.nbytes
        if place not in self._keys:
            self._held.append(raw)
            self._keys[place] = self._add(BUFFER, raw.tobytes())
        return self._keys[place]

    def cut_file(self, array: np.ndarray) -> str | None:
        if self._copies_shared_memory or not (place := FileArray.of(array)):
            return None
        if place not in self._keys:
            self._keys[place] = self._add(FILE, pickle.dumps(tuple(place), 5))
        return self._keys[place]

    def cut_constant(self, value: str | bytes) -> str:
        if (found := (type(value), value)) not in self._keys:
            self._keys[found] = self._add(CONSTANT, pickle.dumps(value, 5))
        return self._keys[found]

    def cut_container(self, value: Any) -> _Container | None:
        if id(value) not in self._containers:
            self._held.append(value)
            self._containers[id(value)] = self._container(value)
        return self._containers[id(value)]

    def _container(self, value: Any) -> _Container | None:
        items = itertools.chain(value, value.values()) if type(value) is dict else value
        if _IMMUTABLE.issuperset(map(type, items)):
            kind, data, mutables = FLAT, pickle.dumps(value, 5), {id(value): value}
        else:
            pickler = _PlainPickler(self, cuts_containers=False)
            try:
                kind, data, mutables = NESTED, pickler.dumps(value), pickler.mutables()
            except _NotPlain:
                return None
        return _Container(self._add(kind, data), mutables) if len(data) > _LARGE_CONTAINER else None

    def _add(self, kind: str, data: bytes) -> str:
        key = f"{kind}{len(self.parts)}"
        self.parts[key] = data
        return key


class _Pickler(ScriptPickler):
    def __init__(self, packer: Packer, *, cuts_containers: bool) -> None:
        self._file, self._packer, self._cuts_containers = io.BytesIO(), packer, cuts_containers
        self.envs: list[Any] = []
        self.containers: dict[str, _Container] = {}
        super().__init__(self._file)

    def dumps(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def mutables(self) -> dict[int, object]:
        return {key: x for key, (_, x) in self.memo.copy().items() if type(x) in _MUTABLE}

    def persistent_id(self, value: Any) -> str | None:
        kind = type(value)
        if kind is str or kind is bytes:
            return self._packer.cut_constant(value) if len(value) >= _LARGE_LEAF else None
        if kind is pickle.PickleBuffer:
            return self._packer.cut_buffer(value)
        if kind is np.ndarray or kind is np.memmap:
            return self._packer.cut_file(value)
        is_long = self._cuts_containers and kind in _CONTAINERS and len(value) >= _MANY_ITEMS
        if is_long and (container := self._packer.cut_container(value)):
            self.containers[container.key] = container
            return container.key
        return None

    def reducer_override(self, value: Any) -> Any:
        kind, torch = type(value), sys.modules.get("torch")
        self._packer.inspect(value)
        if hasattr(kind, "step") and hasattr(kind, "reset"):
            self.envs.append(value)
        if torch and kind is torch.Tensor and (array := _whole_array(value)) is not None:
            return torch.from_numpy, (array,)  # torch's own pickle would be loaded as a copy
        if is_config(value):
            return reduce_config(value, self._packer.resolvers)
        return super().reducer_override(value)


class _PlainPickler(_Pickler):
    """For containers, numbers, strings and NumPy's values alone."""

    def reducer_override(self, value: Any) -> Any:
        is_named = type(value) in (type, types.FunctionType, types.BuiltinFunctionType)
        module = (value if is_named else type(value)).__module__ or ""
        if module.partition(".")[0] != "numpy":
            raise _NotPlain
        return super().reducer_override(value)


def _overlap(groups: list[dict[int, object]]) -> bool:
    *others, largest = sorted(groups, key=len)  # which is not gone through, for it may be huge
    ids = set().union(*others)
    return len(ids) < sum(map(len, others)) or not largest.keys().isdisjoint(ids)


def _whole_array(tensor: Any) -> np.ndarray | None:
    """The memory of a large tensor that is no more than that, and no view of a part of another."""
    if vars(tensor):
        return None
    try:
        array = tensor.numpy()
    except (TypeError, RuntimeError):  # it has a gradient, or a device or dtype that NumPy lacks
        return None
    is_whole = array.flags.c_contiguous and array.nbytes == tensor.untyped_storage().nbytes()
    return array if is_whole and array.nbytes >= _LARGE_CONTAINER else None


def parts_for(pickles: Iterable[bytes], parts: dict[str, bytes]) -> dict[str, bytes]:
    """The parts that these pickles need."""
    needed: dict[str, bytes] = {}
    unread = list(set(pickles)) if parts else []
    while unread:
        for key in map(bytes.decode, _KEY.findall(unread.pop())):
            if key in parts and key not in needed:
                needed[key] = parts[key]
                unread += [parts[key]] * key.startswith(NESTED)
    return needed
