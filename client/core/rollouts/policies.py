"""A policy on its way to the workers: its tensors apart, so that only they need travel again."""

from __future__ import annotations

import io
import pickle
import sys
from typing import Any

import numpy as np

from envloom.client.core.rollouts.arrays import PackedPolicy
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.pickling import ScriptPickler


class _Pickler(ScriptPickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.weights: list[np.ndarray] = []

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        is_tensor = torch and type(value) in (torch.Tensor, torch.nn.Parameter)
        if not (torch and is_tensor and value.layout == torch.strided and not value.is_quantized):
            return super().reducer_override(value)
        self.weights.append(_bytes_of(value.detach().cpu().contiguous()))
        is_parameter = type(value) is torch.nn.Parameter
        return _blank, (tuple(value.shape), value.dtype, is_parameter, value.requires_grad)


def _bytes_of(tensor: Any) -> np.ndarray:
    uint8 = sys.modules["torch"].uint8
    return tensor.reshape(-1).view(uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)


def pack(policy: object) -> PackedPolicy:
    """It is pickled at each call, so that a changed attribute or closure is never missed."""
    pickler = _Pickler(file := io.BytesIO())
    try:
        pickler.dump(policy)
    except Exception as error:
        raise TypeError(f"policy: {policy!r:.80} cannot be sent to the workers: {error}") from error
    return PackedPolicy(hash_bytes(file.getvalue()), file.getvalue(), pickler.weights)


def _blank(shape: tuple[int, ...], dtype: Any, is_parameter: bool, requires_grad: bool) -> Any:
    torch = sys.modules["torch"]  # which the dtype has imported
    tensor = torch.empty(shape, dtype=dtype)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor


class LoadedPolicy(pickle.Unpickler):
    """In a worker. Its tensors are its own, since a policy may write to them."""

    def __init__(self, key: int, structure: np.ndarray, weights: np.ndarray) -> None:
        super().__init__(io.BytesIO(structure.data))
        self.key, self._weights, self._tensors = key, weights, list[np.ndarray]()
        self._taken = 0
        self.function = self.load()

    def find_class(self, module: str, name: str) -> Any:
        is_blank = (module, name) == (__name__, _blank.__name__)
        return self._tensor if is_blank else super().find_class(module, name)

    def _tensor(self, *description: Any) -> Any:
        """Filled at once, for a ``__setstate__`` that reads it."""
        self._tensors.append(own := _bytes_of((tensor := _blank(*description)).detach()))
        own[:] = self._weights[self._taken : self._taken + len(own)]
        self._taken += len(own)
        return tensor

    def update(self, weights: np.ndarray) -> None:
        start = 0
        for own in self._tensors:
            own[:] = weights[start : (start := start + len(own))]
