"""Playing on from a batch, in any autoreset mode."""

import numpy as np

from envloom.client.batch import frame_of
from envloom.shared.memory.fields import Phase
from tests.recovery.disturbing import random_actions, shown


def seen(batch):
    """All that it shows, but for the final fields of rows that did not end."""
    batch = batch.copy()
    frame = frame_of(batch)
    for name in frame.layout.slot_fields:
        if name.startswith("final_") and isinstance(rows := frame.per_row(name), np.ndarray):
            rows[~(batch.terminated | batch.truncated)] = 0
    return shown(batch)


def play_on(pool, batch, steps, seed=0):
    """What each batch shows, and the last."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(steps):
        frame = frame_of(batch)
        ended = frame.per_env("env_id")[frame.per_env("phase") == Phase.ENDED]
        if frame.layout.options.autoreset == "disabled" and len(ended):
            batch = pool.reset(env_ids=ended)
        batch = pool.step(random_actions(pool, batch, rng))
        rows.append(seen(batch))
    return rows, batch
