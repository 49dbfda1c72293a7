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


class Bond(msgspec.Struct, frozen=True):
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
    bond: Bond | None = None
    generators: bytes = b""  # the worker's global ones, with its first env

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


class Take(NamedTuple):
    """An env's part in an ASIDE command that saves. The reply has its packed state."""

    whole_pool: bool


class Put(NamedTuple):
    """An env's part in a LOAD command, and in the ASIDE before it, which asks whether it fits."""

    state: bytes
    shown: Shown


class Unfit(NamedTuple):
    """The answer to such an ASIDE, in place of a state or of None."""

    why: str
    is_bond: bool = False  # the state loads, but its env would not go on exactly
