"""Casts that refuse to change a value, for actions going in and observations coming out."""

from typing import Any

import numpy as np


def exact_array(value: Any, dtype: np.dtype, shape: tuple[int, ...], what: str) -> np.ndarray:
    """``value``, fit to store as this dtype and shape. It may round floats and never broadcasts."""
    array = _as_numbers(value, dtype, what)
    if array.shape != shape:
        raise ValueError(f"{what}: expected shape {shape} but received {array.shape}")
    if array.dtype == dtype or (array.dtype.kind == dtype.kind and array.dtype < dtype):
        return array
    with np.errstate(all="ignore"):
        try:
            cast = array.astype(dtype)
        except OverflowError as error:
            raise ValueError(f"{what}: expected values that {dtype} can hold: {error}") from None
        if dtype.kind == "f":
            changed = np.isinf(cast)
            if changed.any():
                changed &= ~np.isinf(array.astype(np.float64))
        else:
            changed = cast != array
    if np.any(changed):
        culprit = array[changed].flat[0]
        raise ValueError(f"{what}: expected values that {dtype} can hold but received {culprit}")
    return cast


def _as_numbers(value: Any, dtype: np.dtype, what: str) -> np.ndarray:
    if hasattr(value, "detach"):  # a torch tensor, perhaps with a gradient or on a GPU
        is_bfloat = "bfloat" in str(value.dtype)  # which NumPy does not have
        value = (value.float() if is_bfloat else value).detach().cpu().numpy()
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{what}: expected a regular array: {error}") from None
    kind = array.dtype.kind
    if kind == "f" and dtype == np.uint64 and isinstance(value, (list, tuple)):
        # NumPy reads Python integers on both sides of 2**63 as floats, which rounds them.
        return np.asarray(value, dtype=object)
    if kind in "biuf" or (kind == "O" and all(isinstance(x, (int, float)) for x in array.flat)):
        return array
    raise TypeError(f"{what}: expected numbers but received {value!r:.80}")


def one_number(reward: Any) -> Any:
    """An array of one entry as that entry, and anything else as it is."""
    return reward.item() if isinstance(reward, np.ndarray) and reward.size == 1 else reward
