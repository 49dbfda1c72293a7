"""A panic: the record of one fault."""

import dataclasses
import shlex
import time
from dataclasses import dataclass
from pathlib import Path
from signal import Signals
from typing import Any

from envloom.shared.faults.status import Status
from envloom.shared.fingerprints import hash_bytes, panic_fingerprint
from envloom.shared.text import one_line, printable

NO_ENV = 0xFFFF_FFFF
MAX_SIGNATURES = 1000
SIGNALS = {each.value: each for each in Signals}


@dataclass(frozen=True)
class Cause:
    """What went wrong, before it is known in which episode."""

    message: str
    traceback: str
    identity: list[str]  # what goes into the signature
    signal: int | None = None
    exception: bytes | None = None  # pickled, for the learner to raise again

    def signature(self, code: int) -> str:
        text = "\n".join([str(int(code)), *self.identity])
        return f"{hash_bytes(text.encode(errors='replace')):016x}"


@dataclass(frozen=True)
class Panic:
    """The record of one fault.

    Attributes:
        env_id: The env at fault. 4294967295 if a worker died while it ran no env's code;
            ``decision_id`` then counts such deaths.
        episode_index: The episode that the fault ended, or that failed to begin.
        episode_seed: That episode's ``batch.episode_seed``.
        decision_id: The row's value before the step that failed.
        code: The row's status.
        signature: The same for every occurrence of one bug.
        message: The exception, or how the process ended. It is the env's own text, unescaped.
        traceback: The Python stack, for a crash or a hang too.
        signal: The signal that ended or stopped the worker, if one did.
        last_action: The action of the step that failed, as plain lists and numbers.
        report_path: The file for ``envloom replay``; None if none was written.
        stage: What the worker was doing: step, reset, call, build, restore, capture, close
            or idle.
        time: Seconds since the epoch.
    """

    env_id: int
    episode_index: int
    episode_seed: int
    decision_id: int
    code: Status
    signature: str
    message: str
    traceback: str = dataclasses.field(repr=False)
    signal: int | None
    last_action: Any
    report_path: Path | None
    stage: str
    time: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "signal", self.signal and SIGNALS.get(self.signal, self.signal))

    @property
    def fingerprint(self) -> int:
        """Names this one occurrence: ``panic_fingerprint`` of the first five fields."""
        return panic_fingerprint(
            self.env_id, self.episode_index, self.episode_seed, self.decision_id, self.code
        )

    def __str__(self) -> str:
        if self.env_id == NO_ENV:
            return f"{self.code.name} with no env to blame: {one_line(self.message)}"
        return (
            f"{self.code.name} in {self.stage} of env {self.env_id} (episode {self.episode_index}, "
            f"seed {self.episode_seed}, decision {self.decision_id}): {one_line(self.message)}"
        )


def new_panic(
    place: tuple[int, int, int, int], code: Status, stage: str, cause: Cause, action: Any = None
) -> Panic:
    """Returns that of a fault which has just happened. ``place`` has its first four fields."""
    details = cause.signature(code), cause.message, cause.traceback, cause.signal
    return Panic(*place, code, *details, action, None, stage, time.time())


@dataclass
class Alert:
    """A panic or a warning, for the learner to log or raise."""

    panic: Panic | None = None
    exception: bytes | None = None  # the env's own, pickled
    streak: int = 0  # given when the panic is the one that spends its env's budget
    warning: str = ""


def replay_command(panic: Panic) -> str | None:
    if panic.report_path is None or panic.stage not in ("step", "reset"):
        return None
    return printable(f"envloom replay {shlex.quote(str(panic.report_path))}")


def explain(panic: Panic) -> str:
    """The panic with its stack and its replay command, safe to print."""
    command = replay_command(panic)
    parts = [str(panic), printable(panic.traceback.rstrip()), command and f"Replay it: {command}"]
    return "\n".join(part for part in parts if part)


def is_round(count: int) -> bool:
    """1, 10, 100, ...: when a repeated trouble is logged again."""
    return str(count).rstrip("0") == "1"


def panic_to_plain(panic: Panic) -> dict[str, object]:
    return {
        **vars(panic),
        "code": int(panic.code),
        "signal": None if panic.signal is None else int(panic.signal),
        "report_path": None if panic.report_path is None else str(panic.report_path),
        "fingerprint": panic.fingerprint,
    }


def panic_from_plain(plain: dict[str, Any]) -> Panic:
    values = {field.name: plain[field.name] for field in dataclasses.fields(Panic)}
    values["code"] = Status(values["code"])
    values["report_path"] = values["report_path"] and Path(values["report_path"])
    return Panic(**values)
