"""Double DQN with 3-step returns. It needs `pip install 'envloom[torch,plot]'`.

A TransitionStore pairs each observation with its true successor, and leaves out faulted steps.
Each gradient step runs while the workers step the envs.
"""

import copy
from collections import deque

import numpy as np
import torch
from progress import Curve, arguments
from torch import nn

import envloom

ENVS, WARM_UP, EXPLORATION_STEPS, GAMMA = 8, 1_000, 15_000, 0.99

args = arguments("dqn", __doc__, steps=80_000, env="CartPole-v1")
torch.manual_seed(args.seed)
torch.set_num_threads(1)
rng = np.random.default_rng(args.seed)
store = envloom.TransitionStore(100_000, n_step=3, gamma=GAMMA)
returns = deque(maxlen=30)


def learn(sample):
    obs, next_obs = torch.from_numpy(sample.obs), torch.from_numpy(sample.next_obs)
    with torch.no_grad():
        best = online(next_obs).argmax(1, keepdim=True)
        future = lagging(next_obs).gather(1, best)[:, 0]
        target = torch.from_numpy(sample.rewards) + torch.from_numpy(sample.discount) * future
    value = online(obs).gather(1, torch.from_numpy(sample.actions)[:, None])[:, 0]
    optimizer.zero_grad()
    nn.functional.mse_loss(value, target).backward()
    optimizer.step()


with envloom.make(args.env, ENVS, seed=args.seed) as pool, Curve(args.out, "mean return") as curve:
    (obs_size,), choices = pool.single_observation_space.shape, int(pool.single_action_space.n)
    online = nn.Sequential(
        nn.Linear(obs_size, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, choices)
    )
    lagging = copy.deepcopy(online)
    optimizer = torch.optim.Adam(online.parameters())

    batch = pool.reset()
    store.add(batch)
    for turn in range(1, args.steps // ENVS + 1):
        with torch.no_grad():
            greedy = online(batch.torch().obs).argmax(1).numpy()
        explores = rng.random(ENVS) < max(0.02, 1 - turn * ENVS / EXPLORATION_STEPS)
        actions = np.where(explores, envloom.sample_legal(batch, rng=rng), greedy)
        pool.send(actions)
        if len(store) >= WARM_UP:
            optimizer.param_groups[0]["lr"] = 1e-3 * (1 - turn * ENVS / args.steps)
            learn(store.sample(128, rng))
        batch = pool.recv()
        store.add(batch)

        returns.extend(batch.episode_return[(batch.terminated | batch.truncated) & batch.valid])
        if turn % 25 == 0:
            lagging.load_state_dict(online.state_dict())
        if turn % 250 == 0:
            curve.add(turn * ENVS, np.mean(returns or [np.nan]), f"stored {len(store):,}")
