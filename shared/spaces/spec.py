"""What the workers find out about the envs, and everything else is derived from."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gymnasium import Space

from envloom.shared.options import Autoreset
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
    autoreset: Autoreset | None = None  # the only mode that a batched env can run in
    columns: dict[str, str] = field(default_factory=dict)  # an engine's own
    engine_hash: int = 0
    foreign: bool = False  # a drop-in's env: what does not fit envloom's names is only passed on

    @cached_property
    def obs_leaves(self) -> list[Leaf]:
        return leaves_of(self.observation_space)

    @cached_property
    def action_leaves(self) -> list[Leaf]:
        return leaves_of(self.action_space)

    def identity(self, *, bounds: bool = True) -> list[object]:
        """What the envs of one pool must share. ``bounds`` is about the observations' only."""
        return [
            describe(self.observation_space, bounds=bounds),
            describe(self.action_space),
            self.seats,
            [repr(agent) for agent in self.agents],
            self.engine_hash,
        ]

    def summary(self) -> str:
        agents = f", agents {self.agents}" if self.agents else ""
        return f"observations {self.observation_space}, actions {self.action_space}{agents}"
