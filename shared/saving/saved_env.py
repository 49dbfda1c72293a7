"""One env's saved state, as ``Pool.get_state`` returns it. docs/checkpoints.md has the format."""

from __future__ import annotations

import enum
from typing import NamedTuple

import msgspec

from envloom.shared.envelope import Envelope
from envloom.shared.errors import StateError
from envloom.shared.faults.episode import RecordedCall

VERSION = 1
_ENVELOPE = Envelope(b"ENVLOOMS", VERSION, "a state from get_state", StateError)


class Kind(msgspec.Struct, frozen=True):
    """What a state and the env that takes it must share."""

    layers: tuple[str, ...]  # class names, from the outermost wrapper
    id: str  # Gymnasium's, or empty
    spaces: int  # a hash
    summary: str  # of the spaces

    def __str__(self) -> str:
        return f"{self.id or self.layers[-1]} ({' > '.join(self.layers):.300})"


class Group(msgspec.Struct, frozen=True):
    """Of a state that goes on exactly only beside those of the envs that shared its worker."""

    why: str
    key: int  # the same for all of them
    place: int
    size: int


class SavedEnv(msgspec.Struct, frozen=True):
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
    way: bytes  # a pickle of what brings an env there, in a form that is its shard kind's
    replays: bool  # whether that takes steps
    group: Group | None = msgspec.field(default=None, name="bond")
    generators: bytes = b""  # the worker's global ones, with its first env
    not_whole: str = ""  # why it has only the wrappers, and the cure

    def pack(self) -> bytes:
        return _ENVELOPE.pack(msgspec.msgpack.encode(self))

    @classmethod
    def unpack(cls, packed: bytes) -> SavedEnv:
        """Unpickles nothing."""
        _, body = _ENVELOPE.unpack(packed, "the value")
        try:
            return msgspec.msgpack.decode(body, type=cls)
        except msgspec.DecodeError as error:
            raise StateError(f"the state is malformed: {error}") from None


class Shown(enum.Enum):
    """What the row of an env shows when it has been given a state."""

    AS_RESET = enum.auto()  # no transition
    AS_IT_WAS = enum.auto()
    UNTOUCHED = enum.auto()  # the state is its own, for an engine that loads all its envs at once


class Purpose(enum.Enum):
    """Says why states are taken, and so what becomes of one that is not shown to be whole."""

    BRANCH = enum.auto()  # it is refused
    CHECKPOINT = enum.auto()  # it has only the wrappers, and says why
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
    """This answers such an ASIDE, in place of a state or of None."""

    why: str
    misfit: Misfit = Misfit.REFUSED
