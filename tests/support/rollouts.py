"""What a rollout must equal: the same policy, stepped."""

import numpy as np

from envloom.client.batch import frame_of
from envloom.shared.spaces.leaves import map_tree, tree_leaves

OF_STEP = (
    "rewards", "terminated", "truncated", "valid", "engine_status", "episode_return",
    "episode_length", "columns",
)  # fmt: skip


def stepped(pool, batch, policy, steps):
    """The fields of each step, and the last batch."""
    entries = []
    for _ in range(steps):
        before, actions = batch.copy(), policy(batch, None)
        batch = pool.step(actions).copy()
        following = map_tree(np.copy, batch.obs)
        if batch.final_obs is not None:
            ended = batch.terminated | batch.truncated
            for obs, final in zip(*map(tree_leaves, (following, batch.final_obs)), strict=True):
                obs[ended] = final[ended]
        entry = {"obs": before.obs, "actions": actions, "next_obs": following}
        entry |= {"actor": before.actor, "masks": frame_of(before).dense_masks()}
        entry["is_first"] = before.is_first
        entries.append(entry | {name: getattr(batch, name) for name in OF_STEP})
    return entries, batch


def assert_rollout_is(rollout, entries):
    assert len(rollout) == len(entries)
    for step, entry in enumerate(entries):
        for name, expected in entry.items():
            if expected is not None:
                actual = map_tree(lambda x, step=step: x[step], getattr(rollout, name))
                np.testing.assert_equal(actual, expected, err_msg=f"{name} at step {step}")
