"""Recurrent PPO that learns while it collects, in one file. It needs `envloom[torch]`.

    python examples/recurrent_ppo.py                       # until 95% of the answers are right
    python examples/recurrent_ppo.py --no-memory           # the same network can only guess
    python examples/recurrent_ppo.py --checkpoint gru.pt   # kill it at any time, and run it again

It exits 1 if it runs out of steps first.
"""

import argparse
import sys
from pathlib import Path

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import envloom

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=100_000, help="env steps, at most")
parser.add_argument("--no-memory", action="store_true", help="forget the state at every step")
parser.add_argument("--checkpoint", type=Path, help="saved after each update, and resumed from")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

CUES, ENVS, HORIZON, HIDDEN, EPOCHS = 4, 64, 16, 32, 4
GAMMA, LAMBDA, CLIP, LEARNING_RATE = 0.98, 0.9, 0.2, 1e-2


class Recall(gymnasium.Env):
    """It shows a cue, then nothing for some steps, and then asks which cue it was."""

    observation_space = gymnasium.spaces.Box(0, 1, (CUES + 1,))
    action_space = gymnasium.spaces.Discrete(CUES)
    shown = np.eye(CUES + 2, CUES + 1, dtype=np.float32)  # the cues, the question, and nothing

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.left = self.np_random.integers(CUES), self.np_random.integers(3, 7)
        return self.shown[self.cue], {}

    def step(self, action):
        self.left -= 1
        ended = self.left == 0
        obs = self.shown[CUES if self.left == 1 else -1]
        return obs, float(ended and action == self.cue), bool(ended), False, {}


class Agent(nn.Module):
    def __init__(self, remembers):
        super().__init__()
        self.remembers = remembers
        self.cell, self.head = nn.GRUCell(CUES + 1, HIDDEN), nn.Linear(HIDDEN, CUES + 1)

    def think(self, obs, is_first, hidden):
        hidden = self.cell(obs, hidden * ~is_first[:, None] * self.remembers)
        out = self.head(hidden)
        return out[:, :CUES], out[:, CUES], hidden

    def forward(self, batch, rng, hidden):
        """In each worker, for its own envs."""
        rows = batch.torch()
        logits, _, hidden = self.think(rows.obs, rows.is_first, hidden)
        actions = (logits.numpy() + rng.gumbel(size=logits.shape)).argmax(axis=1)
        log_probs = logits.log_softmax(1)[torch.arange(len(batch)), actions]
        return actions, {"log_probs": log_probs}, hidden


def play_again(seen):
    """The rollout under the present weights, from the state that it began with."""
    hidden, outputs = seen["hidden"], []
    for obs, is_first in zip(seen["obs"], seen["is_first"], strict=True):
        *output, hidden = agent.think(obs, is_first, hidden)
        outputs.append(output)
    logits, values = map(torch.stack, zip(*outputs, strict=True))
    return Categorical(logits=logits, validate_args=False), values


def update(seen):
    # The last step has no successor's value here, so it counts only if it ends an episode.
    with torch.no_grad():
        values = play_again(seen)[1]
    ended, counts = seen["terminated"] | seen["truncated"], seen["valid"].clone()
    counts[-1] &= ended[-1]
    errors = seen["rewards"] + GAMMA * values.roll(-1, 0) * ~ended - values
    advantages, later = torch.zeros(HORIZON, ENVS), torch.zeros(ENVS)
    for t in reversed(range(HORIZON)):
        later = advantages[t] = (errors[t] + GAMMA * LAMBDA * later * ~ended[t]) * counts[t]
    targets, advantages = advantages + values, advantages / (advantages.std() + 1e-8)
    for _ in range(EPOCHS):
        choice, values = play_again(seen)
        ratio = (choice.log_prob(seen["actions"]) - seen["log_probs"]).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        loss = 0.5 * (values - targets).square() - gain - 0.02 * choice.entropy()
        optimizer.zero_grad()
        (loss * counts).mean().backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()


def save():
    """The policy's state goes with the envs', and so does the rollout that is yet to be learned."""
    saved = {name: part.state_dict() for name, part in parts.items()}
    torch.save(saved | {"run": (steps, right, hidden, seen)}, draft := Path(f"{args.checkpoint}~"))
    draft.replace(args.checkpoint)


torch.manual_seed(args.seed)
torch.set_num_threads(1)  # the cores are for the workers
with envloom.make(Recall, ENVS, seed=args.seed, start_method="fork") as pool:
    agent = Agent(remembers=not args.no_memory)
    optimizer = torch.optim.Adam(agent.parameters(), LEARNING_RATE)
    parts = {"agent": agent, "optimizer": optimizer, "envs": pool}
    steps, right, hidden, seen = 0, 0.0, torch.zeros(ENVS, HIDDEN), None
    if args.checkpoint and args.checkpoint.exists():
        saved = torch.load(args.checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        steps, right, hidden, seen = saved["run"]
    else:
        pool.reset()
    while steps < args.steps and right < 0.95:
        collecting = pool.start_rollout(agent, HORIZON, state=hidden)
        if seen:
            update(seen)  # on the rollout before, while the workers collect this one
        rollout = collecting.result().torch()
        names = "obs", "is_first", "actions", "rewards", "terminated", "truncated", "valid"
        seen = {name: getattr(rollout, name) for name in names} | rollout.extras
        seen["hidden"], hidden = hidden, rollout.state
        steps, right = steps + HORIZON * ENVS, rollout.rewards[rollout.terminated].mean().item()
        if args.checkpoint:
            save()
        print(f"{steps:>9,} steps  {right:4.0%} of the answers are right", flush=True)

print("Solved." if right >= 0.95 else "Not solved.")
sys.exit(right < 0.95)
