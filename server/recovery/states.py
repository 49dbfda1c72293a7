"""Turns a shard's envs into saved states, and says what any of those lacks."""

import functools
import os
import secrets

import msgspec

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.shards.base import Shard
from envloom.server.slots.rows import Rows
from envloom.server.slots.saved_rows import saved_row
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.memory.control import Stage
from envloom.shared.memory.fields import Total
from envloom.shared.memory.info_codec import decode_infos
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.memory.mailbox import dumps
from envloom.shared.saving.saved_env import Group, Kind, SavedEnv
from envloom.shared.state.env_state import Reason
from envloom.shared.state.recording import Recording, pack

HASHING = os.environ.get("PYTHONHASHSEED", "random"), hash("envloom")


def handle_of(shard: Shard, i: int) -> EnvHandle:
    """Returns the simulator of env ``i``, which is to blame for a death from now on."""
    first = shard.mates(i).start
    shard.marker[0] = Stage.CAPTURE.mark(first)
    return shard.envs[first]


def kind_of(shard: Shard, i: int) -> Kind:
    return Kind(*handle_of(shard, i).kind(), *_spaces(shard.layout))


@functools.lru_cache(8)
def _spaces(layout: MemoryLayout) -> tuple[int, str]:
    identity = msgspec.msgpack.encode(layout.spec.identity(bounds=False))
    return hash_bytes(identity), layout.spec.summary()[:400]


def server_of(shard: Shard) -> str:
    return f"{shard.context.launch.name} {shard.options.seed} {HASHING}"


def packed_states(
    shard: Shard, rows: Rows, recordings: dict[int, Recording], not_whole: dict[int, str]
) -> dict[int, bytes]:
    """Adds to each recording all that the pool keeps for its env."""
    states, key = {}, shard.saves_as_one and secrets.randbits(63)
    infos = decode_infos(rows.step_infos[0]), decode_infos(rows.reset_infos[0])
    for i, recording in recordings.items():
        pair, fault = [each.get(i) for each in infos], shard.pending.get(shard.blamed(i))
        states[i] = SavedEnv(
            kind_of(shard, i),
            server_of(shard),
            rows.episode_index[i],
            saved_row(shard.layout, rows, i),
            shard.extras.discovered(),
            int(rows.totals[Total.STEPS] + rows.totals[Total.EARLIER_STEPS]),
            infos=dumps(pair) if any(pair) else b"",
            calls=list(recording.calls),
            pending=fault.code if fault else 0,
            crashed=shard.envs.cores[shard.mates(i).start].has_crashed,
            recording=pack([recording.but(calls=())]),
            not_whole=not_whole.get(0 if shard.saves_as_one else i, ""),
            hashing=HASHING,
            group=Group(key, i, shard.size) if shard.saves_as_one else None,
        ).pack()
    return states


def what_it_lacks(
    recording: Recording, handle: EnvHandle, *spared: Reason, is_vouched: bool = False
) -> str | None:
    """Names the first part of the env that is not in the recording, and that no reset makes anew.

    A reset makes the bodies of Box2D anew, and with a seed all that a known core holds. For
    any other core, the user has to vouch.
    """
    state, first = recording.state, recording.stretches[0].reset
    if state is None:
        return None if handle.is_bare and handle.is_known else "its state was not captured"
    starts_anew = first is not None and (is_vouched or (first.seed is not None and handle.is_known))
    for omission in state.losses((Reason.BOX2D, *spared)):
        if not (omission.in_core and omission.reason is Reason.UNPICKLABLE and starts_anew):
            return str(omission)
    return None
