"""Async pools spread over Ray actors. Needs: pip install 'envloom[ray]'

A group's episodes stay on one actor, since a fork stays on its machine. Only the policy's calls and
the results cross the network. Here the policy is an actor too, as a model server would be.
"""

import argparse
import asyncio
import random

import ray

import envloom


class Guess:
    """Find a number below 100. Each step says whether it is higher or lower."""

    def reset(self, *, seed=None, options=None):
        self.number = random.Random(seed).randrange(100)
        return (0, 99), {}

    def step(self, action):
        low, high, guess = action
        bounds = (guess + 1, high) if guess < self.number else (low, guess - 1)
        return bounds, -1.0, guess == self.number, False, {}


@ray.remote(num_cpus=0)
class Policy:
    def act(self, bounds):
        return (*bounds, random.randint(*bounds))


@ray.remote(num_cpus=1)
class Episodes:
    """Its methods are async, so one actor plays many groups at once."""

    def __init__(self, policy):
        self.policy, self.pool = policy, envloom.make_async(Guess, step_timeout=10)

    async def play_group(self, seed, size):
        async with await self.pool.open() as env:
            obs, _ = await env.reset(seed=seed)
            return await asyncio.gather(*(self.play(x, obs) for x in await env.fork(size)))

    async def play(self, env, obs):
        total, is_over = 0.0, False
        async with env:
            while not is_over:
                obs, reward, *flags, _ = await env.step(await self.policy.act.remote(obs))
                total, is_over = total + reward, any(flags)
        return total

    async def finish(self):
        stats = self.pool.stats()
        await self.pool.close()
        return ray.get_runtime_context().get_node_id(), stats


def play_groups(actors, groups, size):
    """Returns each group's returns, and each actor's node and statistics."""
    policy = Policy.remote()
    spread = [Episodes.options(scheduling_strategy="SPREAD").remote(policy) for _ in range(actors)]
    returns = ray.get([spread[k % actors].play_group.remote(k, size) for k in range(groups)])
    finished = ray.get([actor.finish.remote() for actor in spread[:groups]])
    for actor in policy, *spread:
        ray.kill(actor)
    return returns, finished


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", required=True, help="of a running Ray cluster, or auto")
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--groups", type=int, default=16)
    parser.add_argument("--size", type=int, default=8, help="episodes in a group")
    args = parser.parse_args()
    ray.init(args.address)
    returns, actors = play_groups(args.actors, args.groups, args.size)
    for seed, group in enumerate(returns):
        print(f"task {seed}: returns {group}")
    for node, stats in actors:
        print(f"node {node[:8]}: {stats['episodes']} episodes, {stats['panics']} faults")


if __name__ == "__main__":
    main()
