"""``Pool.match``, and what it returns."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from envloom.client.batch import Batch
from envloom.client.learning import episode_player
from envloom.client.learning.episode_player import MAX_EPISODES, EpisodePlayer, Policy, Schedule
from envloom.client.learning.intervals import Interval, interval_of, students
from envloom.client.pool import Pool, core_of
from envloom.shared.checks import Integer, integer, wrong
from envloom.shared.errors import Refused
from envloom.shared.options import MAX_SEED
from envloom.shared.spaces.actions import read_actions
from envloom.shared.spaces.leaves import assemble


@dataclass(frozen=True, eq=False, repr=False)
class Match:
    """What ``Pool.match`` found. Its counts and means have an entry for each policy.

    Attributes:
        returns: ``[games, policies]``: what each policy's seat got.
        seats: ``[games, policies]``: where each policy sat.
        faulted: A fault ended the game, which is then no win, draw or loss.
    """

    returns: NDArray[np.float64]
    seats: NDArray[np.intp]
    faulted: NDArray[np.bool_]

    @property
    def wins(self) -> NDArray[np.int64]:
        """The games in which the policy alone had the highest return."""
        best = self._best()
        return best[best.sum(axis=1) == 1].sum(axis=0)

    @property
    def draws(self) -> NDArray[np.int64]:
        """The games in which it shared the highest return."""
        return self._best().sum(axis=0) - self.wins

    @property
    def losses(self) -> NDArray[np.int64]:
        """The games in which another had a higher return."""
        return (~self._best()).sum(axis=0)

    @property
    def mean(self) -> NDArray[np.float64]:
        """The policy's mean return. Every game counts as far as it went."""
        return self.returns.mean(axis=0)

    @property
    def interval(self) -> NDArray[np.float64]:
        """The low and the high end of the 95% interval for each mean, as ``[policies, 2]``.

        The games of one seed count as one sample.
        """
        policies = self.returns.shape[1]

        def by_seed(returns: np.ndarray) -> Interval:  # a seed's games are not independent
            return students(returns.reshape(-1, math.factorial(policies), policies).mean(axis=1))

        return np.column_stack(interval_of(self.returns, self.faulted, by_seed))

    def _best(self) -> np.ndarray:
        whole = self.returns[~self.faulted]
        return whole == whole.max(axis=1, keepdims=True)

    def __repr__(self) -> str:
        return (
            f"<Match of {len(self.faulted)} games, {self.faulted.sum()} faulted: wins "
            f"{self.wins.tolist()}, draws {self.draws.tolist()}, losses {self.losses.tolist()}, "
            f"mean {np.round(self.mean, 3).tolist()}>"
        )


def match(pool: Pool, policies: Sequence[Policy], games: Integer, seed: Integer) -> Match:
    episode_player.check_pool(pool, "match")
    spec = core_of(pool).layout.spec
    if spec.seats < 2:
        raise Refused("match needs a turn-based game with two seats or more. Use evaluate.")
    expected = f"a list of {spec.seats} policies, one per seat,"
    if not isinstance(policies, Sequence):
        raise TypeError(wrong("policies", expected, policies))
    if len(policies) != spec.seats:
        raise ValueError(wrong("policies", expected, len(policies)))
    count, orders = integer(1, MAX_EPISODES)("games", games), math.factorial(spec.seats)
    if count % orders:
        expected = f"a multiple of {orders:,}, to play each seed in every order of seats,"
        raise ValueError(wrong("games", expected, count))
    first = integer(0, MAX_SEED - count + 1)("seed", seed)
    asks = [episode_player.asking(pool, policy, first, k) for k, policy in enumerate(policies)]
    seats = np.tile(list(itertools.permutations(range(spec.seats))), (count // orders, 1))
    player = EpisodePlayer(pool, Schedule(count, first, repeats=orders))

    def act(batch: Batch) -> Any:
        """Every policy sees every round, however many envs play, and in a batch of its own."""
        envs, playing = list(player.playing), list(player.playing.values())
        to_act, merged = np.maximum(batch.actor[envs], 0), list[Any]()
        for k, ask in enumerate(asks):
            own = np.zeros(pool.num_envs, bool)
            own[envs] = seats[playing, k] == to_act
            columns = read_actions(spec, ask(batch.copy()), pool.env_ids, own)
            merged = merged or [x.copy() if hasattr(x, "dtype") else list(x) for x in columns]
            for target, column in zip(merged, columns, strict=True):
                for rows in np.flatnonzero(own) if isinstance(target, list) else [own]:
                    target[rows] = column[rows]
        return assemble(spec.action_space, merged)

    player.play(act)
    returns = np.take_along_axis(player.shares["seat_rewards"], seats, axis=1)
    return Match(returns, seats, player.faulted)
