"""Looks after the envs that lose their episodes, so that their next ones do no harm.

A counter that went back would overwrite files. So an env that writes has its state kept whenever
it begins an episode, and goes on from there. And a constructor may empty what the env has written,
so it runs again only if a rehearsal shows it harmless, or if nothing else helps.
"""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Iterable, Iterator

import numpy as np

from envloom.server.instances.muting import Mute
from envloom.server.recovery.catch_up import CatchUp
from envloom.server.recovery.rehearsal import Outcome, Rehearsal, rehearse
from envloom.server.recovery.repeating import refusals
from envloom.server.recovery.showing import Playing, Script
from envloom.server.recovery.writes import Writes
from envloom.server.shards.base import Shard
from envloom.server.shards.scratch import double_of
from envloom.server.slots.rows import Rows
from envloom.shared.memory.control import IDLE_MARK, Call, Stage
from envloom.shared.protocol.messages import KeptState, RecoveryPlan

logger = logging.getLogger("envloom.worker")

_TIME_PER_CAPTURE, _SECONDS_AHEAD = 100, 5.0  # times its cost, and how much of that may be owed
_CRASHES_IN_A_ROW = 3  # after which the standby's copy of a core is taken to be broken itself


class EpisodeStarts:
    """Captures the envs whose standby is behind what they have written, for the coordinator."""

    def __init__(self, count: int) -> None:
        self.always = False  # they may touch what no count of bytes shows
        self.can_wait = False  # their episodes are short, and show no effect in a rehearsal
        self._episodes = np.full(count, -1)  # of each env's kept state, or of the standby's copy
        self._paid_until, self._wrote = 0.0, False
        self._sample: Outcome | None = None

    def changed(self, i: int) -> None:
        """Notes that the learner has given the env a setting or a state."""
        self._episodes[i] = -1

    def standby_has(self, rows: Rows) -> None:
        self._episodes[:] = rows.fields["episode_index"][: len(self._episodes)]

    def capture(self, shard: Shard, word: int, wrote: bool) -> dict[int, KeptState]:
        """Returns the states of those that have begun an episode since theirs was last kept."""
        began, rows = time.perf_counter(), shard.episodes.committed[word & 1]
        wrote, self._wrote = wrote or self._wrote, wrote  # a reset may come a step after the end
        if self._paid_until > began + _SECONDS_AHEAD:
            self.can_wait = not self._need_it(shard, rows, wrote)
            if self.can_wait:
                return {}
        episodes, found = rows.fields["episode_index"][: len(self._episodes)], {}
        mark, began = shard.marker[0], time.perf_counter()
        for i in np.flatnonzero(episodes != self._episodes).tolist():
            handle, shard.marker[0] = shard.envs.handles[i], Stage.CAPTURE.mark(i)
            if state := handle and not handle.is_known and handle.capture():
                found[i] = KeptState(word, int(episodes[i]), state)
        self._episodes[:], shard.marker[0] = episodes, mark
        price = _TIME_PER_CAPTURE * (time.perf_counter() - began) * bool(found)
        self._paid_until = max(self._paid_until, began) + price
        return found

    def _need_it(self, shard: Shard, rows: Rows, wrote: bool) -> bool:
        """Rehearses once, since envs that only write logs are caught up, and need no such haste."""

        def work(rehearsal: Rehearsal) -> Iterator[bool]:
            script, writes = Script(shard.context.worker, b"", range(shard.size), []), Writes()
            double = functools.partial(double_of, shard, rows.fields, rows.totals, rehearsal.marker)
            writes.start()
            list(Playing(script, double).play())
            yield writes.seen()

        seconds = shard.options.reset_timeout or math.inf
        self._sample = self._sample or rehearse(work, beat=shard.context.beat, seconds=seconds)
        return bool(self._sample.effects) or (wrote and self._sample.results != [True])


