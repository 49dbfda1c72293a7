"""What the envs of one process would silently share: an env object, or an environment variable."""

import contextlib
import logging
import os
import weakref
from typing import Any

from envloom.shared.errors import Refused
from envloom.shared.text import one_line

logger = logging.getLogger("envloom.worker")
_CURE = "give each env a process of its own, with num_workers=num_envs"


class Neighbours:
    def __init__(self) -> None:
        self._cores: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._owners: dict[int, int] = {}  # by the id of a core
        self._built: set[int] = set()
        self._variables: dict[str, str] = {}  # as the latest constructor left them
        self._warned: set[str] = set()

    def admit(self, index: int, env: Any) -> None:
        """Call it with each env that has just been built."""
        core = getattr(env, "unwrapped", env)
        if id(core) in self._cores and self._owners[id(core)] != index:
            raise Refused(
                f"two rows would step one {type(core).__name__} object. Make a new env in each "
                f"call of the callable, or {_CURE}."
            )
        with contextlib.suppress(TypeError):  # what takes no weak reference is refused later
            self._cores[id(core)], self._owners[id(core)] = core, index
        if index not in self._built:
            self._built.add(index)
            self._compare_variables()

    def _compare_variables(self) -> None:
        before, self._variables = self._variables, dict(os.environ)
        for name, _ in before.items() - self._variables.items():
            if name in self._variables and name not in self._warned:
                self._warned.add(name)
                logger.warning(
                    "the envs of one worker set the environment variable %s to different values, "
                    "and all of them now see the last. Pass the value as an argument, or %s.",
                    one_line(name),
                    _CURE,
                )
