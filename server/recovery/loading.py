"""Carries out LOAD and RESUME, in which states go into envs and their rows into the slot."""

import contextlib
import pickle
from typing import Any

import numpy as np

from envloom.server.instances.muting import Constructing, Mute
from envloom.server.instances.player import Deadline
from envloom.server.shards.base import Shard
from envloom.server.slots.journal import Origin
from envloom.server.slots.rows import Rows
from envloom.server.slots.saved_rows import row_values
from envloom.server.slots.transitions import Event
from envloom.shared.faults.call_log import FORGET, as_settings
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.faults.status import Status
from envloom.shared.memory.control import IDLE_MARK, LOAD, OPERATION_BITS, RESUME, Stage, Start
from envloom.shared.memory.fields import Lifetime, Phase, Total
from envloom.shared.memory.info_codec import decode_infos
from envloom.shared.protocol.messages import PendingFault
from envloom.shared.saving.saved_env import Put, SavedEnv, Shown
from envloom.shared.state.recording import Recording

_REWARDS = {f"{x}rewards{y}" for x in ("", "agent.", "vector.", "seat_") for y in ("", "64")}
Calls = list[tuple[int, RecordedCall]]  # that the journal is to hold for these envs from now on


def carry_out(shard: Shard, word: int, request: dict[Any, Any]) -> Calls:
    """Carries out any command that writes a slot, and leaves steps and resets to the shard."""
    if (operation := word & OPERATION_BITS) not in (LOAD, RESUME):
        shard.carry_out(word, request)
        return []
    before, out = shard.episodes.committed[1 - (word & 1)], shard.episodes.slots[word & 1]
    shard.episodes.open_reset(before, out)
    calls = _load(shard, before, out, request) if operation == LOAD else []
    if operation == RESUME:
        _resume(shard, out, request)
    shard.take_stock(out)
    shard.complete(out)
    return calls


def _resume(shard: Shard, out: Rows, fields: dict[str, Any]) -> None:
    """Goes on from the rows of a lost node, and from what is known of its envs' wrappers."""
    for i, packed in fields.pop("wrappers", {}).items():
        shard.marker[0] = Stage.RESTORE.mark(shard.blamed(i))
        with contextlib.suppress(Exception):  # its row is flagged in any case
            if state := SavedEnv.unpack(packed).unpickle_recording().state:
                shard.envs[i].load(state, core=False)
    out.totals[:] = fields.pop("totals").data
    shard.episodes.load(out, slice(None), fields)
    shard.lose(out, np.flatnonzero(out.phases <= Phase.ENDED).tolist())
    for i, handle in enumerate(() if shard.batched else shard.envs.handles):
        if out.phase[i] == Phase.ENDED and handle and handle.is_bare:
            shard.pending[i] = PendingFault(Status.OK, Stage.RESTORE)  # it had nothing to lose


def _load(shard: Shard, before: Rows, out: Rows, puts: dict[int, Put]) -> Calls:
    shard.extras.due = False
    states = {i: SavedEnv.unpack(put.state) for i, put in puts.items()}
    rows = {i: row_values(shard.layout, out, state.row) for i, state in states.items()}
    for i, state in states.items():
        shard.extras.discover(state.discovered)
        if puts[i].shown is not Shown.UNTOUCHED:
            shard.episodes.load(out, i, rows[i])
            out.clear(Lifetime.BATCH, i)
    calls, due = [], list[int]()
    for first in dict.fromkeys(shard.mates(i).start for i in puts):
        mates = {i: states[i] for i in shard.mates(first)}
        anew = any(puts[i].anew for i in mates)
        if fault := _give(shard, before, out, mates, anew=anew):
            failed = np.array(list(mates)), Event.RESET_FAILED, fault.code
            due += shard.episodes.apply_each(before, out, *failed, retire=fault.retire).tolist()
            continue
        own = as_settings(states[first].calls) if anew else states[first].calls
        calls += [(first, call) for call in (FORGET, *own)]
        for i in mates:
            if anew and out.phase[i] != Phase.RETIRED:
                shard.episodes.apply(
                    before, out, i, Phase.BROKEN, Event.RESET_ASKED, Status.COLLATERAL
                )
                due.append(i)
            elif puts[i].shown is Shown.AS_IT_WAS:
                shard.episodes.load(out, i, rows[i])
            elif puts[i].shown is Shown.AS_RESET:
                _show_no_step(out, i)
            if states[i].pending and not anew:
                shard.pending[shard.blamed(i)] = PendingFault(
                    Status(states[i].pending), Stage.RESTORE
                )
    for i, call in calls:
        shard.envs.log.add(i, call)
    if due:
        shard.restart(before, out, dict.fromkeys(due, Start()))
    going_on = {i for i, put in puts.items() if put.shown is not Shown.UNTOUCHED} - set(due)
    _put_infos(shard, out, {i: states[i] for i in going_on})
    if puts.get(0) and puts[0].shown is Shown.AS_IT_WAS:
        out.totals[Total.EARLIER_STEPS] = states[0].shard_steps - out.totals[Total.STEPS]
    shard.marker[0] = IDLE_MARK
    return calls


