"""Brings the envs of a worker that replaces another to the last commit, as its plan says."""

import gc

from envloom.server.instances import muting
from envloom.server.recovery import lost_envs
from envloom.server.recovery.catch_up import CatchUp, ForkPoint, entries_until, refusals_in_flight
from envloom.server.recovery.plan import RecoveryPlan
from envloom.server.recovery.rebuilding import ABANDONED, Rebuild
from envloom.server.shards.base import Shard
from envloom.server.slots.rows import Rows
from envloom.shared.memory.control import Control
from envloom.shared.memory.fields import Phase, Total
from envloom.shared.protocol.messages import Recovery


def restore(
    shard: Shard, words: Control, plan: RecoveryPlan, point: ForkPoint | None
) -> tuple[Shard, Recovery, dict[int, int]]:
    """Returns the shard that goes on, what was lost, and where each log stood at the commit.

    A standby has the ``point`` of its fork. The lost envs' next rows will say so.
    """
    worker, envs, buffers = shard.context.worker, shard.envs, shard.buffers
    done, command = words.done(worker), int(words.commands[worker])
    rows = shard.episodes.committed[done & 1]
    muting.constructed |= plan.constructed
    for i in [i for i, env in plan.envs.items() if not env.is_capturable]:
        envs.give_up_captures(i)
    _note_loaded_crashes(shard, rows, plan)
    if point and (entries := entries_until(point, done)) is not None:
        catch_up = CatchUp(shard, point, entries, rows.totals[Total.STEPS])
        recovery, log_ends = _take_over(shard, rows, plan, catch_up, point.word), catch_up.log_ends
    else:
        recovery, log_ends = Rebuild(shard, rows, plan).run(), {}
    envs.log, pending = plan.calls, shard.pending | plan.pending
    shard = type(shard)(shard.context, envs, buffers)  # what it makes of the envs may have changed
    shard.pending, lost = pending, recovery.lost
    refused = refusals_in_flight(shard, command, buffers["requests"][worker], plan.reached, lost)
    for i in refused:
        envs.cores[i].stale_in = rows.episode_index[i]
    lost = {mate: why for i, why in (lost | refused).items() for mate in shard.mates(i)}
    recovery.lost = {i: why for i, why in lost.items() if rows.phase[i] != Phase.UNSTARTED}
    recovery.collateral = shard.lose(rows, recovery.lost)
    crashed = {mate for i, env in plan.envs.items() if env.crashes for mate in shard.mates(i)}
    recovery.restored = shard.size - len(crashed.union(recovery.lost))
    return shard, recovery, log_ends


def _note_loaded_crashes(shard: Shard, rows: Rows, plan: RecoveryPlan) -> None:
    """Corrects the plan for envs that rest in a loaded state, whose past is not their own."""
    for i in range(len(shard.envs.handles)):
        origin = rows.phase[i] >= Phase.BROKEN and shard.journal.origin(rows, i)[0]
        if origin and origin.crashed is not None and origin.step == rows.own_steps(i):
            plan[i].crashes = max(
                origin.crashed, plan[i].crashes * (shard.blamed(i) in plan.pending)
            )


def _take_over(
    shard: Shard, rows: Rows, plan: RecoveryPlan, catch_up: CatchUp, forked_after: int
) -> Recovery:
    """Catches up, and brings the lost envs as near as their kept states and the calls allow."""
    abandoned = {i: ABANDONED for i, env in plan.envs.items() if env.is_abandoned}
    refused = catch_up.refusals(set(abandoned))
    lost = catch_up.run(rows, {*abandoned, *refused}) | refused | abandoned
    gc.collect()  # the double's buffers, or each later standby would inherit them
    stands_at = dict.fromkeys(refused, forked_after)  # the envs that have missed calls
    for i in lost:
        kept, was_played = lost_envs.kept_state(shard, i), i not in refused and i not in abandoned
        is_outdated = kept and was_played and kept.episode != rows.episode_index[i]
        if kept and kept.word > forked_after and not is_outdated:
            lost_envs.load_kept(shard, i, kept, core=i not in abandoned)
            stands_at[i] = kept.word
    calls = [(i, call) for i, word in stands_at.items() for call in catch_up.calls_to(i, word)]
    lost_envs.repeat_calls(shard, calls)
    for i in {*refused, *plan.envs}:
        core, crashes = shard.envs.cores[i], plan[i].crashes
        core.has_crashed |= i in abandoned
        if crashes and not core.has_crashed:
            core.has_crashed = lost_envs.deserves_new_core(shard, i, crashes)
        if i in refused or (crashes and not core.has_crashed):
            core.stale_in = rows.episode_index[i]
    return Recovery(lost)
