"""A saved state is what ``Pool.get_state`` returns. docs/formats.md has the format."""

from __future__ import annotations

import enum
from typing import NamedTuple

import msgspec

from envloom.shared.envelope import Envelope
from envloom.shared.errors import StateError
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.state import legacy
from envloom.shared.state.recording import Recording, unpack

VERSION = 2
OWN = b"own"  # answers for a state of the same server that fits, as will all of its `sort`
_ENVELOPE = Envelope(b"ENVLOOMS", VERSION, "a state from get_state", StateError)


class Kind(msgspec.Struct, frozen=True):
    """This is what a state and the env that takes it must share."""

    layers: tuple[str, ...]  # class names, from the outermost wrapper
    id: str  # Gymnasium's, or empty
    spaces: int  # a hash
    summary: str  # of the spaces

    def __str__(self) -> str:
        return f"{self.id or self.layers[-1]} ({' > '.join(self.layers):.300})"


class Group(msgspec.Struct, frozen=True):
    """This is a state's place among those of one vector env, which load only together."""

    key: int  # the same for all of them
    place: int
    size: int


class SavedEnv(msgspec.Struct, frozen=True):
    """This is an env's recording, with all that the pool keeps for it."""

    kind: Kind
    server: str  # which took it
    episode_index: int
    row: dict[str, bytes]  # the slot's fields
    discovered: list[int]
    shard_steps: int
    infos: bytes  # a pickle of the row's two: the step's and the reset's
    calls: list[RecordedCall]
    pending: int  # the status of a fault that its next step has yet to show
    crashed: bool
    recording: bytes  # packed, without the calls and the row
    not_whole: str = ""  # why it has only the wrappers, and the cure
    hashing: tuple[str, int] | None = None  # its worker's PYTHONHASHSEED, and a string's hash there
    group: Group | None = None
    generators: bytes = b""  # only in version 1: the worker's global ones, with its first env
    version: int = VERSION

    @property
    def sort(self) -> object:
        """This is all that decides whether it fits an env of the server that took it."""
        return self.kind, self.server, *self.row, self.group, self.not_whole

    def pack(self) -> bytes:
        return _ENVELOPE.pack(msgspec.msgpack.encode(self))

    @classmethod
    def unpack(cls, packed: bytes) -> SavedEnv:
        """Checks and decodes a state of any version. It unpickles nothing."""
        version, body = _ENVELOPE.unpack(packed, "the value")
        try:
            if version == 1:
                body = memoryview(
                    msgspec.msgpack.encode(legacy.saved_fields(msgspec.msgpack.decode(body)))
                )
            return msgspec.msgpack.decode(body, type=cls)
        except (msgspec.DecodeError, KeyError, TypeError) as error:
            raise StateError(f"the state is malformed: {error}") from None

    def unpickle_recording(self, state_by: str = "auto") -> Recording:
        if self.version == 1:
            old = legacy.recording_of_state(self.recording, self.kind.layers, self.row, self.calls)
            if old.moves and old.state and state_by == "replay":  # it held its core's handles too
                return old.but(state=old.state.only_wrappers())
            return old if old.moves else old.but(generators=self.generators)
        (recording,) = unpack(self.recording)
        goes_on = recording.stretches[0].reset is None and not recording.moves
        return recording.but(calls=self.calls, row=self.row if goes_on else recording.row)


class Shown(enum.Enum):
    """Says what the row of an env shows when it has been given a state."""

    AS_RESET = enum.auto()  # no transition
    AS_IT_WAS = enum.auto()
    UNTOUCHED = enum.auto()  # the state is its own, for an engine that loads all its envs at once


class Purpose(enum.Enum):
    """Says why states are taken, and so what becomes of one that is not shown to be whole."""

    BRANCH = enum.auto()  # it is refused
    CHECKPOINT = enum.auto()  # it has only the wrappers, and says why
    RECYCLING = enum.auto()  # the same, and a list that has grown too large may stay behind
    WRAPPERS = enum.auto()  # each has only the wrappers, so nothing is rehearsed


class Take(NamedTuple):
    """This is an env's part in an ASIDE command that saves. The reply has its packed state."""

    purpose: Purpose


class Put(NamedTuple):
    """This is an env's part in a LOAD command, and in the ASIDE that asks whether it fits."""

    state: bytes
    shown: Shown
    anew: bool = False  # only its wrappers are loaded, and it begins an episode as COLLATERAL


class Misfit(enum.Enum):
    """Says in which way a state does not fit."""

    REFUSED = enum.auto()  # it cannot be loaded
    APART = enum.auto()  # it goes on exactly only beside the other states of its group
    NOT_WHOLE = enum.auto()  # it can be loaded only with ``Put.anew``


class Unfit(NamedTuple):
    """This answers such an ASIDE, in place of a state, of ``OWN`` or of None."""

    why: str
    misfit: Misfit = Misfit.REFUSED
