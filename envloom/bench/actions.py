"""Random actions, drawn before the clock starts."""

from typing import Any

import gymnasium
from gymnasium.vector.utils import batch_space


def draw_actions(space: gymnasium.Space, rows: int) -> list[Any]:
    """Batches of ``rows`` actions to cycle through: fewer of them as they get larger."""
    batched = batch_space(space, rows)
    batched.seed(0)
    return [batched.sample() for _ in range(min(max(2**16 // rows, 32), 1024))]
