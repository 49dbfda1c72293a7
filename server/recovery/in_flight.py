"""Handles the command that a dead worker had begun, and that its successor carries out again.

The envs before the point that it had reached have taken that step once already.
"""

import pickle

import numpy as np

from envloom.server.instances.muting import Mute
from envloom.server.recovery.catch_up import hooked_marker
from envloom.server.recovery.repeating import finish_early, refusals
from envloom.server.shards.base import Shard
from envloom.server.shards.scratch import double_of
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import OPERATION_BITS, STEP, STEP_SOME, Stage
from envloom.shared.memory.fields import Phase
from envloom.shared.protocol.messages import RecoveryPlan

_BUILD_MARK = Stage.BUILD.mark()  # above those of a command's own calls into envs


def refusals_in_flight(
    shard: Shard, word: int, buffers: Buffers, plan: RecoveryPlan, lost: set[int]
) -> dict[int, str]:
    """Says why, for each env that must not take the step of command ``word`` a second time."""
    if word & OPERATION_BITS not in (STEP, STEP_SOME) or shard.batched or plan.reached < 0:
        return {}
    rows, pending = shard.episodes.committed[1 - (word & 1)], shard.pending | plan.pending
    passed_over = lost | {i for i, fault in pending.items() if fault.row is None}
    handles = {
        i: handle
        for i, handle in enumerate(shard.envs.handles)
        if handle and i not in passed_over and Stage.STEP.mark(i) <= plan.reached
    }

    def play(envs: set[int], marker: memoryview) -> None:
        def follow(mark: int) -> None:
            if plan.reached < mark < _BUILD_MARK:
                finish_early(marker)
            marker[0] = mark

        phases = np.where(np.isin(range(shard.size), list(envs)), rows.phases, Phase.RETIRED)
        fields = rows.fields | {"phase": phases}
        again = double_of(shard, fields, rows.totals, hooked_marker(follow), lambda _: True)
        again.pending = {i: fault for i, fault in pending.items() if i in envs}
        for given, copy in zip(shard.actions, again.actions, strict=True):
            for i in range(shard.size):
                copy[i] = given[i]
        request = buffers["requests"][shard.context.worker]
        again.carry_out(word, pickle.loads(request) if word & OPERATION_BITS == STEP_SOME else {})

    return refusals(handles, shard.options, shard.context.beat, play)


def mute_until(shard: Shard, reached: int, log_ends: dict[int, int]) -> Mute:
    """Mutes the logs until the shard's marker has passed ``reached``."""
    marker, mute = shard.marker, Mute(log_ends, opened=shard.options.state_by != "replay")

    def follow(mark: int) -> None:
        marker[0] = mark
        if reached < mark < _BUILD_MARK:
            mute.end()

    shard.use_marker(hooked_marker(follow))
    return mute
