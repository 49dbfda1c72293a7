"""Turns an action into the plain values that ``Panic.last_action`` and a replay show."""

import math
import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium import Space

from envloom.shared.spaces.leaves import assemble
from envloom.shared.text import clip

_MOST = 4096  # characters of a text, or numbers of an array
_UNSHOWN = "(cannot be shown)"


def shown_action(action: Any) -> Any:
    """Returns one that has no space: a small integer as it is, and anything else as a text."""
    is_plain = action is None or (type(action) in (int, bool) and abs(action) < 1 << 63)
    return action if is_plain else _text(action, _MOST)


def shown_leaves(space: Space, leaves: Iterable[np.ndarray | bytes], most: int = _MOST) -> Any:
    """Returns one that is stored as an array or a pickle for each leaf, as JSON can hold it."""
    return _for_json(assemble(space, (_leaf(leaf, most) for leaf in leaves)))


def _text(value: Any, most: int) -> str:
    try:
        return clip(str(value) if isinstance(value, str) else repr(value), most)
    except Exception:
        return _UNSHOWN


def _leaf(leaf: np.ndarray | bytes, most: int) -> Any:
    if not isinstance(leaf, bytes):
        return leaf.tolist() if leaf.size <= most else f"(an array of shape {leaf.shape})"
    try:
        return _text(pickle.loads(leaf), most)
    except Exception:
        return _UNSHOWN


def _for_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _for_json(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return [_for_json(part) for part in value]
    if isinstance(value, np.floating):  # a long double
        value = float(value)
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
