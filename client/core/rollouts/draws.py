"""A policy's randomness. It depends only on the seed, the shard and the step's number, so that a
worker that replaces another draws the same.
"""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from envloom.shared.fingerprints import episode_seed

_APART = 0x706F_6C69_6379 << 16  # from the envs' own seeds


class _Global(NamedTuple):
    save: Callable[[], Any]
    put_back: Callable[[Any], object]
    seed: Callable[[int], object]
    position: Callable[[], object]  # which any draw changes


def _globals() -> list[_Global]:
    found = [
        _Global(random.getstate, random.setstate, random.seed, random.getstate),
        _Global(np.random.get_state, np.random.set_state, np.random.seed, _numpy_position),
    ]
    if torch := sys.modules.get("torch"):
        own = torch.default_generator
        found.append(
            _Global(
                own.get_state,
                own.set_state,
                own.manual_seed,
                lambda: own.get_state().numpy().tobytes(),
            )
        )
    return found


def _numpy_position() -> object:
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2:]


class Draws:
    """For one rollout. The global generators are the envs', so a policy that uses one borrows it.

    Borrowing all three costs as much as a small policy. The first step shows which are used.
    """

    def __init__(self, seed: int, env_id: int) -> None:
        self._key = seed ^ _APART, env_id
        self._bits = np.random.Philox(key=np.array(self._key, np.uint64))
        self._rng, self._start = np.random.Generator(self._bits), self._bits.state
        self._used: list[_Global] | None = None

    def borrowed(self, draw: int) -> contextlib.AbstractContextManager[None]:
        """A context that seeds the global generators, and then puts them back."""
        return _seeded(_globals(), episode_seed(*self._key, ~draw & 0xFFFF_FFFF))

    def generator(self, draw: int) -> np.random.Generator:
        """Return the policy's ``rng`` for a step."""
        self._start["state"]["counter"][3] = draw
        self._bits.state = self._start
        return self._rng

    def call(self, policy: Callable[..., Any], batch: object, draw: int) -> Any:
        self.generator(draw)
        if self._used == []:
            return policy(batch, self._rng)
        borrowed = self._used or _globals()
        with _seeded(borrowed, episode_seed(*self._key, draw) & 0xFFFF_FFFF):
            before = [] if self._used else [each.position() for each in borrowed]
            result = policy(batch, self._rng)
            if self._used is None and len(borrowed) == len(_globals()):
                pairs = zip(borrowed, before, strict=True)
                self._used = [each for each, then in pairs if each.position() != then]
        # Otherwise it has just imported torch, whose generator had no seed.
        return result if self._used is not None else self.call(policy, batch, draw)


@contextlib.contextmanager
def _seeded(generators: list[_Global], seed: int) -> Iterator[None]:
    saved = [each.save() for each in generators]
    try:
        for each in generators:
            each.seed(seed)
        yield
    finally:
        for each, state in zip(generators, saved, strict=True):
            each.put_back(state)
