"""The errors that envloom raises. A wrong argument is a plain ValueError or TypeError."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from envloom.shared.faults.panic import Panic

# The cures that several errors share.
RESUME = "Mend the cause, make a new pool, and load your last checkpoint."
ROOM_TO_FORK = "Free some memory, raise `ulimit -u`, or start fewer processes."


class EnvloomError(Exception):
    """The base of envloom's own errors."""


class _FaultError(EnvloomError):
    def __init__(self, message: str, panic: Panic) -> None:
        super().__init__(message)
        self.panic = panic
        self.batch: Any = None  # a Batch, which this layer cannot name
        self.rollout: Any = None  # if the fault was in one

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.args[0], self.panic)


class EnvPanic(_FaultError):
    """An env faulted under ``on_fault="raise"``. The pool stays usable.

    ``panic`` is the fault's record, ``batch`` is what the call would have returned, and
    ``__cause__`` is the env's own exception where it could be pickled. A rollout runs to its end
    first, and is in ``rollout``.
    """


class FaultBudgetError(_FaultError):
    """One env faulted more than ``fault_budget`` times in a row, and is retired until a reset.

    Or, under an adapter, faults end more than one episode in a hundred, and neither
    ``fault_reward`` nor ``fault_budget`` was given.

    It has ``panic``, ``batch`` and ``__cause__`` as :class:`EnvPanic` does.
    """


class ServerGone(EnvloomError, ConnectionError):
    """The server has stopped or died, or none runs under that name."""


class SpecMismatch(EnvloomError, ValueError):
    """Two sides, or two envs of one pool, disagree on the protocol or the spaces."""


class StaleBatch(EnvloomError):
    """A batch or a rollout was not kept, because the closing of its lease was cut short."""


class StateError(EnvloomError):
    """A state cannot be taken or read, or does not fit. The pool is unchanged."""


class StartError(EnvloomError, RuntimeError):
    """The pool could not start."""


class Refused(EnvloomError, ValueError):
    """The server turned down an env, an option or a request."""


class Clash(Refused):
    """Envs cannot share a process. A server that may do so starts again with ``isolate=True``."""


class UsageError(EnvloomError, RuntimeError):
    """A call came at the wrong time, such as a step before a reset."""


class RemoteTraceback(Exception):
    """Carries a worker's traceback as the cause of an error raised in the learner."""
