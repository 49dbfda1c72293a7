"""Pickles what a call returns. ``EzPickle`` would turn a live env into a newly built one."""

import pickle
import sys
from typing import Any

from gymnasium.utils import EzPickle

from envloom.server.capture import Capturer, load_state
from envloom.shared.errors import StateError
from envloom.shared.pickling import by_name, by_value
from envloom.shared.state.env_state import EnvState


def _true_copy(value: Any) -> Any:
    if not isinstance(value, EzPickle):
        return NotImplemented
    state = Capturer(value).capture(limit=sys.maxsize)
    for omission in state.losses():
        raise StateError(
            f"a copy of this {type(value).__name__} would be a newly built one, since {omission}. "
            "Ask for single attributes, or use get_state()."
        )
    return _rebuild, (type(value), value.__getstate__(), state)


def _rebuild(kind: type[EzPickle], arguments: dict[str, Any], state: EnvState) -> EzPickle:
    value = kind.__new__(kind)
    value.__setstate__(arguments)
    load_state(value, state)
    return value


def dumps_result(result: object) -> bytes:
    try:
        return by_name(result, reduce=_true_copy)
    except (pickle.PicklingError, AttributeError, TypeError):
        return by_value(result, reduce=_true_copy)
