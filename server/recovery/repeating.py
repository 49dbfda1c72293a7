"""Decides which envs may take their steps again: those that are known, vouched for or shown.

A step that is taken again must touch nothing outside its process but logs, or the world would get
it twice. Any other env loses its episode.
"""

from collections.abc import Callable, Iterable, Iterator

from envloom.server.recovery.rehearsal import Outcome, Rehearsal, rehearse
from envloom.server.shards.base import Shard
from envloom.shared.memory.control import IDLE_MARK, Stage, read_mark

_CURES = (
    "Pass repeatable=True if a step may be taken twice, or isolate=True, "
    "so that no env has a neighbour to lose its episode to."
)
MAY_END = Stage.CLOSE.mark()  # under this marker, a rehearsal may end before its `play` returns

Lost = dict[int, str]  # why, for each env
Play = Callable[[set[int], memoryview], Lost | None]


def doubted(shard: Shard, envs: Iterable[int]) -> set[int]:
    """Returns those of these built envs that are neither known nor vouched for."""
    return {i for i in envs if not (shard.options.repeatable or shard.envs[i].is_known)}


def refusals(shard: Shard, doubtful: set[int], play: Play) -> Lost:
    """Says why, for each of these envs that must not be played again.

    ``play(left_out, marker)`` sets the marker around each call into an env. It is rehearsed until
    it has no effect, since leaving one env out may change what another does. The envs that it
    returns are lost anyway, and so are refused too.
    """
    refused: Lost = {}
    beat, seconds = shard.context.beat, max(shard.options.restore_timeout, 1.0)

    def work(rehearsal: Rehearsal) -> Iterator[Lost]:
        try:
            yield play(set(refused), rehearsal.marker) or {}
        finally:
            rehearsal.marker[0] = IDLE_MARK  # an exception that comes this far is no one env's

    while left := doubtful - refused.keys():
        outcome = rehearse(work, beat=beat, seconds=seconds, envs=len(left))
        if not (found := _culprits(outcome, left)):
            return refused | next(iter(outcome.results), {})
        for i, why in found.items():
            refused[i] = f"its steps were not taken again, as {why}. {_CURES}"
    return refused


def _culprits(outcome: Outcome, envs: set[int]) -> Lost:
    """Finds the envs that had an effect or failed. What is no one env's counts against all."""
    troubles, found = outcome.effects, Lost()
    is_excused = outcome.died and outcome.marker & ~0xFFFF_FFFF == MAY_END
    if outcome.failure and not (troubles or is_excused):
        troubles = {outcome.marker: outcome.failure}
    for marker, why in troubles.items():
        stage, i = read_mark(marker)
        found = dict.fromkeys([i] if stage != Stage.IDLE and i in envs else envs, why) | found
    return found
