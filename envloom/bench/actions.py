"""Random actions, drawn before the clock starts."""

from typing import Any

import gymnasium
from gymnasium.vector.utils import batch_space


def draw_actions(space: gymnasium.Space, rows: int) -> list[Any]:
    """Batches of ``rows`` actions to cycle through: fewer of them as they get larger."""
    batched = batch_space(space, rows)
    batched.seed(0)
    return [batched.sample() for _ in range(min(max(2**16 // rows, 32), 1024))]


def first_rows(actions: Any, rows: int) -> Any:
    """The start of a batch of actions, through any nesting of Dict and Tuple spaces."""
    if isinstance(actions, dict):
        return {key: first_rows(part, rows) for key, part in actions.items()}
    if isinstance(actions, tuple):
        return tuple(first_rows(part, rows) for part in actions)
    return actions[:rows]
