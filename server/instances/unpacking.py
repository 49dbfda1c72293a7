"""Loading a recipe's pickles. Each load's data is its own, but takes room only once changed."""

import copy
import ctypes
import functools
import io
import mmap
import os
import pickle
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from envloom.shared import system
from envloom.shared.packing import BUFFER, FILE, NESTED
from envloom.shared.sharing import FileArray

_ALIGNMENT = 64
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class Unpacker:
    def __init__(self, parts: dict[str, bytes], *, writes_files: bool = False) -> None:
        """Without ``writes_files``, what is written to a captured ``np.memmap`` stays in memory."""
        self._parts = parts
        self._map_file = functools.cache(
            lambda path: np.memmap(path, mode="r+" if writes_files else "c")
        )
        self._masters: dict[str, Any] = {}  # of the parts whose items nobody can change
        self._places: dict[str, slice] = {}  # of the arrays' memory, in the file
        self._size = 0
        if buffers := [key for key in parts if key.startswith(BUFFER)]:
            self._file = system.scratch_file("envloom-data")
            weakref.finalize(self, os.close, self._file).atexit = False
            with open(self._file, "wb", closefd=False) as file:
                for key in buffers:
                    self._size += file.write(bytes(-self._size % _ALIGNMENT))
                    self._places[key] = slice(self._size, self._size + len(parts[key]))
                    self._size += file.write(parts[key])

    def load(self, data: bytes) -> Any:
        return self._load(data, {})

    def _load(self, data: bytes, own: dict[str, Any]) -> Any:
        """``own`` has the parts that this load has met."""
        return _Unpickler(data, lambda key: self._part(key, own)).load()

    def _part(self, key: str, own: dict[str, Any]) -> Any:
        if key.startswith(BUFFER):
            if BUFFER not in own:
                own[BUFFER] = _map_privately(self._file, self._size)
            return own[BUFFER][self._places[key]]
        if key not in own and key.startswith(NESTED):
            own[key] = self._load(self._parts[key], own)
        elif key not in own and key.startswith(FILE):
            place = FileArray(*pickle.loads(self._parts[key]))
            own[key] = place.within(self._map_file(place.path))
        elif key not in own:
            if key not in self._masters:
                self._masters[key] = pickle.loads(self._parts[key])
            own[key] = copy.copy(self._masters[key])
        return own[key]


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, part: Callable[[str], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._part = part

    def persistent_load(self, key: str) -> Any:
        return self._part(key)


def _map_privately(file: int, size: int) -> memoryview:
    """Copy-on-write. Not by the ``mmap`` module, which would keep a descriptor for each env."""
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, file, 0)
    if address == -1:
        raise OSError(code := ctypes.get_errno(), f"cannot map the envs' data: {os.strerror(code)}")
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return memoryview(memory).cast("B")
