"""A vector env's info travels as the arrays that it is. It is split by env only when it is read.

In such an info, each key has an entry for every env, and ``_key`` says which envs really have it.
"""

import operator
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from envloom.shared.memory.mailbox import dumps

Info = Mapping[Any, Any]

MARK = b"\xff\xff\xff\xff"  # how the message begins, and no table's head is that long
_CODES = {np.dtype(code): code for code in "?bBhHiIlLefd"}
_OF_THE_ENDING = {"final_obs", "final_info", "_final_obs", "_final_info"}


def encode_vector_infos(*parts: tuple[Info, np.ndarray]) -> bytes:
    """Packs infos, each with a mask of the envs that it is wanted for."""
    packed = []
    for info, wanted in parts:
        marks = wanted.tobytes()
        if count := marks.count(1):
            is_cut = 2 * count < len(marks)
            if own := _entries(info, len(marks), wanted.nonzero()[0] if is_cut else None):
                packed.append((own, marks, is_cut))
    try:
        return MARK + dumps(packed) if packed else b""
    except Exception as error:
        raise TypeError(f"the info cannot be pickled ({error}); infos=False drops infos") from None


def _entries(info: Info, size: int, only: np.ndarray | None) -> Info:
    """Returns all its entries, or ``only`` some. Any other value is every env's.

    An array of numbers becomes a tuple, which is pickled in a fifth of the time.
    """
    found: dict[Any, Any] = {}
    for key, values in info.items():
        if key in _OF_THE_ENDING:
            continue
        if isinstance(values, dict):
            found[key] = _entries(values, size, only)
        elif isinstance(values, np.ndarray) and values.shape[:1] == (size,):
            found[key] = values = values if only is None else values[only]
            if type(values) is np.ndarray and (code := _CODES.get(values.dtype)):
                found[key] = values.shape, code, values.tobytes()
        elif isinstance(values, (str, bytes)) or operator.length_hint(values) != size:
            found[key] = [values] * (size if only is None else len(only))
        else:
            found[key] = list(values) if only is None else [values[i] for i in only.tolist()]
    return found


def _unpacked(packed: Any, only: np.ndarray | None) -> Any:
    if type(packed) is dict:
        return {key: _unpacked(values, only) for key, values in packed.items()}
    if type(packed) is tuple:
        shape, code, data = packed
        packed = np.ndarray(shape, code, bytearray(data))
    if only is None:
        return packed
    return [packed[i] for i in only.tolist()] if type(packed) is list else packed[only]


def decode_parts(data: bytes) -> Iterator[tuple[Info, np.ndarray]]:
    """Yields each info with entries for just the envs that it was wanted for, and those envs."""
    for info, wanted, is_cut in pickle.loads(memoryview(data)[len(MARK) :]):
        envs = np.frombuffer(wanted, bool).nonzero()[0]
        yield _unpacked(info, None if is_cut or len(envs) == len(wanted) else envs), envs


def is_mask(key: object, info: Info) -> bool:
    return isinstance(key, str) and key.startswith("_") and key[1:] in info


def split_infos(info: Info) -> dict[int, dict[Any, Any]]:
    """Returns a dict for each entry that has any key."""
    infos: dict[int, dict[Any, Any]] = {}
    for key, values in info.items():
        if is_mask(key, info):
            continue
        nested, mask = isinstance(values, dict), info.get(f"_{key}")
        values = split_infos(values) if nested else values
        given = values if nested else range(len(values))
        for i in given if mask is None else np.flatnonzero(mask).tolist():
            infos.setdefault(i, {})[key] = values.get(i, {}) if nested else values[i]
    return infos
