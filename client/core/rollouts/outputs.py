"""What a policy returns: actions, or actions and extras, as arrays or as tensors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces


class WithExtras(NamedTuple):
    """A result that is known to be a pair, and no action of two parts."""

    actions: Any
    extras: Mapping[Any, Any]


def actions_and_extras(space: Space, result: Any) -> tuple[Any, dict[str, np.ndarray]]:
    if type(result) is np.ndarray:
        return result, {}
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    if not is_pair or (type(result) is not WithExtras and _is_an_action(space, result[1])):
        return without_tensors(result), {}
    if not all(isinstance(name, str) for name in result[1]):
        raise TypeError(f"extras: expected strings as names but received {list(result[1])!r:.80}")
    extras = {name: np.asarray(without_tensors(x)) for name, x in result[1].items()}
    return without_tensors(result[0]), extras


def _is_an_action(space: Space, second: Mapping[Any, Any]) -> bool:
    """The second part of a pair may belong to the action space."""
    last = space[1] if isinstance(space, spaces.Tuple) and len(space) == 2 else None
    return isinstance(last, spaces.Dict) and set(last) == set(second)


def without_tensors(value: Any) -> Any:
    if type(value) is dict:
        return {key: without_tensors(part) for key, part in value.items()}
    if type(value) is tuple:
        return tuple(map(without_tensors, value))
    return value.numpy(force=True) if hasattr(value, "detach") else value
