"""What a worker does besides its commands: it renews its standby, and minds its memory."""

import os
import pickle
from time import perf_counter_ns

from envloom.server.instances import muting
from envloom.server.recovery.catch_up import Answer, Command
from envloom.server.recovery.held_files import Obstacle
from envloom.server.recovery.in_flight import mute_until
from envloom.server.recovery.lost_envs import EpisodeStarts
from envloom.server.recovery.renewal import Decision, Renewals
from envloom.server.recovery.standby import LogEnds, Standby
from envloom.server.recovery.writes import Writes
from envloom.server.shards.base import Shard
from envloom.shared import system
from envloom.shared.faults.call_log import FORGET
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.memory.control import ATTENTION, Control
from envloom.shared.memory.fields import Total
from envloom.shared.options import ResolvedOptions
from envloom.shared.protocol.channel import Channel
from envloom.shared.protocol.messages import Keep, NoStandby
from envloom.shared.system.mappings import shared_mappings

_MEMORY_CHECK_NS = 2_000_000
# A look for writes follows each command. After so many in vain, one follows so much work.
_KEEN_LOOKS, _LOOK_NS = 3000, 3_000_000
_NEVER = 1 << 62


class Upkeep:
    """The worker's loop calls ``attend`` and ``look_for_writes`` when their counts have run out."""

    def __init__(
        self,
        options: ResolvedOptions,
        words: Control,
        index: int,
        link: Channel,
        standby: Standby,
        writes: Writes,
    ) -> None:
        self.due_ns, self.commands_left = 0, 0  # of the worker's time at work, and from now
        self.is_watching, self.look_ns = False, 0
        self.standby, self._writes, self._renewals = standby, writes, Renewals()
        self._options, self._control, self._index, self._link = options, words, index, link
        self._switched_off = _switched_off(options)
        self._obstacle: str | None = ""
        self._mute: muting.Mute | None = None  # while a command is carried out again
        self._starts = EpisodeStarts(0)
        self._due_spending = 0.0  # of the journal's budget for long actions
        self._looks_left = _KEEN_LOOKS
        self._is_behind = False  # its envs have had an effect since the standby's fork
        self._constructed: dict[str, tuple[int, int]] = {}  # as the coordinator knows them
        self._memory_limit, self._memory_checked = int(options.memory_limit or 0), 0

    def fix_memory_limit(self) -> int:
        """Restoring may leak as much as playing did. A margin prevents endless recycling."""
        memory = system.private_memory(os.getpid())
        if self._memory_limit and memory >= self._memory_limit:
            self._memory_limit = memory * 5 // 4
        return memory

    def take_charge(self, shard: Shard, word: int, busy_ns: int, log_ends: LogEnds) -> None:
        """Begins in a new process, or in a standby that has taken over."""
        handles = shard.envs.handles
        is_known = all(handle and handle.is_known for handle in handles)
        self._renewals.rehearses = not (is_known or self._options.repeatable)
        replays = self._options.state_by == "replay" and not is_known
        self.is_watching = (self._renewals.rehearses or replays) and bool(shard.journal.size)
        self._obstacle, self._starts = "", EpisodeStarts(len(handles))
        self._starts.always = bool(shard.envs.stale)
        self._renew(shard, word, busy_ns, log_ends)

    def carry_out_again(self, shard: Shard, reached: int, log_ends: dict[int, int]) -> None:
        """Prepares for the command in flight, which a worker before this one had begun."""
        self._mute = mute_until(shard, reached, log_ends)
        self.hurry()

    def log(self, entry: Command | Answer) -> None:
        has_room, self.look_ns = self.standby.log(entry), 0
        if not has_room or (isinstance(entry, Answer) and self._affords_a_renewal()):
            self.hurry()

    def note_calls(self, calls: list[tuple[int, RecordedCall]]) -> None:
        for i, call in calls if self.is_watching else ():
            if call.persistent or call is FORGET:
                self._starts.changed(i)

    def _affords_a_renewal(self) -> bool:
        return self._renewals.is_urgent or self._renewals.take_extra(perf_counter_ns())

    def hurry(self) -> None:
        """Renew after the next command."""
        self._renewals.is_urgent, self.commands_left = True, 0

    def look_for_writes(self, shard: Shard, word: int, busy_ns: int) -> None:
        """Puts an effect behind the standby, or else keeps the states that a lost env needs.

        This comes before the commit of command ``word``, so that it holds for any later death.
        """
        if self._mute:
            self._unmute(shard)
        wrote = self._writes.seen()
        is_keen = (wrote or self._starts.always) and not self._starts.can_wait
        self._looks_left = _KEEN_LOOKS if is_keen else self._looks_left - 1
        self.look_ns = 0 if self._looks_left > 0 else busy_ns + _LOOK_NS
        if self._options.state_by == "replay":  # from mid-episode, it would find its files ahead
            if wrote and not self._switched_off:
                self._switched_off = "its envs write, so they go on by replay"
                self._renew(shard, word, busy_ns)
            return
        self._is_behind |= wrote
        if self.standby.point:
            if self._is_behind and not self._starts.can_wait and self._affords_a_renewal():
                self._renew(shard, word, busy_ns)
        elif wrote and (anchors := getattr(shard, "anchors", None)) and self._affords_a_renewal():
            for i in range(shard.size):  # so that no replay has to pass this step
                anchors.changed(i)
        is_due = self._is_behind or self._starts.always
        if is_due and (states := self._starts.capture(shard, word, wrote)):
            self._link.send(Keep(pickle.dumps((states, {}), 5)))

    def attend(self, shard: Shard, word: int, busy_ns: int) -> bool:
        """Returns False if the worker is to be recycled."""
        if self._mute and word == self._renewals.word:  # the command in flight is not done yet
            return True
        if self._mute:
            self._unmute(shard)
        if self._past_memory_limit():
            return False
        room, asked = self._room(shard, word), int(self._control.renewal[0])
        decision = self._renewals.decide(word, busy_ns, room=room, asked=asked)
        if decision is Decision.RENEW or self.standby.has_died:
            self._renew(shard, word, busy_ns)
        elif decision is Decision.WAIT or self._switched_off:
            self._plan(shard, word)
        else:
            self.commands_left = 0
            if decision is Decision.ASK_ALL:
                self._control.renewal[0] = word
                self._control.notices[:, ATTENTION] = perf_counter_ns()
        return True

    def _unmute(self, shard: Shard) -> None:
        assert self._mute is not None
        self._mute.end()
        self._mute = None
        shard.use_marker(shard.context.marker)

    def _renew(self, shard: Shard, word: int, busy_ns: int, log_ends: LogEnds = None) -> None:
        rows, obstacle, fork_ns = shard.episodes.committed[word & 1], self._switched_off, None
        try:
            fork_ns = None if obstacle else self.standby.renew(word, rows, log_ends)
        except Obstacle as error:
            obstacle, self._starts.always = str(error), True
        self._renewals.renewed(word, busy_ns, fork_ns)
        self._due_spending = shard.journal.budgets_spent + 0.5
        if obstacle:  # an earlier copy would start those threads and processes again
            self.standby.drop()
        elif self.is_watching:
            self._starts.standby_has(rows)
            self._is_behind = False
        if obstacle != self._obstacle:
            self._obstacle = obstacle
            self._link.send(NoStandby(obstacle))
        if self.is_watching:
            self._writes.start()
            maps_a_file = any(os.path.isfile(mapping.name) for mapping in shared_mappings())
            self._starts.always |= maps_a_file or self._writes.is_blind
        if muting.constructed != self._constructed:
            self._constructed = dict(muting.constructed)
            self._link.send(Keep(pickle.dumps(({}, self._constructed), 5)))
        self._plan(shard, word)

    def _plan(self, shard: Shard, word: int) -> None:
        self.due_ns = _NEVER if self._switched_off else self._renewals.due_ns
        looks_each_time = self._memory_limit or shard.journal.pickle_rings
        self.commands_left = 0 if looks_each_time else self._room(shard, word)

    def _room(self, shard: Shard, word: int) -> int:
        """How many more steps the journal takes before the standby's first is overwritten."""
        if (point := self.standby.point) is None:
            return _NEVER
        if shard.journal.budgets_spent > self._due_spending:
            return 0
        steps = shard.episodes.committed[word & 1].totals[Total.STEPS] - point.totals[Total.STEPS]
        return shard.journal.entries - 1 - int(steps)

    def _past_memory_limit(self) -> bool:
        if not self._memory_limit or perf_counter_ns() - self._memory_checked < _MEMORY_CHECK_NS:
            return False
        self._memory_checked = perf_counter_ns()
        return system.private_memory(os.getpid()) > self._memory_limit


def _switched_off(options: ResolvedOptions) -> str | None:
    if not options.standby:
        return "standby=False"
    if not system.FORKS_SIBLINGS:
        return "standbys need Linux on a 64-bit machine"
    if options.journal_size == 0:
        return "the journal is off"
    return "restore_timeout=0" if not options.restore_timeout else None
