"""A ``TransitionStore`` beside Stable-Baselines3's ``ReplayBuffer``: memory, adding and sampling.

    python benchmarks/replay_store.py [--capacity N] [--rounds N]

Both are given the same steps until they have wrapped around, and then take turns at sampling.
SB3's samples are tensors, so the store's time includes making tensors of its own.
"""

import argparse
import functools
import statistics
from time import perf_counter

import gymnasium
import numpy as np
import torch
from gymnasium.wrappers import FrameStackObservation
from stable_baselines3.common.buffers import ReplayBuffer

import envloom

ENVS, DRAWS = 8, 50
FIELDS = "obs", "actions", "rewards", "next_obs", "discount"


class Screen(gymnasium.Env):
    """Random frames of Atari's size, in episodes of 200 steps."""

    observation_space = gymnasium.spaces.Box(0, 255, (84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.frame(), {}

    def step(self, action):
        self.steps += 1
        return self.frame(), 0.0, self.steps == 200, False, {}

    def frame(self):
        return self.np_random.integers(256, size=(84, 84), dtype=np.uint8)


def seconds(function, *arguments):
    began = perf_counter()
    function(*arguments)
    return perf_counter() - began


def fill(pool, stores, buffer, steps):
    """Returns each one's times to add a step, the buffer's last."""
    times, infos = [], [{}] * ENVS
    batch = pool.reset(seed=0)
    for store in stores:
        store.add(batch)
    for step in range(steps):
        obs, batch = batch.obs, pool.step(envloom.sample_legal(batch))
        ended = batch.terminated | batch.truncated
        next_obs = batch.obs.copy()
        next_obs[ended] = batch.final_obs[ended]
        given = obs, next_obs, batch.actions, batch.rewards, ended, infos
        order = 1 if step % 2 else -1  # the first to read a batch's fields pays for that
        own = [seconds(store.add, batch) for store in stores[::order]][::order]
        times.append([*own, seconds(buffer.add, *given)])
    return np.mean(times, axis=0)


def draw(store, rng, alpha, size):
    sample = store.sample(size, rng, alpha=alpha)
    if alpha:
        store.prioritize(sample.index, rng.random(size))
    return [torch.from_numpy(getattr(sample, name)) for name in FIELDS]


def compare(name, pool, frame_stack, capacity, rounds):
    rng = np.random.default_rng(0)
    stores = [envloom.TransitionStore(capacity, n_step=n, frame_stack=frame_stack) for n in (1, 3)]
    spaces = pool.single_observation_space, pool.single_action_space
    buffer = ReplayBuffer(capacity, *spaces, device="cpu", n_envs=ENVS)
    adds = fill(pool, stores, buffer, 3 * capacity // (2 * ENVS))
    sizes = [store.nbytes for store in stores]
    sizes.append(sum(x.nbytes for x in vars(buffer).values() if isinstance(x, np.ndarray)))
    draws = {
        "store": functools.partial(draw, stores[0], rng, 0),
        "store, 3 steps, priorities": functools.partial(draw, stores[1], rng, 0.6),
        "ReplayBuffer": buffer.sample,
    }
    times = {(label, size): [] for size in (32, 256) for label in draws}
    for _ in range(rounds):
        for (label, size), found in times.items():
            found.append(statistics.mean(seconds(draws[label], size) for _ in range(DRAWS)))
    print(f"\n{name:<28}{'bytes each':>12}{'add µs':>10}{'32 rows µs':>13}{'256 rows µs':>13}")
    for label, size, add in zip(draws, sizes, adds, strict=True):
        small, large = (statistics.median(times[label, rows]) * 1e6 for rows in (32, 256))
        print(f"{label:<28}{size / capacity:>12,.0f}{add * 1e6:>10.0f}{small:>13.0f}{large:>13.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--capacity", type=int, default=16_000)
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    torch.set_num_threads(1)
    stack = functools.partial(FrameStackObservation, stack_size=4)
    with envloom.make(Screen, ENVS, wrappers=[stack], start_method="inline") as pool:
        compare("4 x 84 x 84 stacks", pool, 4, args.capacity, args.rounds)
    with envloom.make("CartPole-v1", ENVS, start_method="inline") as pool:
        compare("CartPole", pool, None, args.capacity, args.rounds)


if __name__ == "__main__":
    main()
