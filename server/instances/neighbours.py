"""What the envs of one process would silently share: an object, a variable or a library."""

import contextlib
import logging
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from envloom.shared.errors import Clash, Refused
from envloom.shared.text import one_line

logger = logging.getLogger("envloom.worker")
_CURE = "give each env a process of its own, with isolate=True"
_ONE_PER_PROCESS = ("libsumo",)  # the libraries that hold one simulation in a process


class Neighbours:
    def __init__(self) -> None:
        self._cores: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._owners: dict[int, int] = {}  # by the id of a core
        self._variables: dict[str, str] = {}  # as the latest constructor left them
        self._changed: set[str] = set()  # those to which two constructors gave different values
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

    @contextlib.contextmanager
    def minding_clashes(self, only_warn: bool) -> Iterator[None]:
        """Goes around an env's first build, and raises ``Clash`` if it cannot have neighbours."""
        self.warn_of_clashes(refuse=not only_warn)  # those of the imports, before any constructor
        yield
        before, self._variables = self._variables, dict(os.environ)
        self._changed |= {k for k, x in before.items() if self._variables.get(k, x) != x}
        self.warn_of_clashes(refuse=not only_warn)

    def warn_of_clashes(self, *, refuse: bool = False) -> None:
        """Tells of each once. A warning is for envs that can no longer be parted."""
        libraries = [x for x in _ONE_PER_PROCESS if x in sys.modules]
        for cause in [f"{name} holds one simulation per process" for name in libraries] + [
            f"the envs set the environment variable {one_line(name)} to different values"
            for name in sorted(self._changed)
        ]:
            clash = f"{cause}. So that they do not disturb each other, {_CURE}"
            if refuse:
                raise Clash(clash)
            if clash not in self._warned:
                self._warned.add(clash)
                logger.warning("%s", clash)
