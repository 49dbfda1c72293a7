"""Plays a recording on an env. This is the one way in which an env is brought to another's point.

It loads the state and makes the learner's calls, and hands each reset and step to its caller. A
shard checks what those show, and a replay or the debugger stops before the last.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from envloom.server.capture import layers_of
from envloom.server.capture.loader import members
from envloom.server.instances.env_handle import EnvHandle
from envloom.server.instances.live_envs import apply_calls
from envloom.shared.faults.episode import RecordedCall, steps_and_calls
from envloom.shared.state.env_state import Reason
from envloom.shared.state.recording import Recording, Stretch


class Move(NamedTuple):
    """A move is a reset or a step that has yet to be made."""

    make: Callable[[], Any]
    stretch: Stretch
    step: int | None  # its number in the stretch; None for the reset


def moves(handle: EnvHandle, recording: Recording, episode_seed: int) -> Iterator[Move]:
    """Yields each move in turn, and does all else that the recording has on the way."""
    calls, last = recording.calls_by_stretch(), recording.stretches[-1]
    apply_calls(handle, [call for call in calls if call.episode < recording.episode])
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
            yield Move(functools.partial(handle.reset_as, stretch.reset), stretch, None)
        within = [call for call in calls if call.episode >= recording.episode and stretch is last]
        for item in steps_and_calls(handle.action_space, stretch.steps, stretch.actions, within):
            if isinstance(item, RecordedCall):
                apply_calls(handle, [item])
            else:
                yield Move(functools.partial(handle.step, item.action), stretch, item.number)


def lead_up(
    handle: EnvHandle, recording: Recording, episode_seed: int, beat: Callable[[], object]
) -> Move | None:
    """Plays a single env unchecked up to the last move, and returns that if there is one.

    An env that has been changed since may end an earlier episode sooner.
    """
    last, ended = recording.stretches[-1], False
    for move in moves(handle, recording, episode_seed):
        beat()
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
