"""A policy's randomness. It depends only on the seed, the shard and the step's number, so that a
worker that replaces another draws the same.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from envloom.shared.fingerprints import episode_seed
from envloom.shared.generators import GlobalGenerator, global_generators
from envloom.shared.own_generators import SetAside, positions

_APART = 0x706F_6C69_6379 << 16  # from the envs' own seeds


class Draws:
    """For one rollout. The global generators are the envs', so a policy that uses one borrows it.

    Seeding all three costs as much as a small policy. The first step shows which are used.
    """

    def __init__(self, seed: int, env_id: int) -> None:
        self._key = seed ^ _APART, env_id
        self._bits = np.random.Philox(key=np.array(self._key, np.uint64))
        self._rng, self._start = np.random.Generator(self._bits), self._bits.state
        self._used: list[GlobalGenerator] | None = None
        self._aside = SetAside()

    def borrowed(self, draw: int) -> contextlib.AbstractContextManager[None]:
        """A context that seeds the global generators, and then puts them back."""
        seed = episode_seed(*self._key, ~draw & 0xFFFF_FFFF)
        return _seeded(SetAside(), global_generators(), seed)

    def generator(self, draw: int) -> np.random.Generator:
        """Return the policy's ``rng`` for a step."""
        self._start["state"]["counter"][3] = draw
        self._bits.state = self._start
        return self._rng

    def call(self, policy: Callable[..., Any], batch: object, draw: int) -> Any:
        self.generator(draw)
        if self._used == []:
            return policy(batch, self._rng)
        borrowed = self._used or global_generators()
        with _seeded(self._aside, borrowed, episode_seed(*self._key, draw) & 0xFFFF_FFFF):
            before = [] if self._used else positions()
            result = policy(batch, self._rng)
            if self._used is None and len(borrowed) == len(global_generators()):
                found = zip(borrowed, before, positions(), strict=True)
                self._used = [each for each, then, now in found if now != then]
                self._aside = SetAside([each.name for each in self._used])
        # Otherwise it has just imported torch, whose generator had no seed.
        return result if self._used is not None else self.call(policy, batch, draw)


@contextlib.contextmanager
def _seeded(aside: SetAside, generators: list[GlobalGenerator], seed: int) -> Iterator[None]:
    aside.save()
    try:
        for each in generators:
            each.seed(seed)
        yield
    finally:
        aside.put_back()
