"""A batch's fields as torch tensors."""

import warnings
import weakref
from typing import Any

import numpy as np

from envloom.client.batch import Batch, frame_of
from envloom.client.frames import SlotFrame

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "torch is not installed. Run: pip install 'envloom[torch]'", name="torch"
    ) from error

_FIELDS = sorted(name for name, member in vars(Batch).items() if isinstance(member, property))
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU
_pinned: set[int] = set()  # the addresses of the segments that have been offered to CUDA


class Tensors:
    """The fields of a :class:`Batch` under the same names, each converted when first read.

    On the CPU a tensor shares the batch's memory and is overwritten with it. On another device
    it is the caller's own. Either way, read the fields before the batch goes stale.
    """

    def __init__(self, batch: Batch, device: str | int | torch.device) -> None:
        device = torch.device(device)
        if device.type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device: received {str(device)!r}, but this torch has no CUDA device")
        len(batch)  # a stale batch is refused here, and not at the first field
        self._batch, self._device = batch, device
        self._converted: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:
            raise AttributeError(f"a batch has no field {name!r}")
        value = getattr(self._batch, name)  # each time, so that a stale batch says so
        if name not in self._converted:
            self._converted[name] = self._convert(value)
        return self._converted[name]

    def __dir__(self) -> list[str]:
        return list(_FIELDS)

    def __len__(self) -> int:
        return len(self._batch)

    def __repr__(self) -> str:
        return f"<Tensors on {self._device} of {self._batch!r}>"

    def _convert(self, value: Any) -> Any:
        if type(value) is dict:
            return {key: self._convert(part) for key, part in value.items()}
        if type(value) is tuple:
            return tuple(map(self._convert, value))
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf":
            return value
        # torch has no read-only tensors, and a worker's next step builds on these small fields.
        tensor = torch.from_numpy(value if value.flags.writeable else value.copy())
        frame = frame_of(self._batch)
        if self._device.type != "cuda" or not isinstance(frame, SlotFrame):
            return tensor.to(self._device)
        _pin(frame.buffers["memory"])
        on_device = tensor.to(self._device, non_blocking=True)
        copied = torch.cuda.current_stream(self._device).record_event()
        frame.fences.append(copied.synchronize)
        return on_device


def _pin(memory: np.ndarray) -> None:
    """Page-lock a segment, once, so that the GPU reads it by itself."""
    address = memory.ctypes.data
    if address in _pinned:
        return
    _pinned.add(address)
    failure = int(torch.cuda.cudart().cudaHostRegister(address, memory.nbytes, _PORTABLE))
    if failure:
        message = f"CUDA could not pin the pool's memory (error {failure}), so copies will block"
        warnings.warn(message, stacklevel=4)
    weakref.finalize(memory, _unpin, address, not failure).atexit = False


def _unpin(address: int, registered: bool) -> None:
    _pinned.discard(address)
    if registered:
        torch.cuda.cudart().cudaHostUnregister(address)
