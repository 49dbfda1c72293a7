"""Loads a recipe's pickles. Each load's data is its own, but takes room only once changed."""

import copy
import functools
import os
import pickle
import weakref
from typing import Any

import numpy as np

from envloom.shared import system
from envloom.shared.memory.segment import map_privately
from envloom.shared.packing import BUFFER, FILE, NESTED
from envloom.shared.pickling import unpickle
from envloom.shared.sharing import FileArray

_ALIGNMENT = 64


class Unpacker:
    """This loads what ``shared/packing.py`` has pickled."""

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
        return unpickle(data, lambda key: self._part(key, own))

    def _part(self, key: str, own: dict[str, Any]) -> Any:
        if key.startswith(BUFFER):
            if BUFFER not in own:
                own[BUFFER] = map_privately(self._file, self._size)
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
