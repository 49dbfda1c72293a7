"""Evolve foragers with hybrid actions. It needs `pip install 'envloom[pettingzoo,plot]'`.

Each env tries one linear policy on all its agents, and the cross-entropy method keeps the best.
Agents are born and die mid-episode, so actions go through an ActionMap, by (env_id, agent_id).
"""

from collections import Counter

import numpy as np
from progress import Curve, arguments

import envloom

ENVS, ELITE, HORIZON = 48, 10, 30

args = arguments("swarm", __doc__, steps=30_000)
rng = np.random.default_rng(args.seed)
# From the direction to the nearest food and a constant, to a heading (2) and logits (3 + 3).
mean, spread = np.zeros((3, 8)), np.ones((3, 8))


def play(pool, policies):
    """Each env's reward, whether it ran with no fault, and a count of the events."""
    rewards, clean, events = np.zeros(ENVS), np.ones(ENVS, bool), Counter()
    orders = envloom.ActionMap(pool.single_action_space)
    batch = pool.reset()
    entities = np.stack([batch.env_id, batch.agent_id], axis=1)
    for _ in range(HORIZON):
        to_food = batch.obs[:, 2:4]
        direction = to_food / (np.linalg.norm(to_food, axis=1, keepdims=True) + 1e-6)
        features = np.column_stack([direction, np.ones(len(batch))])
        outputs = np.einsum("ri,rio->ro", features, policies[batch.env_id])
        choices = envloom.sample_legal(batch, logits=3 * outputs[:, 2:], rng=rng)[0]["choices"]

        live = batch.needs_action
        orders.submit(entities[live], continuous=np.tanh(outputs[live, :2]), discrete=choices[live])
        orders.update(terminated=entities[batch.terminated | batch.truncated])
        batch = pool.step(orders)

        np.add.at(rewards, batch.env_id[batch.valid], batch.rewards[batch.valid])
        clean[batch.env_id[batch.engine_status != envloom.Status.OK]] = False
        for row in np.flatnonzero(batch.agent_id == 0):  # an env's agents share its events
            events.update(event.name for event in batch.events(row))
    return rewards, clean, events


with (
    envloom.make("envloom/Swarm-v0", ENVS, seed=args.seed, event_capacity=32, infos=False) as pool,
    Curve(args.out, "reward per env") as curve,
):
    for generation in range(1, args.steps // (ENVS * HORIZON) + 1):
        policies = rng.normal(mean, spread, (ENVS, *mean.shape))
        rewards, clean, events = play(pool, policies)
        if not clean.any():
            continue
        best = policies[clean][np.argsort(rewards[clean])[-ELITE:]]
        mean, spread = best.mean(axis=0), best.std(axis=0) + 0.05
        told = "  ".join(f"{name} {events[name]}" for name in ("ate", "born", "died"))
        curve.add(generation * ENVS * HORIZON, rewards[clean].mean(), told)
