"""An env's captured state is what its layers hold, with a list of what had to be left out."""

from __future__ import annotations

import enum
from collections.abc import Collection

import msgspec


class Reason(enum.Enum):
    """Says why an attribute is not in a state. Files hold the values."""

    STATELESS = "stateless"  # such as a lock, or a log
    UNCHANGED = "unchanged"  # it is too large, but every new env has it
    RESOURCE = "resource"  # a thread, process, connection or mapping, which a new env makes itself
    BOX2D = "box2d"
    LASTING_WORLD = "lasting world"
    GROWN = "grown"
    TOO_LARGE = "too large"
    UNPICKLABLE = "unpicklable"


_WORDS = {
    Reason.STATELESS: "is a {}, which has no say in what the env does",
    Reason.UNCHANGED: "is larger than {} bytes, and is as it was built",
    Reason.RESOURCE: "is a {}, which cannot leave its process",
    Reason.BOX2D: "holds a part of a Box2D world",
    Reason.LASTING_WORLD: "is a Box2D world that outlives an episode, and cannot be copied",
    Reason.GROWN: "is a list that has grown past {} bytes",
    Reason.TOO_LARGE: "is larger than {} bytes, and has changed since the build",
    Reason.UNPICKLABLE: "cannot be pickled: {}",
}
_NO_LOSS = (Reason.STATELESS, Reason.UNCHANGED, Reason.RESOURCE)


class Omission(msgspec.Struct, frozen=True):
    """An omission is an attribute that is not in the state. An env that loads it keeps its own."""

    path: tuple[str, ...]  # its layer's class, and the attributes and keys that lead to it
    reason: Reason
    detail: str
    layer: int
    in_core: bool

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def why(self) -> str:
        return _WORDS[self.reason].format(self.detail)

    def __str__(self) -> str:
        return f"{self.name} {self.why}"


class EnvState(msgspec.Struct, frozen=True):
    """This is an env's captured state. ``data`` holds pickles, so it is trusted as code is."""

    layers: tuple[str, ...]  # class names, from the outermost wrapper to the core
    data: bytes
    omissions: tuple[Omission, ...] = ()
    has_core: bool = True  # without it, only wrappers' attributes and layers' own snapshots load
    changes_only: bool = False  # with it, what was still as built stays as the new env built it
    is_known: bool = False  # its env was, so one that is known stays so with it

    def __repr__(self) -> str:
        return f"<EnvState of {' > '.join(self.layers):.200}, {len(self.data)} bytes>"

    def losses(self, spared: Collection[Reason] = ()) -> list[Omission]:
        """Lists the omissions that may be state, but for those with a ``spared`` reason."""
        return [
            x
            for x in self.omissions
            if x.reason not in _NO_LOSS and x.reason not in spared and self._is_loaded(x)
        ]

    @property
    def holds_box2d(self) -> bool:
        return any(x.reason in (Reason.BOX2D, Reason.LASTING_WORLD) for x in self.omissions)

    def _is_loaded(self, omission: Omission) -> bool:
        return self.has_core or not omission.in_core

    def only_changes(self) -> EnvState:
        """Returns a state that leaves a new env the handles and paths that it made for itself."""
        return msgspec.structs.replace(self, changes_only=True)

    def only_wrappers(self) -> EnvState:
        """Returns a state that does that too, and leaves the core alone."""
        return msgspec.structs.replace(self, has_core=False, changes_only=True)
