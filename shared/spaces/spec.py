"""What the workers find out about the envs, and everything else is derived from."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gymnasium import Space, spaces

from envloom.shared.options import Autoreset
from envloom.shared.spaces.joining import RowSpaces
from envloom.shared.spaces.leaves import Leaf, describe, leaves_of


@dataclass(frozen=True)
class Spec:
    observation_space: Space
    action_space: Space
    metadata: dict[str, Any] = field(default_factory=dict)
    render_mode: str | None = None
    time_limit: int | None = None
    seats: int = 0  # players who take turns; 0 if the env is not a game
    agents: tuple[Any, ...] = ()  # simultaneous agents, which get a row each
    batched: bool = False  # one call steps all the envs of a shard
    saves_as_one: bool = False  # they have one state and one recording, and may share a generator
    autoreset: Autoreset | None = None  # the only mode that an env which resets itself can run in
    columns: dict[str, str] = field(default_factory=dict)  # an engine's own
    engine_hash: int = 0
    foreign: bool = False  # a drop-in's env: what does not fit envloom's names is only passed on
    some_unlimited: bool = False  # an env has no time limit; `time_limit` is the others' longest
    masked: bool = False  # as in `RowSpaces`
    # The envs' own spaces, where they may not be the pool's: one for all agents, or one for each.
    variants: tuple[tuple[RowSpaces, ...], ...] = ()
    variant_of: tuple[int, ...] = ()  # by env, if there are several
    reward_space: spaces.Box | None = None  # where rewards are vectors

    @property
    def reward_shape(self) -> tuple[int, ...]:
        return () if self.reward_space is None else self.reward_space.shape

    @cached_property
    def obs_leaves(self) -> list[Leaf]:
        return leaves_of(self.observation_space)

    @cached_property
    def action_leaves(self) -> list[Leaf]:
        return leaves_of(self.action_space)

    @property
    def joined(self) -> RowSpaces:
        return RowSpaces(self.observation_space, self.action_space, self.masked)

    def own_spaces(self, envs: range) -> list[RowSpaces]:
        """Of each row of these envs."""
        variants, agents = self.variants or ((self.joined,),), len(self.agents) or 1
        each = (variants[self.variant_of[env] if self.variant_of else 0] for env in envs)
        return [row for rows in each for row in rows * (agents // len(rows))]

    def identity(self, *, bounds: bool = True) -> list[object]:
        """What the envs of one pool must share. ``bounds`` is about the observations' only."""
        return [
            describe(self.observation_space, bounds=bounds),
            describe(self.action_space),
            self.seats,
            [repr(agent) for agent in self.agents],
            self.engine_hash,
            *self.reward_shape,
        ]

    def summary(self) -> str:
        agents = f", agents {self.agents}" if self.agents else ""
        agents += f", {self.seats} seats" if self.seats else ""
        agents += f", rewards of shape {self.reward_shape}" if self.reward_shape else ""
        return f"observations {self.observation_space}, actions {self.action_space}{agents}"
