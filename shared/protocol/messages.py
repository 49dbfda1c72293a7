"""Every message on a socket. On the wire each is a msgpack map, whose "type" names its class."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct

from envloom.shared import errors
from envloom.shared.faults.panic import Alert, Cause, Panic
from envloom.shared.faults.status import Status
from envloom.shared.memory.control import Stage
from envloom.shared.protocol.stats import Stats


class Message(Struct, tag=str.lower, kw_only=True, omit_defaults=True):
    id: int | None = None  # a client's request has one, and its answer repeats it
    fds: list[int] = []


class Error(Message):
    kind: str
    message: str

    @classmethod
    def of(cls, error: errors.EnvloomError) -> Error:
        return cls(type(error).__name__, str(error))

    def exception(self) -> errors.EnvloomError:
        kinds = "ServerGone", "SpecMismatch", "StartError", "Refused", "Clash"
        return getattr(errors, self.kind if self.kind in kinds else "EnvloomError")(self.message)


# A client and the coordinator.


class Hello(Message):
    protocol: int
    role: Literal["learner", "watcher"] = "watcher"  # a learner leases workers
    num_envs: int | None = None
    spec_hash: int | None = None


class Welcome(Message):
    """``fds``: the control segment; for a learner also the rollouts' file, the buffers and its
    workers' bells, or else an async pool's counters.
    """

    name: str
    pid: int
    spec: bytes
    options: dict[str, Any]
    first_env_id: int
    workers: tuple[int, int]  # the lease's start and stop
    folder: str = ""  # an async pool's temporary one


class BeginLease(Message):
    """From a named server's learner, once its workers are idle. Its statistics count from here."""


class GetAlerts(Message): ...


class Alerts(Message):
    alerts: list[Alert]


class GetPanics(Message):
    since: int = 0


class Panics(Message):
    panics: list[Panic]
    total: int
    reports: bytes  # a pickle of those that are handed over, by the paths in their panics


class GetStats(Message): ...


class Snapshot(Message):
    stats: Stats


class Stop(Message): ...


class Release(Message): ...


class Done(Message): ...


class Ping(Message):
    """Its answer comes after every record that was logged before it."""


class Logged(Message):
    """Sent unasked to a private server's learner."""

    records: list[bytes]


# The coordinator and the template.


REHEARSER = -1


class Spawn(Message):
    """``fds``: the new worker's link. A worker may ask for a ``REHEARSER``, with a line to that."""

    worker: int


class Spawned(Message):
    """The template says ``Done`` once it has imported, and then answers each ``Spawn`` in turn."""

    pid: int


class Unforkable(Message):
    """Importing the env started threads, so this template ends."""


class Died(Message):
    pid: int  # of a worker or a standby
    code: int
    peak_memory: int = 0


# An async pool's learner and its coordinator. They use `Spawn`, `Panics` and `Stop` too.


class End(Message):
    """Asks for a worker to be killed, if it lives. The answer comes once it has gone."""

    worker: int


class Ended(Message):
    """Comes unasked when a worker has ended, with all that it started."""

    worker: int
    code: Status
    cause: Cause


# The coordinator and a worker.


class PendingFault(Struct, frozen=True):
    """A recorded fault that its row has yet to show. A new worker does not run that call again."""

    code: Status
    stage: Stage
    retire: bool = False
    command: int = 0
    row: bytes | None = None  # after a fault in reset: the row with its finished step
    step_infos: bytes = b""


class Recovery(Struct):
    """This is what came of a recovery plan."""

    lost: dict[int, str] = {}
    collateral: set[int] = set()
    restored: int = 0
    remarks: list[str] = []


class Assign(Message):
    """``fds``: the control segment, two bells, a file for its stack, its standby's socket and the
    file for rollouts.
    """

    generation: int


class Built(Message):
    spec: bytes


class Attach(Message):
    buffers: bytes  # a pickled `BufferPlan`, whose files are the `fds`
    plan: bytes  # for a worker that replaces one: a pickle, which holds a shared argument once


class Ready(Message):
    recovery: Recovery
    memory: int
    parent: int  # which it dies with; by the time this is read, it may have another


class Fault(Message):
    index: int
    code: Status
    stage: Stage
    cause: Cause


class PassedCap(Message):
    """The worker has passed ``memory_cap``, and is about to end."""

    traceback: str


class Recorded(Message):
    retire: bool


class Called(Message):
    command: int
    calls: bytes  # each env's index and `RecordedCall`: a pickle holds a shared argument once


class Constructed(Message):
    files: bytes  # a pickle of the size and time that constructors have left each with


class NoStandby(Message):
    reason: str | None  # None: it has one


class Recycling(Message):
    states: list[bytes]


class Paused(Message):
    """The worker takes no command until it is sent ``Done``, and meanwhile answers a ``Save``."""

    answers: bytes | None = None  # a pickle of each env's


class Save(Message):
    """Asks a paused worker for the states of all its envs."""


class Leave(Message): ...
