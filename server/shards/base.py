"""What every shard kind has: its rows, its journal, and its line to the coordinator."""

from __future__ import annotations

import abc
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from envloom.server.coordinator.blame import PendingFault
from envloom.server.instances.builder import Builder
from envloom.server.slots.derived_fields import finishers
from envloom.server.slots.journal import Journal
from envloom.server.slots.rows import Rows
from envloom.server.tracebacks import Cause, cause_of_exception, format_exception
from envloom.shared.errors import EnvloomError, SpecMismatch
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.faults.status import Status
from envloom.shared.fingerprints import episode_seed
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import IDLE_MARK, Call, Reply, Stage, Start
from envloom.shared.memory.info_codec import InfoEncoder, Infos
from envloom.shared.memory.layout import Total
from envloom.shared.memory.mailbox import Mailboxes, dumps
from envloom.shared.options import Options
from envloom.shared.spaces.spec import Spec

_STEPS, _COMMANDS = int(Total.STEPS), int(Total.COMMANDS)
MAX_REWARD = 3.4028234e38  # float32's
FORBIDDEN = "the mask forbids this action, or it is out of range"


@dataclass(frozen=True)
class ShardContext:
    builder: Builder
    options: Options
    worker: int
    envs: range  # within this server
    first_env_id: int
    same_bounds: bool
    marker: memoryview  # one word, set around every call into an env
    beat: memoryview  # one word, raised to show progress under an unchanged marker
    report: Callable[[int, Status, Stage, Cause], bool]  # waits; True if the env must retire


@dataclass(frozen=True)
class RecoveryPlan:
    """What a worker that replaces another is told."""

    verdicts: dict[int, PendingFault]
    abandoned: set[int]
    notes: dict[int, list[RecordedCall]]


class Shard(abc.ABC):
    def __init__(self, job: ShardContext) -> None:
        self.job = job
        self.marker = job.marker
        self.size = len(job.envs)
        self._pid = os.getpid()
        self._step_encoder, self._reset_encoder = InfoEncoder(), InfoEncoder()

    @abc.abstractmethod
    def start(self) -> Spec:
        """Build the envs of a new pool."""

    def attach(self, buffers: Buffers) -> None:
        self.layout = buffers.layout
        self.options = buffers.layout.options
        self.found = buffers["found"]
        self.slots = Rows.pair(buffers, self.job.worker)
        self.journal = Journal(buffers, self.job.worker)
        self.finishers = finishers(self.layout, self.found)
        self.actions: list[Any] = buffers.actions(self.job.envs)
        self._entries, self._fingerprints = self.journal.entries, self.options.fingerprint_every
        self._recording = {x: self.journal.recording(self.actions, x.obs) for x in self.slots}

    @abc.abstractmethod
    def recover(self, rows: Rows, briefing: RecoveryPlan) -> dict[int, str]:
        """Build the envs again and restore them to ``rows``. Return the lost ones, with why."""

    @abc.abstractmethod
    def step(self, before: Rows, out: Rows) -> None: ...

    @abc.abstractmethod
    def reset(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        """Begin new episodes for some envs. ``out`` already repeats ``before``."""

    @abc.abstractmethod
    def call(
        self, rows: Rows, calls: dict[int, Call], command: int
    ) -> tuple[list[Reply], list[tuple[int, RecordedCall]]]:
        """A reply for each call, and the notes for the journal."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def open_step(self, before: Rows, out: Rows) -> None:
        """Journal the step, carry over what it keeps, and clear what it only sometimes sets."""
        for target, source in out.opening:
            target[:] = source
        if before.reseeded:
            out.copy_seeds(before)
        out.reseeded, out.is_step = False, True
        totals = out.totals
        entry = int(totals[_STEPS]) % self._entries
        totals[_STEPS] += 1
        totals[_COMMANDS] += 1
        copies, dots = self._recording[before]
        for ring, column in copies:
            ring[entry] = column
        for dot, weights, ring in dots:
            dot(weights, ring[entry])
        if self._fingerprints:
            out.clear_fingerprints()

    def env_id(self, i: int) -> int:
        return self.job.first_env_id + self.job.envs.start + i

    def own_seed(self, out: Rows, i: int, index: int) -> int:
        """The seed of an episode that does not go on from the env's random stream."""
        base, origin = out.fields["seed_origin"][i].tolist()
        return episode_seed(base, self.env_id(i), index - origin)

    def check_spec(self, i: int, spec: Spec, expected: Spec, expected_name: str) -> None:
        bounds = self.job.same_bounds
        if spec.identity(bounds=bounds) != expected.identity(bounds=bounds):
            raise different_spaces(f"env {self.env_id(i)}", spec, expected_name, expected)

    def report(self, i: int, code: Status, stage: Stage, error: BaseException) -> bool:
        """Have the fault recorded. True if the env must retire."""
        if os.getpid() != self._pid:  # a child that the env forked has unwound into our loop
            os._exit(error.code if isinstance(error, SystemExit) and type(error.code) is int else 1)
        self.marker[0] = stage.mark(i)  # its __str__ is the env's code too
        cause = cause_of_exception(error)
        self.marker[0] = IDLE_MARK
        retire = self.job.report(i, code, stage, cause)
        self.job.beat[0] += 1
        return retire

    def put_infos(self, box: Mailboxes, infos: Infos, *, of_reset: bool) -> dict[int, Exception]:
        """Send what can be sent, and return what was wrong with the rest."""
        encode = (self._reset_encoder if of_reset else self._step_encoder).encode
        try:
            box[0] = encode(infos)
            return {}
        except Exception as error:
            problems = {i: p for i, info in infos.items() if (p := _unsendable(info))}
            problems = problems or dict.fromkeys(infos, _too_large(error))
        box[0] = encode({i: info for i, info in infos.items() if i not in problems})
        return problems


def different_spaces(name: str, spec: Spec, other_name: str, other: Spec) -> SpecMismatch:
    return SpecMismatch(
        f"the envs of a pool must have the same spaces, but {name} has {spec.summary()} and "
        f"{other_name} has {other.summary()}"
    )


def step_status(error: BaseException) -> Status:
    return Status.INVARIANT_VIOLATION if isinstance(error, AssertionError) else Status.PANIC


def reply_to(call: Call, invoke: Callable[[Call], Any]) -> tuple[Reply, bool, Any]:
    """The reply, whether the env did what was asked, and what it returned."""
    try:
        result = invoke(call)
    except BaseException as error:
        return failed_reply(error), False, None
    try:
        return Reply(True, dumps(result), ""), True, result
    except Exception as error:
        problem = TypeError(f"the value of {call.name!r} cannot be pickled: {error}")
        return failed_reply(problem), True, result


def failed_reply(error: BaseException) -> Reply:
    exception = cause_of_exception(error).exception if isinstance(error, Exception) else None
    return Reply(False, exception, format_exception(error))


def died_in_call(call: Call, verdict: PendingFault) -> Reply:
    return failed_reply(
        EnvloomError(
            f"{Status(verdict.code).name} in {call.name!r}: the env was lost; see panics()"
        )
    )


def _unsendable(info: dict[Any, Any]) -> Exception | None:
    for key, value in info.items():
        try:
            dumps((key, value))
        except Exception as error:
            return TypeError(f"info[{key!r}] cannot be pickled ({error}); infos=False drops infos")
    return None


def _too_large(error: Exception) -> Exception:
    return ValueError(f"this shard's infos cannot be sent: {error}")
