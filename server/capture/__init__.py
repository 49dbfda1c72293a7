"""A capture turns all that an env's layers hold into bytes that load into another such env.

``survey`` notes what the constructors made, ``capturer`` pickles the layers against those notes,
and ``loader`` puts the result back. A capture cannot tell whether it is whole, since it sees no
module's globals, no class's attributes and nothing behind a handle.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from envloom.server.capture import loader
from envloom.server.capture.capturer import Capturer
from envloom.server.capture.loader import layers_of
from envloom.server.capture.survey import Survey
from envloom.shared.errors import StateError
from envloom.shared.state.env_state import EnvState

__all__ = ["Capturer", "layers_of", "load_state", "plan_load"]


def plan_load(env: Any, state: EnvState) -> Callable[[], None]:
    """Checks that the state fits, changes nothing, and returns the call that loads it.

    A used env should have had its ``Capturer`` since it was built: that knows which of the
    constructor's values and functions to go back to.
    """
    survey = Survey.of(env)
    notes = (survey.built, survey.defaults, survey.natives) if survey else ({}, {}, {})
    try:
        return loader.plan(env, state.layers, state.data, state.has_core, state.changes_only, notes)
    except loader.Misfit as error:
        raise StateError(str(error)) from error
    except Exception as error:  # unpickling raises any type
        raise StateError(f"the state cannot be loaded: {error!r:.300}") from error


def load_state(env: Any, state: EnvState) -> None:
    plan_load(env, state)()
