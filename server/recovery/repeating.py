"""Decides which envs may take their steps again: those that are known, vouched for or shown.

A step that is taken again must touch nothing outside its process but logs, or the world would get
it twice. Any other env loses its episode.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from typing import NoReturn

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.recovery.rehearsal import Outcome, Rehearsal, rehearse
from envloom.shared.memory.control import IDLE_MARK, Stage, read_mark
from envloom.shared.options import Options

_CURES = (
    "Pass repeatable=True if a step may be taken twice, or isolate=True, "
    "so that no env has a neighbour to lose its episode to."
)
_OF_AN_ENV = (Stage.STEP, Stage.RESET, Stage.CALL, Stage.BUILD, Stage.RESTORE, Stage.CAPTURE)
_FINISHED = Stage.CLOSE.mark()

Play = Callable[[set[int], memoryview], Iterator[object] | dict[int, str] | None]


def refusals(
    handles: Mapping[int, EnvHandle], options: Options, beat: memoryview, play: Play
) -> dict[int, str]:
    """Says why, for each of these envs that must not be played again.

    ``play(envs, marker)`` plays some of them, and sets the marker around each call into one. It is
    rehearsed until it has no effect, since leaving one env out may change what another does. If it
    returns a dict, that says why each env in it is lost anyway, and so is not played for real.
    """
    doubtful = {i for i, handle in handles.items() if not (options.repeatable or handle.is_known)}
    refused: dict[int, str] = {}
    seconds = max(options.restore_timeout, 1.0)

    def work(rehearsal: Rehearsal) -> Iterator[dict[int, str]]:
        try:
            played = play(handles.keys() - refused.keys(), rehearsal.marker)
            for _ in played or ():
                rehearsal.beat[0] += 1
        finally:
            rehearsal.marker[0] = IDLE_MARK  # an exception that comes this far is no one env's
        yield played if isinstance(played, dict) else {}

    while left := doubtful - refused.keys():
        outcome = rehearse(work, beat=beat, seconds=seconds, envs=len(left))
        if not (found := _culprits(outcome, left)):
            return refused | (outcome.results[0] if outcome.results else {})
        for i, why in found.items():
            refused[i] = f"its steps were not taken again, as {why}. {_CURES}"
    return refused


def finish_early(marker: memoryview) -> NoReturn:
    """Ends a rehearsal's ``play`` from inside a command, where an exception would be an env's."""
    marker[0] = _FINISHED
    os._exit(0)


def _culprits(outcome: Outcome, envs: set[int]) -> dict[int, str]:
    """What cannot be pinned on one env counts against all."""
    failed = outcome.failure and outcome.marker != _FINISHED and not outcome.effects
    troubles = {outcome.marker: str(outcome.failure)} if failed else outcome.effects
    found: dict[int, str] = {}
    for marker, why in troubles.items():
        stage, i = read_mark(marker)
        is_one = stage in _OF_AN_ENV and i in envs
        found = dict.fromkeys([i] if is_one else envs, why) | found
    return found
