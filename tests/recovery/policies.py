"""Policies for rollouts. Workers import this, so it imports little."""

import os
import random
import signal

import numpy as np


def leaning(batch, rng):
    """Deterministic, for any number of discrete actions from two."""
    obs = batch.obs.reshape(len(batch), -1)
    return (obs[:, -1] > 0).astype(np.int64)


def drawing(batch, rng):
    noise = rng.random(len(batch)) + np.random.rand(len(batch)) + random.random()
    return (noise > 1.5).astype(np.int64), {"noise": noise}


def killing(policy, folder, lengths):
    """Kills its worker as from outside, once at each of these points of the shard's first env."""

    def act(batch, rng):
        point = int(batch.episode_index[0]), int(batch.decision_id[0])
        mark = folder / f"{batch.env_id[0]}-{point}"
        if point in lengths and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return policy(batch, rng)

    return act
