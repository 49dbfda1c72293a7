"""Plays a recording on an env. This is the one way in which an env is brought to another's point.

It loads the state and makes the learner's calls, and hands each reset and step to its caller. A
shard checks what those show, and a replay or the debugger stops before the last.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from envloom.server.capture import layers_of
from envloom.server.capture.loader import members
from envloom.server.instances.env_handle import EnvHandle
from envloom.shared.faults.episode import RecordedCall, steps_and_calls
from envloom.shared.state.env_state import Reason
from envloom.shared.state.recording import Recording, Stretch

_PLAIN_NAMES = {
    "checksum": "masks, columns, reward vectors, state_bytes(), or an episode's last obs, rewards "
    "or flags",
    **dict.fromkeys(("phase", "terminated", "truncated"), "flags"),
}
_NOT_TRIED = "none is restored under restore_timeout=0, the default for EnvPool, which has no state"


class NotRestored(Exception):
    """An env has not come to its point. The message says why, alike for all with that trouble."""


def diverged(field: str) -> str:
    """Says that an env showed something else in this field when it was played again."""
    name = field.removeprefix("agent.").removeprefix("vector.").removesuffix("64")
    what = "obs" if name.startswith("obs.") else _PLAIN_NAMES.get(name, name)
    return f"it did not repeat itself when replayed (in {what}); `envloom check` says why"


class Deadline:
    """This ends a restoring that takes too long, and shows the watchdog that it goes on."""

    def __init__(self, beat: memoryview, seconds: float = math.inf) -> None:
        self._time, self._beat = time.monotonic() + seconds, beat
        self._why = "restore_timeout ran out" if seconds else _NOT_TRIED

    def check(self) -> None:
        self._beat[0] += 1
        if time.monotonic() >= self._time:
            raise NotRestored(self._why)


class Move(NamedTuple):
    """A move is a reset or a step that has yet to be made."""

    make: Callable[[], Any]
    stretch: Stretch
    step: int | None  # its number in the stretch; None for the reset


def moves(
    handle: EnvHandle, recording: Recording, episode_seed: int, deadline: Deadline
) -> Iterator[Move]:
    """Yields each move in turn, and does all else that the recording has on the way."""
    calls, last = recording.calls_by_stretch(), recording.stretches[-1]
    handle.repeat([call for call in calls if call.episode < recording.episode])
    if not (handle.was_reset and recording.state) and needs_a_first_reset(handle, recording):
        first = recording.stretches[0].reset
        with contextlib.suppress(*[Exception] * (first is None)):  # it may need unknown options
            handle.reset(episode_seed, first.options if first else None)
        handle.drain_events()
    if recording.state:
        handle.load(recording.state)
    if recording.generators:
        handle.generators.put_back(recording.generators)
    for stretch in recording.stretches:
        if stretch.reset:
            deadline.check()
            yield Move(functools.partial(handle.reset_as, stretch.reset), stretch, None)
        within = [call for call in calls if call.episode >= recording.episode and stretch is last]
        for item in steps_and_calls(handle.action_space, stretch.steps, stretch.actions, within):
            if isinstance(item, RecordedCall):
                handle.repeat([item])
            else:
                deadline.check()
                yield Move(functools.partial(handle.step, item.action), stretch, item.number)


def lead_up(
    handle: EnvHandle, recording: Recording, episode_seed: int, deadline: Deadline
) -> Move | None:
    """Plays a single env unchecked up to the last move, and returns that if there is one.

    An env that has been changed since may end an earlier episode sooner.
    """
    last, ended = recording.stretches[-1], False
    for move in moves(handle, recording, episode_seed, deadline):
        if move.step is None:
            handle.drain_events()
        if move.stretch is last and move.step == (last.steps - 1 if last.steps else None):
            return move
        if move.step is None or not ended:
            ended = any(move.make()[2:4])
    return None


def needs_a_first_reset(handle: EnvHandle, recording: Recording) -> bool:
    """Tells whether the original had a reset behind it that may have started a simulator.

    A whole capture gets none, for that could make up what the capture lacks.
    """
    first, state = recording.stretches[0].reset, recording.state
    if first.seed is None if first else handle.takes_snapshots:
        return True
    for omission in state.omissions if state else ():
        if omission.reason in (Reason.RESOURCE, Reason.STATELESS):
            found: Any = dict(enumerate(layers_of(handle.env))).get(omission.layer)
            for name in omission.path[1:]:
                found = {str(key): x for key, x in members(found).items()}.get(name)
            if found is None:
                return True
    return False
