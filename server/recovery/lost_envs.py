"""Looks after the envs that lose their episodes, so that their next ones do no harm.

A counter that went back would overwrite files. So an env that writes has its state kept whenever
it begins an episode, and goes on from there. And a constructor may empty what the env has written,
so it runs again only if a rehearsal shows it harmless, or if nothing else helps.
"""

import contextlib
import logging
import math
import pickle
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from envloom.server.instances.muting import Mute
from envloom.server.recovery.rehearsal import Rehearsal, rehearse
from envloom.server.recovery.repeating import doubted, refusals
from envloom.server.shards.base import Shard
from envloom.shared.memory.control import AGAIN, IDLE_MARK, Call, Stage
from envloom.shared.state.env_state import EnvState

logger = logging.getLogger("envloom.worker")

_CRASHES_IN_A_ROW = 3  # after which the standby's copy of a core is taken to be broken itself


class KeptState(NamedTuple):
    """This is where an env that writes files goes on from, should it lose its episode."""

    word: int  # the command after which it was captured
    episode: int
    state: EnvState


def keep_new_episodes(shard: Shard, word: int, kept: np.ndarray) -> None:
    """Keeps the state of each env that is in another episode than ``kept`` says, and updates that.

    An env has two cells in the journal, so that a death leaves one of them whole.
    """
    episodes = shard.episodes.committed[word & 1].fields["episode_index"][: len(kept)]
    mark, cells = shard.marker[0], shard.journal.kept
    for i in (episodes != kept).nonzero()[0].tolist():
        handle, shard.marker[0] = shard.envs.handles[i], Stage.CAPTURE.mark(i | AGAIN)
        kept[i], cell = episodes[i], 2 * i + bool(cells.sizes[2 * i])
        if state := handle and not handle.is_known and handle.capture():
            with contextlib.suppress(ValueError):  # it is too large for `ulimit -f`
                cells[cell] = b""
                cells[cell] = pickle.dumps(KeptState(word, int(episodes[i]), state), 5)
                cells[cell ^ 1] = b""
    shard.marker[0] = mark


def kept_state(shard: Shard, i: int) -> KeptState | None:
    """Returns the last state that was kept of simulator ``i``."""
    cells = [shard.journal.kept[2 * i + side] for side in (0, 1)] if shard.journal.size else []
    return max(map(pickle.loads, filter(None, cells)), key=lambda x: x.word, default=None)


def load_kept(shard: Shard, i: int, kept: KeptState, *, core: bool) -> None:
    """Gives an env as much of its kept state as it takes."""
    shard.marker[0] = Stage.RESTORE.mark(i)
    for with_core in sorted({False, core}):  # the wrappers first, which stay if the core fails
        with contextlib.suppress(Exception):
            shard.envs[i].load(kept.state, core=with_core)
    shard.marker[0] = IDLE_MARK


def repeat_calls(shard: Shard, calls: list[tuple[int, Call]]) -> None:
    """Makes those of the learner's calls to lost envs that have no effect outside."""

    def play(left_out: set[int], marker: memoryview) -> None:
        for number, (i, call) in enumerate(calls):
            if number not in left_out:  # a rehearsal blames the call, and the coordinator the env
                marker[0] = Stage.RESTORE.mark(i if marker is shard.marker else number)
                with contextlib.suppress(Exception):
                    shard.envs[i].invoke(call)
        marker[0] = IDLE_MARK

    doubtful = {k for k, (i, x) in enumerate(calls) if x.kind == "call" and doubted(shard, [i])}
    refused = set(refusals(shard, doubtful, play))
    for name in {calls[number][1].name for number in refused}:
        logger.warning("a lost env goes on without the earlier call of %r", name)
    with Mute() if calls else contextlib.nullcontext():
        play(refused, shard.marker)


def deserves_new_core(shard: Shard, i: int, crashes: int) -> bool:
    """Tells whether an env that crashed gets a new core. Otherwise it keeps the standby's copy.

    A constructor that fails before it has touched anything may as well fail for real.
    """

    def work(rehearsal: Rehearsal) -> Iterator[None]:
        rehearsal.marker[0] = Stage.BUILD.mark(i)
        shard.envs.build(i)
        yield None

    handle, seconds = shard.envs.handles[i], shard.options.start_timeout or math.inf
    core = shard.envs.cores[i]
    if crashes >= _CRASHES_IN_A_ROW or core.builds_harmlessly or handle is None or handle.is_known:
        return True
    outcome = rehearse(work, beat=shard.context.beat, seconds=seconds)
    core.builds_harmlessly = outcome.shown
    return not outcome.effects and outcome.marker == Stage.BUILD.mark(i)
