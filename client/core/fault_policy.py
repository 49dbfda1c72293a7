"""Telling the learner of faults: a warning per signature, counts after that, and errors."""

import contextlib
import logging
import pickle
from collections import Counter
from collections.abc import Iterator

from envloom.shared.errors import EnvPanic, FaultBudgetError, RemoteTraceback
from envloom.shared.faults.panic import MAX_SIGNATURES, Alert, Panic, explain, is_round
from envloom.shared.text import one_line, printable

logger = logging.getLogger("envloom")


class FaultPolicy:
    def __init__(self, on_fault: str) -> None:
        self._collected: list[Panic] | None = None
        self._raises = on_fault == "raise"
        self._contains = False
        self._counts: Counter[str] = Counter()
        self.latest: list[Panic] = []  # those that came with the last alerts

    def collect(self) -> list[Panic]:
        """Log and raise no more. The list that is returned grows by each command's panics."""
        self._collected = []
        return self._collected

    @contextlib.contextmanager
    def contained(self) -> Iterator[None]:
        """Log and do not raise, for a caller that accounts for each fault in its own result."""
        before = self._contains
        try:
            self._contains = True
            yield
        finally:
            self._contains = before

    def hear(self, alerts: list[Alert]) -> EnvPanic | FaultBudgetError | None:
        """Log the alerts, and return the error that the call in hand must raise, if any."""
        error: EnvPanic | FaultBudgetError | None = None
        self.latest = []
        if self._collected is not None:
            self._collected += [alert.panic for alert in alerts if alert.panic]
            return None
        for alert in alerts:
            panic = alert.panic
            if panic is None:
                logger.warning("envloom: %s", alert.warning)
                continue
            self.latest.append(panic)
            self._log(panic)
            if self._contains:
                continue
            if alert.streak and not isinstance(error, FaultBudgetError):
                error = FaultBudgetError(
                    f"env {panic.env_id} has faulted {alert.streak} times in a row, past "
                    f"fault_budget, and is retired until the next reset. The last fault:\n"
                    f"{explain(panic)}",
                    panic,
                )
            elif self._raises and error is None:
                error = EnvPanic(explain(panic), panic)
            else:
                continue
            error.__cause__ = remote_error(alert.exception, panic.traceback)
        return error

    def _log(self, panic: Panic) -> None:
        known = panic.signature in self._counts or len(self._counts) < MAX_SIGNATURES
        signature = panic.signature if known else "past the first 1,000"
        self._counts[signature] += 1
        count = self._counts[signature]
        if count == 1:
            logger.warning("envloom contained a fault: %s", explain(panic), extra={"panic": panic})
        elif is_round(count):
            text = "envloom: signature %s has now fired %s times: %s"
            logger.warning(text, signature, f"{count:,}", one_line(panic.message))


def remote_error(pickled: bytes | None, traceback: str) -> BaseException | None:
    """An env's own exception with the worker's traceback as its cause, if it can be rebuilt."""
    try:
        error = pickle.loads(pickled or b"")
        _make_printable(error)
        error.__cause__ = RemoteTraceback("\n" + printable(traceback))
    except Exception:
        return None
    return error


def _make_printable(error: BaseException) -> None:
    """Python prints an uncaught exception raw. Raises if its text cannot be made harmless."""
    if printable(str(error)) != str(error):
        error.args = tuple(printable(x) if isinstance(x, str) else x for x in error.args)
    shown = "".join([str(error), *getattr(error, "__notes__", ())])
    if printable(shown) != shown:
        raise ValueError("control characters")
