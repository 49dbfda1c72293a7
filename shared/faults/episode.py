"""An episode is a list of actions, with the learner's calls between them."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from envloom.shared.memory.control import Call
from envloom.shared.memory.fields import Values
from envloom.shared.spaces.leaves import assemble

Seed = int | list[int | None] | np.ndarray | None  # a vector env may have one for each env
DIGEST_PERIOD = 251  # a prime, so that no image's rows line up with it


class NotRecorded(Exception):
    """There is no recording that reaches this point. The message says why."""


class RecordedCall(NamedTuple):
    """This is a ``set_attr`` or ``call``, after ``step`` steps of an episode (-1: before any)."""

    episode: int
    step: int
    kind: str
    name: str
    payload: bytes
    persistent: bool  # a setting, which outlives its episode

    @property
    def call(self) -> Call:
        return Call(self.kind, self.name, self.payload)


class Opening(NamedTuple):
    """In a script, this is where the episode begins."""


class Step(NamedTuple):
    number: int  # of the steps before it
    action: Any


@dataclass(frozen=True)
class Episode:
    """This is the episode of a report, whose steps can be read and edited without unpickling."""

    anchor: bytes  # the packed recordings that lead up to its first step
    steps: int
    actions: list[Values]  # per leaf: an array, or a list of pickles
    digests: list[np.ndarray]  # per array leaf, of the observation that the action answered
    calls: list[RecordedCall] = field(default_factory=list)

    def script(self, space: Space, index: int) -> Iterator[RecordedCall | Opening | Step]:
        """Yields what to do to a new env, in order, for the episode with this index."""
        yield from (call for call in self.calls if call.episode < index)
        yield Opening()
        within = [call for call in self.calls if call.episode >= index]
        yield from steps_and_calls(space, self.steps, self.actions, within)


def steps_and_calls(
    space: Space, steps: int, actions: Sequence[Values], calls: Iterable[RecordedCall]
) -> Iterator[RecordedCall | Step]:
    """Yields them in the order in which they were made."""
    waiting = deque(calls)
    for number in range(steps):
        while waiting and waiting[0].step <= number:
            yield waiting.popleft()
        leaves = (
            pickle.loads(x[number]) if isinstance(x, list) else x[number].copy() for x in actions
        )
        yield Step(number, assemble(space, leaves))
    yield from waiting


def digest_weights(words: int, dtype: np.dtype) -> np.ndarray:
    """An observation's digest is the wrapping dot product of its words with these.

    They are odd, so that a change to any one word shows, and they repeat, so that a large image
    can be summed first. Reports store digests: keep this fixed.
    """
    mixed = (
        np.arange(words, dtype=np.uint64) % np.uint64(DIGEST_PERIOD) + np.uint64(1)
    ) * np.uint64(0x9E3779B97F4A7C15)
    return ((mixed ^ (mixed >> np.uint64(29))) | np.uint64(1)).astype(dtype)


def digest_of(row: np.ndarray, dtype: np.dtype) -> int:
    words = np.frombuffer(row.tobytes(), dtype)
    return int(np.dot(words[None], digest_weights(len(words), dtype))[0])
