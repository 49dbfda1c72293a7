"""Pickles what a call returns. ``EzPickle`` would turn a live env into a newly built one."""

import io
import pickle
import sys
from typing import Any

from gymnasium.utils import EzPickle

from envloom.server.capture import Capturer, load_state
from envloom.shared.errors import StateError
from envloom.shared.pickling import ScriptPickler
from envloom.shared.state.env_state import EnvState


def _true_copy(value: EzPickle) -> tuple[Any, ...]:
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


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return _true_copy(value) if isinstance(value, EzPickle) else NotImplemented


class _ByValuePickler(ScriptPickler):
    def reducer_override(self, value: Any) -> Any:
        return _true_copy(value) if isinstance(value, EzPickle) else super().reducer_override(value)


def dumps_result(result: object) -> bytes:
    try:
        _Pickler(file := io.BytesIO(), 5).dump(result)
    except (pickle.PicklingError, AttributeError, TypeError):
        _ByValuePickler(file := io.BytesIO()).dump(result)
    return file.getvalue()
