"""A batch's or a rollout's fields as torch tensors."""

import os
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np

from envloom.client.batch import Batch
from envloom.client.keeping.views import lock, reused_behind
from envloom.client.rollout import Rollout

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "torch is not installed. Run: pip install 'envloom[torch]'", name="torch"
    ) from error

_FIELDS = {
    kind: sorted(name for name, member in vars(kind).items() if isinstance(member, property))
    for kind in (Batch, Rollout)
}
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU
_pinned: set[int] = set()  # the addresses of the segments that have been offered to CUDA


class Tensors:
    """The fields of a batch or a rollout under the same names, each converted when first read.

    On the CPU a tensor shares its memory with the batch's array.
    """

    def __init__(self, batch: Batch | Rollout, device: str | int | torch.device) -> None:
        device = torch.device(device)
        if device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device: received {str(device)!r}, but this torch has no CUDA device")
        self._batch, self._device = batch, device
        self._converted: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in _FIELDS[type(self._batch)]:
            raise AttributeError(f"a batch has no field {name!r}")
        if name not in self._converted:
            self._converted[name] = self._convert(getattr(self._batch, name))
        return self._converted[name]

    def __dir__(self) -> list[str]:
        return list(_FIELDS[type(self._batch)])

    def __len__(self) -> int:
        return len(self._batch)

    def __repr__(self) -> str:
        return f"<Tensors on {self._device} of {self._batch!r}>"

    def _convert(self, value: Any) -> Any:
        if type(value) is dict:
            return {key: self._convert(part) for key, part in value.items()}
        if type(value) is tuple:
            return tuple(map(self._convert, value))
        if isinstance(value, Batch):
            return Tensors(value, self._device)
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
            return value
        if self._device.type == "cuda":
            with lock:
                if (reused := reused_behind(value)) is not None:
                    # The pool's own mapping is the one to pin, since its pages are never swapped.
                    # The copy is waited for, so that no later write can reach the tensor.
                    _pin(cast(np.ndarray, reused.base), self._device)
                    return torch.from_numpy(reused).to(self._device)
        return torch.from_numpy(value).to(self._device)


def _pin(memory: np.ndarray, device: torch.device) -> None:
    """Page-lock a segment, once, so that the GPU reads it by itself."""
    address = memory.ctypes.data
    if address in _pinned:
        return
    _pinned.add(address)
    index = torch.cuda.current_device() if device.index is None else device.index
    # A failure stays as its thread's last error, which torch would blame on its next kernel, and
    # offers no call to clear. So it is left to a thread that ends here.
    with ThreadPoolExecutor(1) as aside:
        failure = aside.submit(_register, index, address, memory.nbytes).result()
    if failure:
        message = f"CUDA could not pin the pool's memory (error {failure}), so copies are slower"
        warnings.warn(message, stacklevel=4)
    weakref.finalize(
        memory, _unpin, index, address, None if failure else os.getpid()
    ).atexit = False


def _register(index: int, address: int, size: int) -> int:
    # A new thread is on GPU 0, and would make a context there.
    torch.cuda.set_device(index)
    return int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))


def _unpin(index: int, address: int, registrar: int | None) -> None:
    _pinned.discard(address)
    if registrar == os.getpid():  # a fork, such as a data loader's, may not call CUDA
        with torch.cuda.device(index):
            torch.cuda.cudart().cudaHostUnregister(address)
