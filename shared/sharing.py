"""Objects that exist to be shared between processes, and of which a pickle would be a mere copy."""

from __future__ import annotations

import mmap
import os
import sys
from typing import Any, NamedTuple

import numpy as np

_OF_MULTIPROCESSING = {
    f"multiprocessing.{name}" for name in ("queues", "synchronize", "sharedctypes", "connection")
}


def is_process_handle(value: object) -> bool:
    """A queue, pipe, lock or ``Value``. A manager's proxies are not: they travel well."""
    return any(kind.__module__ in _OF_MULTIPROCESSING for kind in type(value).__mro__)


def is_shared_memory(value: Any) -> bool:
    """Whether what one process writes into it is seen by another."""
    kind, torch = type(value), sys.modules.get("torch")
    if torch and issubclass(kind, (torch.Tensor, torch.UntypedStorage)):
        is_dense = getattr(value, "layout", torch.strided) is torch.strided
        return is_dense and value.device.type == "cpu" and bool(value.is_shared())
    while issubclass(type(value), (np.ndarray, memoryview)):
        if isinstance(value, np.memmap) and value.mode == "c":
            return False
        value = value.obj if isinstance(value, memoryview) else value.base
    if issubclass(type(value), mmap.mmap):
        with memoryview(value) as view:
            return not view.readonly
    is_ctypes = any(kind.__module__ == "_ctypes" for kind in type(value).__mro__)
    return is_ctypes and hasattr(value, "_wrapper")  # as RawValue and RawArray make them


class FileArray(NamedTuple):
    """This says where in its file a writable ``np.memmap``, or a view of one, lies."""

    path: str
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_memmap: bool

    @classmethod
    def of(cls, array: np.ndarray) -> FileArray | None:
        """Returns None for any other array, and if the file has no name."""
        whole = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if not (isinstance(whole, np.memmap) and is_shared_memory(whole) and array.size):
            return None
        if not (whole.filename and os.path.isfile(whole.filename)):
            return None
        offset = whole.offset + array.ctypes.data - whole.ctypes.data
        is_memmap = isinstance(array, np.memmap) and array.flags.c_contiguous
        return cls(str(whole.filename), offset, array.dtype, array.shape, array.strides, is_memmap)

    def within(self, file: np.memmap[Any, Any]) -> np.ndarray:
        """Returns the array, given all the bytes of its file."""
        array = np.ndarray(self.shape, self.dtype, file, self.offset, self.strides)
        if not self.is_memmap:
            return array
        return file[self.offset : self.offset + array.nbytes].view(self.dtype).reshape(self.shape)
