"""Besides its commands, a worker renews its standby and minds its memory."""

import os
import pickle
from time import perf_counter_ns

import numpy as np

from envloom.server.instances import muting
from envloom.server.recovery.catch_up import Answer, Command, mute_until
from envloom.server.recovery.held_files import Obstacle
from envloom.server.recovery.lost_envs import keep_new_episodes
from envloom.server.recovery.plan import RecoveryPlan
from envloom.server.recovery.renewal import Renewals
from envloom.server.recovery.standby import HeldThread, LogEnds, Standby
from envloom.server.recovery.writes import Writes
from envloom.server.shards.base import Shard
from envloom.shared import system
from envloom.shared.faults.call_log import FORGET
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.memory.fields import Total
from envloom.shared.options import ResolvedOptions
from envloom.shared.protocol.channel import Channel
from envloom.shared.protocol.messages import Constructed, NoStandby
from envloom.shared.system.mappings import shared_mappings

_MEMORY_CHECK_NS = 2_000_000
_NEVER = 1 << 62


class Upkeep:
    """This is what the worker's loop calls: ``attend`` when ``due_ns`` or ``commands_left`` runs
    out, and ``look_for_writes`` before each commit if it ``is_watching``.
    """

    def __init__(
        self, options: ResolvedOptions, link: Channel, standby: Standby, writes: Writes
    ) -> None:
        self.due_ns, self.commands_left = 0, 0  # of the worker's time at work, and from now
        self.is_watching = False
        self._options, self._link = options, link
        self._standby, self._writes, self._renewals = standby, writes, Renewals()
        self._switched_off = _switched_off(options)
        self._obstacle: str | None = ""
        self._word, self._is_urgent = 0, False  # the command after which it last renewed
        self._due_spending = 0.0  # of the journal's budget for long actions
        self._mute: muting.Mute | None = None  # while a command is carried out again
        self._is_behind = False  # its envs have written since the standby's fork
        self._may_write_unseen = False  # through a connection, a process or a mapping
        self._kept = np.empty(0)  # the episode of each env's kept state, or of the standby's copy
        self._constructed: dict[str, tuple[int, int]] = {}  # as the coordinator knows them
        self._memory_limit, self._memory_checked = int(options.memory_limit or 0), 0

    def fix_memory_limit(self) -> int:
        """Returns the memory in use, and lifts a limit below that, or recycling would never end."""
        memory = system.private_memory(os.getpid())
        if self._memory_limit and memory >= self._memory_limit:
            self._memory_limit = memory * 5 // 4
        return memory

    def take_charge(
        self, shard: Shard, word: int, busy_ns: int, plan: RecoveryPlan | None, log_ends: LogEnds
    ) -> None:
        """Begins in a new process, or in a standby that has taken over."""
        handles, options = shard.envs.handles, self._options
        is_known = all(handle and handle.is_known for handle in handles)
        self._renewals.rehearses = not (is_known or options.repeatable)
        replays = options.state_by == "replay" and not is_known
        self.is_watching = (self._renewals.rehearses or replays) and bool(shard.journal.size)
        self._obstacle, self._kept = "", np.full(len(handles), -1)
        self._may_write_unseen = any(x.stale_in is not None for x in shard.envs.cores)
        reached = plan.reached if plan else -1
        self._renew(shard, word, busy_ns, log_ends if reached >= 0 else None)
        if reached >= 0:
            self._mute = mute_until(shard, reached, log_ends or {})
        if self._mute or shard.pending:  # so that no standby has to build a core again
            self._hurry()

    def log(self, entry: Command | Answer) -> None:
        """Passes on to the standby what the journal lacks."""
        has_room = self._standby.log(entry)
        if not has_room or (isinstance(entry, Answer) and self._affords_a_renewal()):
            self._hurry()

    def note_calls(self, calls: list[tuple[int, RecordedCall]]) -> None:
        """Outdates the kept states of envs that the learner has given a setting or a state."""
        self._kept[[i for i, call in calls if call.persistent or call is FORGET]] = -1

    def _affords_a_renewal(self) -> bool:
        return self._is_urgent or self._renewals.take_extra(perf_counter_ns())

    def _hurry(self) -> None:
        """Has the standby renewed after the next command."""
        self._is_urgent, self.commands_left = True, 0

    def look_for_writes(self, shard: Shard, word: int, busy_ns: int) -> None:
        """Puts an effect behind the standby, or else keeps the states that a lost env needs.

        This comes before the commit of command ``word``, so that it holds for any later death.
        """
        if self._mute:
            self._unmute(shard)
        wrote = self._writes.seen()
        if not (wrote or self._is_behind or self._may_write_unseen):
            return
        if self._options.state_by == "replay":  # from mid-episode, it would find its files ahead
            if wrote and not self._switched_off:
                self._switched_off = "its envs write, so they go on by replay"
                self._renew(shard, word, busy_ns)
            return
        self._is_behind |= wrote
        if self._standby.point:
            if self._is_behind and self._affords_a_renewal():
                self._renew(shard, word, busy_ns)
        elif wrote and (anchors := getattr(shard, "anchors", None)) and self._affords_a_renewal():
            for i in range(shard.size):  # so that no replay has to pass this step
                anchors.changed(i)
        keep_new_episodes(shard, word, self._kept)

    def attend(self, shard: Shard, word: int, busy_ns: int) -> bool:
        """Does what is due after command ``word``. Returns False to have the worker recycled."""
        if self._mute and word == self._word:  # the command in flight is not done yet
            return True
        if self._mute:
            self._unmute(shard)
        if self._past_memory_limit():
            return False
        is_due = self._is_urgent or self._plan(shard, word, busy_ns) <= 0
        if (is_due and word != self._word) or self._standby.has_died:
            self._renew(shard, word, busy_ns)
        return True

    def _unmute(self, shard: Shard) -> None:
        assert self._mute is not None
        self._mute.end()
        self._mute = None
        shard.marker = shard.context.marker

    def _renew(self, shard: Shard, word: int, busy_ns: int, log_ends: LogEnds = None) -> None:
        rows, obstacle, fork_ns = shard.episodes.committed[word & 1], self._switched_off, None
        try:
            fork_ns = None if obstacle else self._standby.renew(word, rows, log_ends)
        except Obstacle as error:
            obstacle = str(error)
            self._may_write_unseen |= not isinstance(error, HeldThread)
        self._renewals.renewed(int(rows.totals[Total.STEPS]), busy_ns, fork_ns)
        self._word, self._is_urgent = word, False
        self._due_spending = shard.journal.budgets_spent + 0.5
        if obstacle:  # a catch-up would start those threads and processes again
            self._standby.leave_behind()
        else:
            self._kept[:], self._is_behind = rows.fields["episode_index"][: len(self._kept)], False
        if obstacle != self._obstacle:
            self._obstacle = obstacle
            self._link.send(NoStandby(obstacle))
        if self.is_watching:
            self._writes.start()
            maps_a_file = any(os.path.isfile(mapping.name) for mapping in shared_mappings())
            self._may_write_unseen |= maps_a_file or self._writes.is_blind
        if muting.constructed != self._constructed:
            self._constructed = dict(muting.constructed)
            self._link.send(Constructed(pickle.dumps(self._constructed)))
        self._plan(shard, word, busy_ns)

    def _plan(self, shard: Shard, word: int, busy_ns: int) -> int:
        """Sets the loop's two counts. Returns how many more steps may come before a renewal."""
        steps, room = int(shard.episodes.committed[word & 1].totals[Total.STEPS]), _NEVER
        if point := self._standby.point:  # whose first step must stay in the journal
            room = shard.journal.entries - 1 - (steps - int(point.totals[Total.STEPS]))
            room *= shard.journal.budgets_spent <= self._due_spending
        left = _NEVER if self._switched_off else self._renewals.steps_left(steps, busy_ns, room)
        self.due_ns = _NEVER if self._switched_off else self._renewals.due_ns
        self.commands_left = 0 if self._memory_limit or shard.journal.pickle_rings else left
        return left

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
