"""Objects that exist to be shared between processes, and of which a pickle would be a mere copy."""

import mmap
import sys
from typing import Any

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


def mapped_file(value: Any) -> str | None:
    """The file of the ``np.memmap`` that an array is, or is a view of."""
    while isinstance(value, np.ndarray):
        if isinstance(value, np.memmap) and value.filename:
            return str(value.filename)
        value = value.base
    return None
