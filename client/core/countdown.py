"""The time that is left of a wait."""

import math
import time

_LONGEST_SECONDS = 86_400  # of one call into the system, which takes no infinity


class Countdown:
    """A countdown begins with a caller's ``timeout``, which is None for a wait without end."""

    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout: expected 0 or more seconds but received {timeout!r}")
        self._timeout = timeout
        self._end = math.inf if timeout is None else time.monotonic() + timeout

    def left(self, most: float = _LONGEST_SECONDS) -> float:
        """Return the seconds for which to wait next, which are 0 once the time has run out."""
        return min(max(self._end - time.monotonic(), 0), most)

    def error(self, what: str = "no batch was ready") -> TimeoutError:
        return TimeoutError(f"{what} within {self._timeout} seconds")
