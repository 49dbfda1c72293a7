"""What a worker does between two commands: it renews its standby, and minds its memory."""

import math
import os
import pickle
from time import perf_counter_ns
from typing import cast

from envloom.server.instances import global_generators
from envloom.server.shards.base import Shard
from envloom.server.slots.rows import Rows
from envloom.server.worker.catch_up import Answer, Command, Unmuting
from envloom.server.worker.standby import Standby
from envloom.shared import system
from envloom.shared.memory.control import ATTENTION, LOST_STANDBY, Control, Stage
from envloom.shared.memory.fields import Total
from envloom.shared.options import ResolvedOptions
from envloom.shared.protocol.channel import Channel
from envloom.shared.protocol.messages import Farewell, NoStandby, Recycling

_MEMORY_CHECK_NS = 2_000_000
_NEVER = 1 << 62
_RENEWALS_IN_A_ROW = 8  # that faults may call for


class Upkeep:
    """The worker's loop calls ``attend`` when one of the two counts has run out."""

    def __init__(
        self, options: ResolvedOptions, words: Control, index: int, link: Channel, standby: Standby
    ) -> None:
        self.due_ns, self.commands_left = 0, 0  # of the worker's time at work, and from now
        self._unmuting: Unmuting | None = None
        self.standby = standby
        self._options, self._control, self._index, self._link = options, words, index, link
        self._switched_off = _switched_off(options)
        self._obstacle: str | None = ""
        self._renewed_at = self._renewed_word = self._paid_until = self._memory_checked = 0
        self._urgent = False
        self._memory_limit = int(options.memory_limit or 0)
        self._first_step, self._first_generators = 0.0, b""

    def begin(self, rows: Rows) -> None:
        """The envs have been built and restored. A standby inherits this, with their leaks."""
        self._first_step = rows.totals[Total.STEPS]
        self._first_generators = global_generators.saved()

    def fix_memory_limit(self) -> int:
        """Restoring may leak as much as playing did. A margin prevents endless recycling."""
        memory = system.private_memory(os.getpid())
        if self._memory_limit and memory >= self._memory_limit:
            self._memory_limit = memory * 5 // 4
        return memory

    def log(self, entry: Command | Answer) -> None:
        has_room = self.standby.log(entry)
        if not has_room or (isinstance(entry, Answer) and self._affords_a_renewal()):
            self.hurry()

    def _affords_a_renewal(self) -> bool:
        """A fault may not recur when the standby catches up, so it had better come before the fork.

        But an env that faults all the time must not keep its worker forking.
        """
        if self._urgent:
            return True
        now, price = perf_counter_ns(), self.standby.calm_period_ns
        if now < self._paid_until + price:
            return False
        self._paid_until = max(self._paid_until, now - _RENEWALS_IN_A_ROW * price) + price
        return True

    def hurry(self) -> None:
        """Renew after the next command."""
        self._urgent, self.commands_left = True, 0

    def attend(self, shard: Shard, word: int, busy_ns: int) -> bool:
        """False if the worker is to be recycled."""
        if self._unmuting and word != self._renewed_word:
            self._unmuting.mute.end()
            shard.use_marker(shard.context.marker)
            self._unmuting = None
        if self._unmuting:  # until the command in flight is done
            self.commands_left = 0
        elif self._past_memory_limit():
            self._bid_farewell(shard, word)
            return False
        elif self._has_lost_standby() or self._must_renew(shard, word, busy_ns):
            self.renew(shard, word, busy_ns)
        else:
            self._renew_with_others(shard, word, busy_ns)
        return True

    def _has_lost_standby(self) -> bool:
        return 0 != self.standby.pid == self._control.notices[self._index, LOST_STANDBY]

    def _must_renew(self, shard: Shard, word: int, busy_ns: int) -> bool:
        overdue = busy_ns - self._renewed_at > 2 * self.standby.period_ns
        return word != self._renewed_word and (
            self._urgent or overdue or self._room(shard, word) <= 0
        )

    def _renew_with_others(self, shard: Shard, word: int, busy_ns: int) -> None:
        """A step waits for its slowest worker, so all fork after the same one: the one after
        that in which any of them asked.
        """
        worked, period = busy_ns - self._renewed_at, self.standby.period_ns
        asked = int(self._control.renewal[0])
        joins = asked > self._renewed_word and worked > period // 4
        if joins and word > asked:
            self.renew(shard, word, busy_ns)
        elif joins or self._urgent:
            self.commands_left = 0
        elif worked >= period and not self._switched_off:
            self._control.renewal[0], self.commands_left = word, 0
            self._control.notices[:, ATTENTION] = perf_counter_ns()
        else:
            self._plan(shard, word)

    def renew(self, shard: Shard, word: int, busy_ns: int) -> None:
        self._renewed_at, self._renewed_word, self._urgent = busy_ns, word, False
        obstacle = self._switched_off or self.standby.renew(shard.episodes.committed[word & 1])
        if obstacle:  # an earlier copy would start those threads and processes again
            self.standby.drop()
        if obstacle != self._obstacle:
            self._obstacle = obstacle
            self._link.send(NoStandby(obstacle))
        self._plan(shard, word)

    def unmute_after(self, shard: Shard, reached: int) -> None:
        """For the command in flight, which a worker before this one had begun."""
        self._unmuting = Unmuting(shard.marker, reached)
        shard.use_marker(cast(memoryview, self._unmuting))
        self.commands_left = 0

    def promoted(self) -> None:
        self._obstacle, self._unmuting = "", None

    def _plan(self, shard: Shard, word: int) -> None:
        self.due_ns = _NEVER if self._switched_off else self._renewed_at + self.standby.period_ns
        self.commands_left = 0 if self._memory_limit else self._room(shard, word)

    def _room(self, shard: Shard, word: int) -> int:
        """How many more steps the journal takes before the standby's first is overwritten."""
        if (point := self.standby.point) is None:
            return _NEVER
        steps = shard.episodes.committed[word & 1].totals[Total.STEPS] - point.totals[Total.STEPS]
        return shard.journal.entries - 1 - int(steps)

    def _past_memory_limit(self) -> bool:
        if not self._memory_limit or perf_counter_ns() - self._memory_checked < _MEMORY_CHECK_NS:
            return False
        self._memory_checked = perf_counter_ns()
        return system.private_memory(os.getpid()) > self._memory_limit

    def _bid_farewell(self, shard: Shard, word: int) -> None:
        """A fork would carry the leak, so the next worker starts from captured state."""
        states = []
        for i, handle in enumerate(shard.envs.handles):
            shard.marker[0] = Stage.CAPTURE.mark(i)
            states.append(handle.capture(whole=True) if handle else None)
        generators = global_generators.saved()
        # A replay leaks again what its steps leaked, and cannot share out the global generators.
        now = shard.episodes.committed[word & 1].totals[Total.STEPS]
        earliest = (self._first_step + now) / 2
        drew = generators != self._first_generators
        farewell = Farewell(states, generators, math.inf if drew else earliest)
        self._link.send(Recycling(pickle.dumps(farewell, 5)))


def _switched_off(options: ResolvedOptions) -> str | None:
    if not options.standby:
        return "standby=False"
    if not system.FORKS_SIBLINGS:
        return "standbys need Linux on a 64-bit machine"
    if options.journal_size == 0:
        return "the journal is off"
    return "restore_timeout=0" if not options.restore_timeout else None
