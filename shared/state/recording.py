"""A recording is all that brings a new env to where another stands: a state, then what was played.

The journal gives one for a rebuild and for a report, and ``get_state`` gives one to the learner.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np

from envloom.shared.events import Event
from envloom.shared.faults.episode import RecordedCall, Seed
from envloom.shared.memory.fields import Values
from envloom.shared.state.env_state import EnvState


class Reset(NamedTuple):
    """This is all that a reset depends on, besides the env's state."""

    seed: Seed
    options: bytes | None = None  # pickled
    generator: Any = None  # before an unseeded reset: the core's generator, or its state
    snapshot: Any = None  # the env's own, which only reports of version 1 have


class Stretch(NamedTuple):
    """A stretch is a reset and the steps after it. Without a reset, they go on from the state.

    Each sequence has an entry for each step. The last three are what the env showed, where known.
    """

    reset: Reset | None = None
    steps: int = 0
    actions: Sequence[Values] = ()  # for each leaf: an array, or a list of pickles
    digests: Sequence[np.ndarray] = ()  # for each array leaf, of the observation before the step
    rewards: Sequence[Any] = ()  # NaN where it is not known
    ends: Sequence[np.ndarray] = ()  # of a vector env's first rows

    def followed_by(self, later: Stretch) -> Stretch:
        if not self.steps:
            return later._replace(reset=self.reset)

        def both(one: Values, other: Values) -> Values:
            return one + other if isinstance(one, list) else np.concatenate([one, other])

        actions, digests = (
            map(both, self.actions, later.actions),
            map(both, self.digests, later.digests),
        )
        rewards = [*(self.rewards or [np.nan] * self.steps), *later.rewards]
        return Stretch(self.reset, self.steps + later.steps, [*actions], [*digests], rewards)


class Checksum(NamedTuple):
    """This is the running check of what an env gave, after so many of a recording's moves."""

    moves: int = 0
    value: int = 0
    events: Sequence[Event] = ()  # those that its row showed then


@dataclass(frozen=True)
class Recording:
    """This is a captured state, and the stretches that were played from it.

    A *move* is one reset or one step. A vector env has one recording for all its rows.
    """

    state: EnvState | None = None
    stretches: Sequence[Stretch] = (Stretch(),)
    episode: int = 0  # the index of the last stretch's
    skipped: int = 0  # that episode's steps before the stretch
    calls: Sequence[RecordedCall] = ()  # the settings of earlier episodes, and that episode's own
    generators: bytes = b""  # the env's own global ones, as they were with the state
    checksum: Checksum = Checksum()  # noqa: RUF009
    row: dict[str, bytes] | None = None  # the env's own at the state, if no reset follows that
    shard_rows: dict[str, np.ndarray] = field(default_factory=dict)  # a whole shard's, at the end
    pickled_env: bytes | None = None  # for a vector env, in reports of version 1

    @property
    def moves(self) -> int:
        return sum(x.steps + (x.reset is not None) for x in self.stretches)

    def but(self, **changes: Any) -> Recording:
        """Returns a copy with these fields changed, sooner than ``dataclasses.replace`` would."""
        changed = object.__new__(Recording)
        vars(changed).update(vars(self), **changes)
        return changed

    def calls_by_stretch(self) -> list[RecordedCall]:
        """Returns the calls, with their steps counted from the start of the last stretch."""
        return [call._replace(step=max(call.step - self.skipped, 0)) for call in self.calls]


def pack(recordings: Sequence[Recording]) -> bytes:
    """Pickles them as plain values under their names, since files hold these bytes."""
    return pickle.dumps([_plain(recording) for recording in recordings], 5)


def _plain(recording: Recording) -> dict[str, Any]:
    return vars(recording) | {
        "state": recording.state and msgspec.msgpack.encode(recording.state),
        "stretches": [(x.reset and tuple(x.reset), *x[1:]) for x in recording.stretches],
        "calls": list(map(tuple, recording.calls)),
        "checksum": tuple(recording.checksum),
    }


def unpack(packed: bytes) -> list[Recording]:
    return list(map(from_plain, pickle.loads(packed)))


def from_plain(plain: dict[str, Any]) -> Recording:
    typed: dict[str, Any] = {
        "state": plain["state"] and msgspec.msgpack.decode(plain["state"], type=EnvState),
        "stretches": [Stretch(x[0] and Reset(*x[0]), *x[1:]) for x in plain["stretches"]],
        "calls": list(map(RecordedCall._make, plain["calls"])),
        "checksum": Checksum(*plain["checksum"]),
    }
    return Recording(**plain | typed)
