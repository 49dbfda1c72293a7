"""An env's captured state, as it travels between processes and into files."""

from __future__ import annotations

import enum

import msgspec

from envloom.shared.errors import StateError

VERSION = 1


class OmissionKind(enum.Enum):
    RESOURCE = "resource"  # or a number or a name that stands for one
    TOO_LARGE = "too large"
    UNPICKLABLE = "unpicklable"


class Omission(msgspec.Struct, frozen=True):
    """An attribute that is not in the state. The env that loads it keeps its own."""

    attribute: str
    kind: OmissionKind
    reason: str
    is_loss: bool  # false of a lock, say, or of a data set that is still as it was built


class LayerState(msgspec.Struct, frozen=True):
    name: str
    left_out: tuple[Omission, ...] = ()


class _Version(msgspec.Struct):
    version: int


class EnvState(msgspec.Struct, frozen=True):
    """``layers`` run from the outermost wrapper to the core. ``data`` holds pickles, so loading
    a state trusts it as code is trusted."""

    layers: tuple[LayerState, ...]
    has_core: bool
    data: bytes
    version: int = VERSION
    # A replay sets this: what was still as built is not loaded, since that could undo a fix.
    changes_only: bool = False

    def __repr__(self) -> str:
        return f"<EnvState of {' > '.join(self.names):.200}, {len(self.data)} bytes>"

    @property
    def names(self) -> list[str]:
        return [layer.name for layer in self.layers]

    @property
    def left_out(self) -> dict[str, str]:
        """Why each ``Class.attribute`` is missing. A class that recurs has its layer's index."""
        return {name: omission.reason for name, omission in self._omissions()}

    @property
    def lost(self) -> dict[str, str]:
        """The part of ``left_out`` that may be state."""
        return {name: omission.reason for name, omission in self._omissions() if omission.is_loss}

    @property
    def complete(self) -> bool:
        return not self.lost

    def _omissions(self) -> list[tuple[str, Omission]]:
        names, found = self.names, []
        for index, layer in enumerate(self.layers):
            for omission in layer.left_out:
                label = layer.name if names.count(layer.name) == 1 else f"{layer.name}[{index}]"
                found.append((f"{label}.{omission.attribute}", omission))
        return found

    def pack(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def unpack(cls, packed: bytes) -> EnvState:
        """Unpickles nothing."""
        try:
            version = msgspec.msgpack.decode(packed, type=_Version).version
            if version != VERSION:
                raise StateError(f"the state has version {version}, but this reads {VERSION}")
            return msgspec.msgpack.decode(packed, type=cls)
        except msgspec.DecodeError as error:
            raise StateError(f"these bytes are not a whole env state: {error}") from None
