"""Decides when a worker forks a newer standby. It does no I/O, and reads no clock.

Deaths are rare, so renewals are too: a takeover may take two seconds.
"""

from collections import deque
from enum import Enum, auto

# A renewal costs about four times its fork call, with the pages that are then copied and the old
# standby's exit. So these amounts of work between two, in forks, come to 0.2%, 2% and 0.7%.
_CALM, _AT_LEAST, _PER_EXTRA = 2000, 200, 600
_LONGEST_TAKEOVER_NS = 1_800_000_000
_EXTRAS_IN_A_ROW = 8


class Decision(Enum):
    RENEW = auto()
    ASK_ALL = auto()  # to renew after the next command, since a step waits for its slowest worker
    WAIT_ONE = auto()  # for that next command
    WAIT = auto()  # until `due_ns`


class Renewals:
    """This is one worker's schedule. Times are nanoseconds at work, and ``now`` is the clock."""

    def __init__(self) -> None:
        self.word = 0  # the command after which it last renewed
        self.is_urgent = False  # it is to renew after the next command
        self.rehearses = False  # a takeover does its work twice
        self._renewed_at = self._paid_until = 0
        self._fork_ns = deque([500_000], maxlen=5)

    @property
    def _fork(self) -> int:
        return sorted(self._fork_ns)[len(self._fork_ns) // 2]

    @property
    def period_ns(self) -> int:
        longest = _LONGEST_TAKEOVER_NS // (1 + self.rehearses)
        return max(_AT_LEAST * self._fork, min(_CALM * self._fork, longest))

    @property
    def due_ns(self) -> int:
        return self._renewed_at + self.period_ns

    def renewed(self, word: int, busy_ns: int, fork_ns: int | None) -> None:
        """``fork_ns`` is None if there could be no standby."""
        self.word, self._renewed_at, self.is_urgent = word, busy_ns, False
        if fork_ns:
            self._fork_ns.append(fork_ns)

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

    def decide(self, word: int, busy_ns: int, *, room: int, asked: int) -> Decision:
        """Says what to do after command ``word``.

        ``room`` is how many more steps the journal takes before the standby's first is overwritten.
        ``asked`` is the command after which a worker last asked all to renew.
        """
        worked, period = busy_ns - self._renewed_at, self.period_ns
        if word != self.word and (self.is_urgent or room <= 0 or worked > 2 * period):
            return Decision.RENEW
        if asked > self.word and worked > period // 4:
            return Decision.RENEW if word > asked else Decision.WAIT_ONE
        if self.is_urgent:
            return Decision.WAIT_ONE
        return Decision.ASK_ALL if worked >= period else Decision.WAIT
