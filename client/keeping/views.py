"""Arrays of shared memory, handed out so that they never change under their holder.

A small array is copied. A large one is a view of a mapping of its own, and one weak reference
tells whether anything still holds it: a slice, a tensor, autograd or JAX. If so, private pages
take the place of the shared ones before those are written again.
"""

from __future__ import annotations

import threading
import weakref
from typing import NamedTuple, NoReturn

import numpy as np

from envloom.shared.errors import StaleBatch
from envloom.shared.memory.fields import Values
from envloom.shared.memory.segment import make_private, map_again

SMALL_BYTES = 1 << 15  # up to here a copy costs no more than tracking a view
MAX_PRIVATE = 4096  # at a time, of the 65,530 mappings that Linux allows a process
_RECENT = 16

# Any thread may read a batch that it holds, or fork, while the pool's thread takes it back.
lock = threading.RLock()
_private: weakref.WeakSet[Window] = weakref.WeakSet()


class Lost:
    """Stands in for shared memory that could not be copied in time."""

    def _refuse(self, _: str) -> NoReturn:
        raise StaleBatch("this was not kept: the closing of its lease was cut short")

    __getattr__ = __getitem__ = _refuse


class Habits:
    """Which large fields one learner keeps. Copying those is far cheaper than swapping them.

    A field is copied once two of its last 16 arrays were kept, so a variable that lingers is not
    enough. With ``copies``, every field is.
    """

    def __init__(self, *, copies: bool) -> None:
        self._copies = copies
        self._kept: dict[str, int] = {}  # a bit for each of a field's recent arrays

    def note(self, name: str, *, kept: bool) -> None:
        self._kept[name] = (self._kept.get(name, 0) << 1 | kept) % (1 << _RECENT)

    def wants_copy(self, name: str) -> bool:
        return self._copies or self._kept.get(name, 0).bit_count() > 1


class Window:
    """A window shows an array of the pool's through ``pages``, which end with the same bytes.

    An array that is made of a window is the base of all its own views.
    """

    def __init__(self, shared: np.ndarray, pages: np.ndarray, *, is_reused: bool = True) -> None:
        self.shared, self.pages, self.is_reused = shared, pages, is_reused
        start = pages[-shared.nbytes :].ctypes.data
        self.__array_interface__ = shared.__array_interface__ | {"data": (start, False)}


class _Out(NamedTuple):
    """A large array that has been handed out. A copy has no mapping."""

    name: str
    array: weakref.ref[np.ndarray]
    mapping: Window | None


class Views:
    """Hands out the arrays of one stretch of shared memory, and takes them back."""

    def __init__(self, habits: Habits) -> None:
        self._habits = habits
        self._idle: dict[str, Window] = {}  # kept, since a new one's pages fault in slowly
        self.out: list[_Out] = []

    def hand_out(self, name: str, shared: np.ndarray, *, may_write: bool = True) -> np.ndarray:
        """Call this under ``lock``. Without ``may_write``, a write must not reach the memory."""
        if shared.nbytes <= SMALL_BYTES or not may_write:
            return shared.copy()
        copies = self._habits.wants_copy(name) or len(_private) >= MAX_PRIVATE
        mapping = None if copies else self._mapping(name, shared)
        array = shared.copy() if mapping is None else np.asarray(mapping)
        self.out.append(_Out(name, weakref.ref(array), mapping))
        return array

    def _mapping(self, name: str, shared: np.ndarray) -> Window | None:
        idle = self._idle.pop(name, None)
        if idle and (idle.shared is shared or _place(idle.shared) == _place(shared)):
            return idle
        pages = map_again(shared)
        return None if pages is None else Window(shared, pages)

    def are_held(self) -> bool:
        """Whether taking the arrays back now would cost a swap."""
        return any(x.mapping and x.array() is not None for x in self.out)

    def drop_unheld(self, taken: dict[str, Values]) -> None:
        """Remove the views that only ``taken`` holds: a copy can replace them unnoticed."""
        for name, handed, mapping in self.out:
            if mapping and name in taken:
                del taken[name]
                if (array := handed()) is not None:
                    taken[name] = array

    def take_back(self) -> None:
        """Call this under ``lock``, before the memory is written. It may be interrupted."""
        while self.out:
            name, handed, mapping = self.out[-1]
            held = handed() is not None
            if mapping and held:
                mapping.is_reused = False
                _private.add(mapping)
                make_private(mapping.pages)
            self.out.pop()
            self._habits.note(name, kept=held)
            if mapping and not mapping.is_reused:
                del mapping.shared  # so that the pool's memory can go before the array does
            elif mapping:
                self._idle[name] = mapping


def reused_behind(array: np.ndarray) -> np.ndarray | None:
    """Return the same bytes in memory that the pool uses again, if any. Call it under ``lock``."""
    window = array.base
    return window.shared if isinstance(window, Window) and window.is_reused else None


def _place(array: np.ndarray) -> tuple[int, tuple[int, ...], np.dtype]:
    return array.ctypes.data, array.shape, array.dtype
