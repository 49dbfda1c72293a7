"""Reads the recordings in a report's anchor, with as much of their state as a replay is to load."""

import enum

from envloom.shared.state.legacy import recordings_of_anchor
from envloom.shared.state.recording import Recording


class Loading(str, enum.Enum):
    CHANGED = "changed"  # what was still as built stays as today's code builds it
    ALL = "all"  # for a constructor that draws at random
    NOTHING = "nothing"  # for an env that the state no longer fits


def recordings_in(anchor: bytes, loading: Loading = Loading.ALL) -> list[Recording]:
    """Unpickles the anchor, but not the state in it."""
    first, *others = recordings_of_anchor(anchor)
    if first.state and loading is Loading.CHANGED:
        first = first.but(state=first.state.only_changes())
    elif loading is Loading.NOTHING:
        first = without_state(first)
    return [first, *others]


def without_state(recording: Recording) -> Recording:
    """Returns the last stretch alone, unless that goes on from the state with no reset."""
    if recording.stretches[-1].reset is None:
        return recording
    return recording.but(state=None, stretches=recording.stretches[-1:], generators=b"")


def lacks(recording: Recording) -> dict[str, str] | None:
    """Says why each part that may be state is not in the recording. None if it has no state."""
    return {x.name: x.why for x in recording.state.losses()} if recording.state else None
