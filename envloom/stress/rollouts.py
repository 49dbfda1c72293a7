"""A rollout as the rows that its steps would have returned."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from envloom.client.batch import Batch
from envloom.client.rollout import Rollout
from envloom.stress.ledger import Discrepancy
from envloom.stress.oracle import rows_of
from envloom.stress.twins import Row

_OF_STEP = (
    *("rewards", "terminated", "truncated", "valid", "engine_status"),
    *("episode_return", "episode_length", "seat_rewards"),
)


def noting_policy() -> Callable[[Batch, np.random.Generator], Any]:
    """Random actions. Its extras are what it was shown, and a rollout does not record."""
    names = "env_id", "episode_index", "episode_seed", "decision_id", "actor"

    def policy(batch: Any, rng: Any) -> Any:  # local, so that it travels without this module
        return rng.integers(5, size=len(batch)), {name: getattr(batch, name) for name in names}

    return policy


def steps_of(rollout: Rollout, *, same_step: bool) -> Iterator[tuple[list[int], list[Row]]]:
    """Each step's actions, and its rows without their infos."""
    last = rows_of(rollout.batch)
    for step in range(len(rollout)):
        fields = {x: y[step].tolist() for x in _OF_STEP if (y := getattr(rollout, x)) is not None}
        rows = [dict(zip(fields, x, strict=True)) for x in zip(*fields.values(), strict=True)]
        for k, row in enumerate(rows):
            if step + 1 < len(rollout):
                row |= {name: x[step + 1, k].item() for name, x in rollout.extras.items()}
                row["obs"] = rollout.obs[step + 1, k]
            else:
                row |= last[k] | row
            following = rollout.next_obs[step, k]
            if same_step and (row["terminated"] or row["truncated"]):
                row["final_obs"] = following
            elif following.tobytes() != row["obs"].tobytes():
                raise Discrepancy(f"env {row['env_id']}: a rollout's next_obs is not its next obs")
        yield rollout.actions[step].tolist(), rows
