"""This is the one table that says what follows from each event in each phase. It does no I/O.

docs/architecture.md draws it. ``Episodes`` writes its answers into the rows.
"""

from enum import Enum, auto
from typing import NamedTuple

from envloom.shared.memory.fields import Phase


class Event(Enum):
    # One of these happens to each env in a step.
    STEPPED = auto()
    FINISHED = auto()  # its step ended the episode
    FAULTED = auto()  # in its step, or in a call before it
    FLAGGED = auto()  # an engine took the step, and reports a fault of its own
    LOST = auto()  # through no fault of its own
    WAITED = auto()  # it has no episode to step
    # These lead to a new episode.
    RESET_ASKED = auto()
    BEGUN = auto()
    RESET_FAILED = auto()
    GAVE_UP = auto()  # too many resets failed in one command, so the next one tries again


class Shows(Enum):
    """This is what a row shows of the step. The status is the event's, if it has one."""

    STEP = auto()  # the env's own outputs
    LAST_STEP = auto()  # the same, with the final observation; the episode is counted
    SPOILT_STEP = auto()  # the engine's own outputs, which end the episode and are not valid
    CUT = auto()  # truncated and not valid, with the last good observation
    NO_STEP = auto()  # no reward, no flags, not valid
    RETIRED = auto()  # the same, with that status
    UNCHANGED = auto()  # the step before the reset stands, and so does its status


class Transition(NamedTuple):
    phase: Phase
    shows: Shows
    resets: bool  # whether the env is reset within the same command


PLAYING = (Phase.RUNNING, Phase.FRESH)
RESTING = (Phase.ENDED, Phase.BROKEN)
_NEVER, _SAME_STEP, _ALWAYS = (), ("same_step",), ("same_step", "next_step", "disabled")

_TABLE = {
    (phase, event): (after, shows, modes)
    for phases, events, after, shows, modes in (
        # from, on, to, what the row shows, and under which autoreset modes a reset follows
        (PLAYING, [Event.STEPPED], Phase.RUNNING, Shows.STEP, _NEVER),
        (PLAYING, [Event.FINISHED], Phase.ENDED, Shows.LAST_STEP, _SAME_STEP),
        (PLAYING, [Event.FLAGGED], Phase.BROKEN, Shows.SPOILT_STEP, _SAME_STEP),
        (PLAYING, [Event.FAULTED, Event.LOST], Phase.BROKEN, Shows.CUT, _SAME_STEP),
        (RESTING, [Event.FAULTED, Event.LOST], Phase.BROKEN, Shows.NO_STEP, _ALWAYS),
        (RESTING, [Event.WAITED], None, Shows.NO_STEP, _ALWAYS),
        ([Phase.RETIRED], [Event.WAITED, Event.FAULTED, Event.LOST], None, Shows.RETIRED, _NEVER),
        (Phase, [Event.RESET_ASKED], None, Shows.NO_STEP, _ALWAYS),
        (Phase, [Event.BEGUN], Phase.FRESH, Shows.UNCHANGED, _NEVER),
        (Phase, [Event.RESET_FAILED], Phase.BROKEN, Shows.UNCHANGED, _ALWAYS),
        (Phase, [Event.GAVE_UP], Phase.BROKEN, Shows.UNCHANGED, _NEVER),
    )
    for phase in phases
    for event in events
}


def transition(phase: int, event: Event, autoreset: str, *, retire: bool = False) -> Transition:
    """Looks an event up, or raises KeyError. With ``retire``, the env is not reset again."""
    after, shows, modes = _TABLE[Phase(phase), event]
    if retire:
        return Transition(
            Phase.RETIRED, Shows.RETIRED if event is Event.RESET_ASKED else shows, False
        )
    return Transition(Phase(phase) if after is None else after, shows, autoreset in modes)
