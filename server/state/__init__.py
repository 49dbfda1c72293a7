"""Captured state: all that an env's layers hold, as bytes that load into another such env.

``survey`` notes what the constructors made, ``capture`` pickles the layers against those notes,
and ``loader`` puts the result back. Modules' globals and classes' attributes are not captured.
"""

from __future__ import annotations

from typing import Any

from envloom.server.state import loader
from envloom.server.state.capture import Capturer
from envloom.server.state.loader import layers_of
from envloom.server.state.renewal import close_core, renew_core
from envloom.server.state.survey import Survey
from envloom.shared.env_state import EnvState, StateError

__all__ = [
    "Capturer",
    "EnvState",
    "StateError",
    "close_core",
    "layers_of",
    "load_state",
    "renew_core",
]


def load_state(env: Any, state: EnvState, *, core: bool = True) -> None:
    """Load in place. Without ``core``, only wrappers' attributes and layers' own snapshots.

    A used env should have had its ``Capturer`` since it was built: that knows which of the
    constructor's values and functions to go back to.
    """
    survey = Survey.of(env)
    built, defaults = (survey.built, survey.defaults) if survey else (None, None)
    try:
        loader.load(env, state.names, state.data, core, built, defaults, state.changes_only)
    except loader.Misfit as error:
        raise StateError(str(error)) from error
