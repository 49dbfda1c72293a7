"""Decides when a worker forks a newer standby. It does no I/O, and reads no clock.

Deaths are rare, so renewals are too: a takeover may take two seconds. A step waits for its slowest
worker, so all should fork after the same one. They need no word for that: each takes a step whose
number is a multiple of a high power of two.
"""

from collections import deque

# A renewal costs about four times its fork call, with the pages that are then copied and the old
# standby's exit. So these amounts of work between two, in forks, come to 0.1%, 1% and 0.7%.
_CALM, _AT_LEAST, _PER_EXTRA = 4000, 400, 600
_LONGEST_TAKEOVER_NS = 1_900_000_000
_EXTRAS_IN_A_ROW = 8


class Renewals:
    """This is one worker's schedule. Times are nanoseconds at work, and ``now`` is the clock."""

    def __init__(self) -> None:
        self.rehearses = False  # a takeover does its work twice
        self.due_ns = 0  # when to ask `steps_left` again, at the latest
        self._renewed_at = self._steps = self._due_step = self._paid_until = 0
        self._fork_ns = deque([500_000], maxlen=5)

    @property
    def _fork(self) -> int:
        return sorted(self._fork_ns)[len(self._fork_ns) // 2]

    @property
    def period_ns(self) -> int:
        """Returns the work between two renewals, whose steps are rounded down to a power of two."""
        longest = _LONGEST_TAKEOVER_NS // (1 + self.rehearses)
        return max(_AT_LEAST * self._fork, min(_CALM * self._fork, longest))

    def renewed(self, steps: int, busy_ns: int, fork_ns: int | None) -> None:
        """Notes a renewal after so many steps. ``fork_ns`` is None if it gave no standby."""
        self._steps, self._renewed_at, self._due_step = steps, busy_ns, 0
        if fork_ns:
            self._fork_ns.append(fork_ns)

    def steps_left(self, steps: int, busy_ns: int, room: int) -> int:
        """Says how many more steps may come before a renewal, if the journal has ``room``."""
        period = self.period_ns
        self.due_ns = self._renewed_at + period // 4  # by when it knows how many steps that takes
        if busy_ns < self.due_ns:
            return room
        if not self._due_step:
            in_a_period = (steps - self._steps) * period // (busy_ns - self._renewed_at)
            self._due_step = steps + -steps % (1 << max(in_a_period, 1).bit_length() - 1)
        self.due_ns += period
        return min(room, self._due_step - steps) if busy_ns < self.due_ns else 0

    def take_extra(self, now: int) -> bool:
        """Grants a renewal out of turn, unless there have been too many of late.

        A fault or an effect had better lie before the fork. But an env that has them all the time
        must not keep its worker forking.
        """
        price = _PER_EXTRA * self._fork
        if now < self._paid_until + price:
            return False
        self._paid_until = max(self._paid_until, now - _EXTRAS_IN_A_ROW * price) + price
        return True