def after_rebuild(shard: Shard, rows: Rows, plan: RecoveryPlan, lost: Iterable[int]) -> None:
    """Gives the new wrappers of lost envs the states of their episodes' starts."""
    for i in plan.kept.keys() & lost:
        if plan.kept[i].episode == rows.episode_index[i] and not plan.last_states:
            _load(shard, i, plan.kept[i], core=False)


def after_catch_up(
    shard: Shard, rows: Rows, plan: RecoveryPlan, lost: Iterable[int], catch_up: CatchUp
) -> None:
    """Brings lost envs as near to ``rows`` as their kept states and the learner's calls allow."""
    calls = {}
    for i in plan.kept.keys() & lost:
        kept = plan.kept[i]
        is_later = i in catch_up.left_out or kept.episode == rows.episode_index[i]
        if is_later and kept.word > catch_up.since:
            _load(shard, i, kept, core=i not in plan.abandoned)
            calls[i] = catch_up.calls_to(i, kept.word)
    for i in catch_up.left_out.keys() - plan.abandoned:
        shard.envs.stale[i] = rows.episode_index[i]
        calls.setdefault(i, catch_up.calls_to(i, catch_up.since))
    _repeat_calls(shard, calls)


def _load(shard: Shard, i: int, kept: KeptState, *, core: bool) -> None:
    shard.marker[0] = Stage.RESTORE.mark(i)
    for with_core in sorted({False, core}):  # the wrappers first, which stay if the core fails
        with contextlib.suppress(Exception):
            shard.envs[i].load(kept.state, core=with_core)
    shard.marker[0] = IDLE_MARK


def _repeat_calls(shard: Shard, calls: dict[int, list[Call]]) -> None:
    """Halves an env's calls until it has found those with effects, which are left out."""

    def play(envs: set[int], marker: memoryview) -> None:
        for i in envs:
            marker[0] = Stage.RESTORE.mark(i)
            for call in calls[i]:
                with contextlib.suppress(Exception):
                    shard.envs[i].invoke(call)
        marker[0] = IDLE_MARK

    handles = {i: shard.envs[i] for i, each in calls.items() if any(x.kind == "call" for x in each)}
    refused = refusals(handles, shard.options, shard.context.beat, play)
    if envs := {i for i, each in calls.items() if each} - refused.keys():
        with Mute():
            play(envs, shard.marker)
    for i, each in ((i, calls[i]) for i in refused):
        if len(each) == 1:
            logger.warning("a lost env goes on without the earlier call of %r", each[0].name)
        for half in (each[: len(each) // 2], each[len(each) // 2 :]) if len(each) > 1 else ():
            _repeat_calls(shard, {i: half})


class NewCores:
    """Decides which envs that crashed get a new core. The rest keep the standby's copy."""

    def __init__(self) -> None:
        self._harmless: set[int] = set()  # whose constructors have been shown to be
        self._crashes: dict[int, int] = {}  # in a row

    def choose(self, shard: Shard, rows: Rows, crashed: set[int]) -> set[int]:
        envs, chosen = shard.envs, set()
        for i in crashed:
            is_next = rows.episode_index[i] <= envs.stale.get(i, -2) + 1
            self._crashes[i] = self._crashes.get(i, 0) * is_next + 1
            if self._crashes[i] >= _CRASHES_IN_A_ROW or self._builds_harmlessly(shard, i):
                chosen.add(i)
            else:
                envs.stale[i] = rows.episode_index[i]
        return chosen

    def _builds_harmlessly(self, shard: Shard, i: int) -> bool:
        """A constructor that fails before it has touched anything may as well fail for real."""

        def work(rehearsal: Rehearsal) -> Iterator[None]:
            rehearsal.marker[0] = Stage.BUILD.mark(i)
            shard.envs.build(i)
            yield None

        handle, seconds = shard.envs.handles[i], shard.options.start_timeout or math.inf
        if handle is None or handle.is_known or i in self._harmless:
            return True
        outcome = rehearse(work, beat=shard.context.beat, seconds=seconds)
        self._harmless |= {i} if outcome.shown else set()
        return not outcome.effects and outcome.marker == Stage.BUILD.mark(i)
