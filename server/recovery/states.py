"""Turns a shard's envs into saved states, and says what any of those lacks."""

import os
import secrets

import msgpack
from msgspec.structs import replace

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.shards.base import Shard
from envloom.server.slots.rows import Rows
from envloom.server.slots.saved_rows import saved_row
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.memory.control import Stage
from envloom.shared.memory.fields import Total
from envloom.shared.memory.info_codec import decode_infos
from envloom.shared.memory.mailbox import dumps
from envloom.shared.saving.saved_env import Group, Kind, SavedEnv
from envloom.shared.state.env_state import Reason
from envloom.shared.state.recording import Recording, pack

HASHING = os.environ.get("PYTHONHASHSEED", "random"), hash("envloom")


class States:
    """This makes the saved states of one shard."""

    def __init__(self, shard: Shard) -> None:
        self._shard, spec = shard, shard.layout.spec
        self._spaces = hash_bytes(msgpack.packb(spec.identity(bounds=False))), spec.summary()[:400]
        self.server = f"{shard.context.launch.name} {shard.options.seed} {HASHING}"

    def handle(self, i: int) -> EnvHandle:
        """Returns the simulator of env ``i``, which is to blame for a death from now on."""
        first = self._shard.mates(i).start
        self._shard.marker[0] = Stage.CAPTURE.mark(first)
        return self._shard.envs[first]

    def kind(self, i: int) -> Kind:
        return Kind(*self.handle(i).kind(), *self._spaces)

    def wrappers_of(self, i: int) -> Recording:
        """Returns the recording of an env that cannot go on with its episode."""
        handle, first = self.handle(i), self._shard.mates(i).start
        state = handle.capture(core=False) if i == first else None
        return Recording(state, calls=self._shard.envs.log.settings(first))

    def saved(self, rows: Rows, recordings: dict[int, Recording]) -> dict[int, SavedEnv]:
        shard, states = self._shard, {}
        infos = decode_infos(rows.step_infos[0]), decode_infos(rows.reset_infos[0])
        steps = int(rows.totals[Total.STEPS] + rows.totals[Total.EARLIER_STEPS])
        for i, recording in recordings.items():
            pair, fault = [each.get(i) for each in infos], shard.pending.get(shard.blamed(i))
            states[i] = SavedEnv(
                self.kind(i),
                self.server,
                rows.episode_index[i],
                saved_row(shard.layout, rows, i),
                shard.extras.discovered(),
                steps,
                infos=dumps(pair) if any(pair) else b"",
                calls=list(recording.calls),
                pending=fault.code if fault else 0,
                crashed=shard.mates(i).start in shard.envs.crashed,
                recording=pack([recording.but(calls=())]),
                hashing=HASHING,
            )
        return states

    def grouped(self, states: dict[int, SavedEnv]) -> dict[int, SavedEnv]:
        key, size = secrets.randbits(63), self._shard.size
        return {i: replace(x, group=Group(key, i, size)) for i, x in states.items()}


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
