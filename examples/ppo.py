"""PPO on envloom's own API, in one file. It needs `pip install 'envloom[torch,plot]'`.

    python examples/ppo.py                  # until CartPole's mean return is 475
    python examples/ppo.py --kill-every 2   # the same, while workers are being killed

It exits 1 if it runs out of steps first.
"""

import argparse
import os
import signal
import sys
import time
from collections import deque
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.distributions import Categorical

import envloom

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--env", default="CartPole-v1", help="with flat observations, Discrete actions")
parser.add_argument("--target", type=float, default=475, help="mean return of 100 episodes")
parser.add_argument("--steps", type=int, default=1_000_000, help="env steps, at most")
parser.add_argument("--kill-every", type=float, metavar="SECONDS", help="kill -9 a worker")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", type=Path, default=Path("runs/ppo"))
args = parser.parse_args()

ENVS, HORIZON, EPOCHS, MINIBATCHES = 32, 64, 8, 4
GAMMA, LAMBDA, CLIP, LEARNING_RATE = 0.98, 0.8, 0.2, 1e-3

torch.manual_seed(args.seed)
torch.set_num_threads(1)  # the cores are for the workers
began = time.monotonic()
pool = envloom.make(args.env, ENVS, seed=args.seed)
(obs_size,) = pool.single_observation_space.shape


def network(outputs):
    layers = nn.Linear(obs_size, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(64, outputs))


actor, critic = network(int(pool.single_action_space.n)), network(1)
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LEARNING_RATE, eps=1e-5)

obs, next_obs = torch.zeros(2, HORIZON, ENVS, obs_size)
log_probs, rewards, advantages = torch.zeros(3, HORIZON, ENVS)
terminated, ended, valid = torch.zeros(3, HORIZON, ENVS, dtype=torch.bool)
actions = torch.zeros(HORIZON, ENVS, dtype=torch.int64)

returns, curve = deque(maxlen=100), []
steps = kills = left_out = 0
solved = False

with pool:
    batch = pool.reset().torch()
    first_step = time.monotonic()
    while steps < args.steps and not solved:
        for t in range(HORIZON):
            obs[t] = batch.obs
            with torch.no_grad():
                policy = Categorical(logits=actor(obs[t]), validate_args=False)
                actions[t] = policy.sample()
                log_probs[t] = policy.log_prob(actions[t])
            pool.send(actions[t])
            if args.kill_every and time.monotonic() - first_step > (kills + 1) * args.kill_every:
                workers = pool.worker_pids
                os.kill(workers[kills % len(workers)], signal.SIGKILL)
                kills += 1
            batch = pool.recv().torch()

            rewards[t], terminated[t], valid[t] = batch.rewards, batch.terminated, batch.valid
            ended[t] = batch.terminated | batch.truncated
            # Where an episode ended, `obs` already belongs to the next one.
            next_obs[t] = torch.where(ended[t, :, None], batch.final_obs, batch.obs)
            returns.extend(batch.episode_return[ended[t] & valid[t]].tolist())
        steps += HORIZON * ENVS

        with torch.no_grad():
            values, next_values = critic(obs)[..., 0], critic(next_obs)[..., 0]
        errors = rewards + GAMMA * next_values * ~terminated - values
        later = torch.zeros(ENVS)
        for t in reversed(range(HORIZON)):
            # A row that is not valid ends its episode, and passes nothing back to the rows before.
            later = advantages[t] = (errors[t] + GAMMA * LAMBDA * later * ~ended[t]) * valid[t]
        kept = [x[valid] for x in (obs, actions, log_probs, advantages, advantages + values)]
        left_out += int((~valid).sum())

        for _ in range(EPOCHS if valid.any() else 0):
            for rows in torch.randperm(len(kept[0])).chunk(MINIBATCHES):
                seen, taken, old_log_probs, advantage, target = (x[rows] for x in kept)
                advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
                policy = Categorical(logits=actor(seen), validate_args=False)
                ratio = (policy.log_prob(taken) - old_log_probs).exp()
                gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
                loss = -gain.mean() + 0.5 * (critic(seen)[:, 0] - target).square().mean()
                optimizer.zero_grad()
                loss.backward()
                for part in actor, critic:
                    nn.utils.clip_grad_norm_(part.parameters(), 0.5)
                optimizer.step()

        mean, seconds = np.mean(returns or [np.nan]), time.monotonic() - began
        solved = len(returns) == returns.maxlen and mean >= args.target
        curve.append((steps, seconds, mean))
        print(
            f"{steps:>9,} steps  {seconds:5.1f} s  {steps / seconds:>7,.0f} steps/s  "
            f"mean return {mean:6.1f}  kills {kills}  rows left out {left_out}",
            flush=True,
        )

args.out.mkdir(parents=True, exist_ok=True)
np.savetxt(args.out / "curve.csv", curve, "%.8g", ",", header="steps,seconds,return", comments="")
axes = Figure().add_subplot(title=f"PPO on {args.env}", xlabel="env steps", ylabel="mean return")
axes.plot([point[0] for point in curve], [point[2] for point in curve])
axes.figure.savefig(args.out / "curve.png")
print(f"{'Solved' if solved else 'Not solved'}. The learning curve is in {args.out}")
sys.exit(not solved)
