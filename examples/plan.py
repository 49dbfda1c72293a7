"""Balance CartPole with no learning, by trying futures from the env's state."""

import argparse

import numpy as np

import envloom

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=500)
args = parser.parse_args()

BRANCHES, DEPTH, FOLLOWED = 48, 24, 4
rng = np.random.default_rng(0)

with envloom.make("CartPole-v1", 1, seed=0) as real, envloom.make("CartPole-v1", BRANCHES) as tries:
    batch = real.reset()
    while batch.episode_length[0] < args.steps and not batch.terminated[0]:
        tries.set_state(real.get_state() * BRANCHES)
        futures = tries.rollout(rng.integers(2, size=(DEPTH, BRANCHES)), DEPTH)
        standing = ~np.logical_or.accumulate(futures.terminated)
        calm = 1 - np.abs(futures.next_obs) @ [0.1, 0.1, 1, 0.1]
        best = (standing * calm).sum(axis=0).argmax()
        for action in futures.actions[:FOLLOWED, best]:
            if not batch.terminated[0]:
                batch = real.step([action])
    print(f"The pole stood for {batch.episode_length[0]} steps")