def _give(
    shard: Shard, before: Rows, out: Rows, states: dict[int, SavedEnv], *, anew: bool
) -> PendingFault | None:
    """Gives one simulator the states of its envs. Returns the fault, if that fails."""
    first, saved = next(iter(states.items()))
    fault = shard.pending.pop(shard.blamed(first), None)
    if fault and fault.row:  # a worker has died over it
        return fault
    shard.marker[0] = Stage.RESET.mark(shard.blamed(first))
    if shard.journal.size:  # so that a fault here is not told by an old origin
        shard.journal.put_anchor(before, out, first, b"")
    try:
        if anew:
            _load_wrappers(shard, first, saved)
            return None
        recordings = {i: x.unpickle_recording(shard.options.state_by) for i, x in states.items()}
        for i, recording in recordings.items():
            owed = bool(states[i].pending), saved.crashed
            origin = Origin(out.own_steps(i), recording.but(calls=()), *owed)
            shard.put_origin(before, out, i, origin)
        _play(shard, out, first, recordings)
    except BaseException as error:
        return shard.record_fault(shard.blamed(first), Status.RESET_ERROR, Stage.RESET, error)
    shard.envs.cores[first].has_crashed = saved.crashed
    return None


def _play(shard: Shard, out: Rows, first: int, recordings: dict[int, Recording]) -> None:
    envs, recording, is_vouched = shard.envs, recordings[first], shard.options.state_by == "replay"
    earlier = [call for call in recording.calls if call.episode < recording.episode]
    handle = envs.handles[first]
    if (
        recording.moves
        and handle
        and handle.was_reset
        and (is_vouched or handle.has_a_lasting_world)
    ):
        envs.discard(first)
        envs.log.forget(first)
        with Constructing():
            envs[first]
    elif [x.call for x in earlier] == [x.call for x in envs.log.settings(first)]:
        recordings[first] = recording.but(calls=recording.calls[len(earlier) :])
    handle = envs.for_reset(first)
    writes_again = recording.moves and not (is_vouched or handle.is_known)
    with Mute() if writes_again else contextlib.nullcontext():
        shard.play(out, recordings, Deadline(shard.context.beat))


def _load_wrappers(shard: Shard, i: int, saved: SavedEnv) -> None:
    """Gives an env that is to begin a new episode the settings and the wrappers of a state."""
    handle, settings = shard.envs.for_reset(i), as_settings(saved.calls)
    if [x.call for x in settings] != [x.call for x in shard.envs.log.settings(i)]:
        handle.repeat(settings)
    if state := saved.unpickle_recording().state:
        handle.load(state, core=False)


def _show_no_step(out: Rows, i: int) -> None:
    """Clears the rewards. An episode's totals stay, since its next step builds on them."""
    if out.phase[i] == Phase.FRESH:
        out.clear_step(i)
        return
    for name in out.fields.keys() & _REWARDS:
        out.fields[name][i] = 0
    if out.phase[i] == Phase.RUNNING:
        out.status[i] = Status.OK


def _put_infos(shard: Shard, out: Rows, states: dict[int, SavedEnv]) -> None:
    if not shard.options.infos:
        return
    pairs = {i: pickle.loads(state.infos) for i, state in states.items() if state.infos}
    for k, box in enumerate((out.step_infos, out.reset_infos)):
        if infos := {i: pair[k] for i, pair in pairs.items() if pair[k]}:
            shard.put_infos(box, decode_infos(box[0]) | infos, of_reset=bool(k))
