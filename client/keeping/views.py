"""Arrays of shared memory, handed out so that they never change under their holder.

A small array is copied. A large one is a view of a mapping of its own, and one weak reference
tells whether anything still holds it: a slice, a tensor, autograd or JAX. If so, private pages
take the place of the shared ones before those are written again.
"""

from __future__ import annotations

import threading
import weakref
from typing import NoReturn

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
        self.copies_all, self.copied = copies, set[str]()
        self.kept: dict[str, int] = {}  # a bit for each of a field's recent arrays, if any was

    def note(self, name: str, *, kept: bool) -> None:
        if recent := (self.kept.pop(name, 0) << 1 | kept) % (1 << _RECENT):
            self.kept[name] = recent
        (self.copied.add if recent.bit_count() > 1 else self.copied.discard)(name)


class Window:
    """A window shows an array of the pool's through ``pages``, which end with the same bytes.

    An array that is made of a window is the base of all its own views.
    """

    def __init__(self, shared: np.ndarray, pages: np.ndarray, *, is_reused: bool = True) -> None:
        self.shared, self.pages, self.is_reused = shared, pages, is_reused
        start = pages[-shared.nbytes :].ctypes.data
        self.__array_interface__ = shared.__array_interface__ | {"data": (start, False)}


# A large array that has been handed out, with its field's name. A copy has no window.
_Out = tuple[str, weakref.ref[np.ndarray], Window | None]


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
        window = None
        if name not in self._habits.copied and not self._habits.copies_all:
            window = self._idle.pop(name, None)
            if not window or (
                window.shared is not shared and _place(window.shared) != _place(shared)
            ):
                window = _window_on(shared)
        array = shared.copy() if window is None else np.asarray(window)
        self.out.append((name, weakref.ref(array), window))
        return array

    def are_held(self) -> bool:
        """Whether taking the arrays back now would cost a swap."""
        return any(window and handed() is not None for _, handed, window in self.out)

    def drop_unheld(self, taken: dict[str, Values]) -> None:
        """Remove the views that only ``taken`` holds: a copy can replace them unnoticed."""
        for name, handed, window in self.out:
            if window and name in taken:
                del taken[name]
                if (array := handed()) is not None:
                    taken[name] = array

    def take_back(self) -> None:
        """Call this under ``lock``, before the memory is written. It may be interrupted."""
        while self.out:
            name, handed, window = self.out[-1]
            held = handed() is not None
            if window and held:
                window.is_reused = False
                _private.add(window)
                make_private(window.pages)
            self.out.pop()
            if held or name in self._habits.kept:
                self._habits.note(name, kept=held)
            if window and not window.is_reused:
                del window.shared  # so that the pool's memory can go before the array does
            elif window:
                self._idle[name] = window


def reused_behind(array: np.ndarray) -> np.ndarray | None:
    """Return the same bytes in memory that the pool uses again, if any. Call it under ``lock``."""
    window = array.base
    return window.shared if isinstance(window, Window) and window.is_reused else None


def _window_on(shared: np.ndarray) -> Window | None:
    pages = map_again(shared) if len(_private) < MAX_PRIVATE else None
    return None if pages is None else Window(shared, pages)


def _place(array: np.ndarray) -> tuple[int, tuple[int, ...], np.dtype]:
    return array.ctypes.data, array.shape, array.dtype
