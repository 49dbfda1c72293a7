"""The LOAD command: states go into envs, and their rows into the slot."""

from __future__ import annotations

import pickle
from typing import TYPE_CHECKING

from envloom.server.instances import global_generators
from envloom.server.slots.rows import Rows
from envloom.server.slots.saved_rows import row_values
from envloom.shared.faults.call_log import FORGET
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.faults.status import Status
from envloom.shared.memory.control import Stage
from envloom.shared.memory.fields import Lifetime, Phase, Total
from envloom.shared.memory.info_codec import decode_infos
from envloom.shared.protocol.messages import PendingFault
from envloom.shared.saving.saved_env import Put, SavedEnv, Shown

if TYPE_CHECKING:
    from envloom.server.shards.base import Shard

_REWARDS = {f"{x}rewards{y}" for x in ("", "agent.", "vector.", "seat_") for y in ("", "64")}


def load(
    shard: Shard, before: Rows, out: Rows, puts: dict[int, Put]
) -> list[tuple[int, RecordedCall]]:
    """Returns the calls that the journal is to hold for these envs from now on."""
    shard.episodes.open_reset(before, out)
    shard.extras.due = False
    if not puts:
        return []
    states = {i: SavedEnv.unpack(put.state) for i, put in puts.items()}
    rows = {i: row_values(shard.layout, out, state.row) for i, state in states.items()}
    for i, state in states.items():
        shard.extras.discover(state.discovered)
        if puts[i].shown is not Shown.UNTOUCHED:
            shard.episodes.load(out, i, rows[i])
            out.clear(Lifetime.BATCH, i)
    loaded = shard.load(before, out, states)
    calls = []
    for i in loaded:
        if puts[i].shown is Shown.AS_IT_WAS:
            shard.episodes.load(out, i, rows[i])
        elif puts[i].shown is Shown.AS_RESET:
            _show_no_step(out, i)
        if states[i].pending:
            shard.pend(i, PendingFault(Status(states[i].pending), Stage.RESTORE))
        if not (shard.batched and i):
            calls += [(i, call) for call in (FORGET, *states[i].calls)]
    for i, call in calls:
        shard.envs.log.add(i, call)
    _put_infos(shard, out, {i: states[i] for i in loaded if puts[i].shown is not Shown.UNTOUCHED})
    if len(loaded) == shard.size and fills_the_shard(states, shard.size) and states[0].generators:
        global_generators.put_back(states[0].generators)
    if puts.get(0) and puts[0].shown is Shown.AS_IT_WAS:
        out.totals[Total.EARLIER_STEPS] = states[0].shard_steps - out.totals[Total.STEPS]
    shard.take_stock(out)
    return calls


def fills_the_shard(states: dict[int, SavedEnv], size: int) -> bool:
    """Whether these are all the states of one shard of this size, in their order."""
    key = states[0].group.key if 0 in states and states[0].group else None
    return len(states) == size and all(
        (x.group.key, x.group.place, x.group.size) == (key, i, size) if x.group else key is None
        for i, x in states.items()
    )


def _show_no_step(out: Rows, i: int) -> None:
    """An episode's totals stay, since its next step builds on them, and so does its end."""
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
