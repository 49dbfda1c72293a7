"""What the journal knows of one env: enough to bring a new one to the same point."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from envloom.shared.memory.control import Call
from envloom.shared.memory.fields import Values
from envloom.shared.spaces.leaves import assemble

Seed = int | list[int | None] | np.ndarray | None  # a vector env may have one for each env
DIGEST_PERIOD = 251  # a prime, so that no image's rows line up with it


class RecordedCall(NamedTuple):
    """A ``set_attr`` or ``call``, made after ``step`` steps of an episode (-1: before any)."""

    episode: int
    step: int
    kind: str
    name: str
    payload: bytes
    persistent: bool  # a setting, which outlives its episode

    @property
    def call(self) -> Call:
        return Call(self.kind, self.name, self.payload)


class EarlierEpisode(NamedTuple):
    """One of those between an env's captured state and the reset of an anchor."""

    seed: Seed
    options: bytes | None
    steps: int
    actions: list[Values]  # as an ``Episode`` has them

    def each_action(self, space: Space) -> Iterator[Any]:
        played = Episode(b"", self.steps, self.actions, [])
        return (played.action(space, step) for step in range(self.steps))


class Anchor(NamedTuple):
    """All that a reset depends on."""

    seed: Seed
    options: bytes | None  # pickled
    generator: Any = None  # before an unseeded reset: the env's RNG, or its state
    snapshot: Any = None  # the env's own, in reports of version 1
    state: bytes | None = None  # a packed ``EnvState``, from before the lead-in
    lead_in: tuple[EarlierEpisode, ...] = ()
    # With this, no reset follows: the state is from within the episode, and this is its row there.
    midway: dict[str, bytes] | None = None

    @property
    def first_reset(self) -> Anchor | EarlierEpisode:
        """The one that follows the state."""
        return self.lead_in[0] if self.lead_in else self

    def pack(self) -> bytes:
        """A pickle of a plain tuple: reports store it, so it names nothing of envloom."""
        midway = () if self.midway is None else (self.midway,)
        return pickle.dumps((*self[:5], tuple(map(tuple, self.lead_in)), *midway), 5)

    @classmethod
    def unpack(cls, packed: bytes) -> Anchor:
        anchor = cls(*pickle.loads(packed))
        return anchor._replace(lead_in=tuple(map(EarlierEpisode._make, anchor.lead_in)))


class Reset(NamedTuple):
    anchor: bytes  # packed


class Step(NamedTuple):
    number: int  # of the steps before it
    action: Any


@dataclass(frozen=True)
class Episode:
    """An episode so far. Every array has one entry per step."""

    anchor: bytes  # a packed ``Anchor``; of a batched shard, its pickled history
    steps: int
    actions: list[Values]  # per leaf: an array, or a list of pickles
    digests: list[np.ndarray]  # per array leaf, of the observation that the action answered
    calls: list[RecordedCall] = field(default_factory=list)

    def script(
        self, action_space: Space, episode_index: int
    ) -> Iterator[RecordedCall | Reset | Step]:
        """What to do to a new env, in order. Calls made after the last step come last."""
        yield from (call for call in self.calls if call.episode < episode_index)
        yield Reset(self.anchor)
        within = deque(call for call in self.calls if call.episode >= episode_index)
        for number in range(self.steps):
            while within and within[0].step <= number:
                yield within.popleft()
            yield Step(number, self.action(action_space, number))
        yield from within

    def action(self, space: Space, step: int) -> Any:
        return assemble(
            space,
            (
                pickle.loads(x[step]) if isinstance(x, list) else x[step].copy()
                for x in self.actions
            ),
        )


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
