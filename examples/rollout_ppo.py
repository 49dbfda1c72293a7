"""PPO on `pool.rollout`, in one file. It needs `pip install 'envloom[torch]'`.

    python examples/rollout_ppo.py                         # until CartPole's mean return is 475
    python examples/rollout_ppo.py --checkpoint ppo.pt     # kill it at any time, and run it again

The workers run the actor themselves. A run that is resumed from its checkpoint ends with the same
weights as one that was never stopped. It exits 1 if it runs out of steps first.
"""

import argparse
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.distributions import Categorical

import envloom

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--env", default="CartPole-v1", help="with flat observations, Discrete actions")
parser.add_argument("--target", type=float, default=475, help="mean return of the last episodes")
parser.add_argument("--steps", type=int, default=1_000_000, help="env steps, at most")
parser.add_argument("--checkpoint", type=Path, help="saved after each update, and resumed from")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

ENVS, HORIZON, EPOCHS, MINIBATCHES = 32, 64, 8, 4
GAMMA, LAMBDA, CLIP, LEARNING_RATE = 0.98, 0.8, 0.2, 1e-3


def network(inputs, outputs):
    layers = nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(64, outputs))


class Actor(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.logits = network(inputs, outputs)

    def forward(self, batch, rng):
        """In each worker, for its own envs."""
        logits = self.logits(torch.from_numpy(batch.obs).float()).numpy()
        return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def log_probs(obs, actions):
    return Categorical(logits=actor.logits(obs), validate_args=False).log_prob(actions)


def update(rollout):
    obs, valid, ended = rollout.obs.float(), rollout.valid, rollout.terminated | rollout.truncated
    with torch.no_grad():
        values, next_values = critic(obs)[..., 0], critic(rollout.next_obs.float())[..., 0]
        old_log_probs = log_probs(obs, rollout.actions)
    errors = rollout.rewards + GAMMA * next_values * ~rollout.terminated - values
    advantages, later = torch.zeros(HORIZON, ENVS), torch.zeros(ENVS)
    for t in reversed(range(HORIZON)):
        # A row that is not valid ends its episode, and passes nothing back to the rows before.
        later = advantages[t] = (errors[t] + GAMMA * LAMBDA * later * ~ended[t]) * valid[t]
    kept = [
        x[valid] for x in (obs, rollout.actions, old_log_probs, advantages, advantages + values)
    ]
    for _ in range(EPOCHS if valid.any() else 0):
        for rows in torch.randperm(len(kept[0])).chunk(MINIBATCHES):
            seen, taken, old, advantage, target = (x[rows] for x in kept)
            advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
            ratio = (log_probs(seen, taken) - old).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            loss = -gain.mean() + 0.5 * (critic(seen)[:, 0] - target).square().mean()
            optimizer.zero_grad()
            loss.backward()
            for part in actor, critic:
                nn.utils.clip_grad_norm_(part.parameters(), 0.5)
            optimizer.step()


def save():
    """One file holds the learner and the envs, so that the two cannot be of different moments."""
    state = {name: part.state_dict() for name, part in parts.items()}
    state |= {"steps": steps, "returns": returns, "generator": torch.get_rng_state()}
    torch.save(state, partial := args.checkpoint.with_suffix(".partial"))
    partial.replace(args.checkpoint)


def is_solved():
    return len(returns) == 100 and sum(returns) / 100 >= args.target


torch.manual_seed(args.seed)
torch.set_num_threads(1)  # the cores are for the workers
began = time.monotonic()
# A forked server has torch loaded already, so its workers need not import it for the actor.
with envloom.make(args.env, ENVS, seed=args.seed, start_method="fork") as pool:
    (inputs,) = pool.single_observation_space.shape
    actor, critic = Actor(inputs, int(pool.single_action_space.n)), network(inputs, 1)
    weights = [*actor.parameters(), *critic.parameters()]
    optimizer = torch.optim.Adam(weights, LEARNING_RATE, eps=1e-5)
    parts = {"actor": actor, "critic": critic, "optimizer": optimizer, "envs": pool}
    steps, returns = 0, []
    if args.checkpoint and args.checkpoint.exists():
        state = torch.load(args.checkpoint)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        steps, returns = state["steps"], state["returns"]
        torch.set_rng_state(state["generator"])
    else:
        pool.reset()
    resumed_at = steps
    while steps < args.steps and not is_solved():
        rollout = pool.rollout(actor, HORIZON).torch()
        update(rollout)
        steps += HORIZON * ENVS
        whole = (rollout.terminated | rollout.truncated) & rollout.valid
        returns = (returns + rollout.episode_return[whole].tolist())[-100:]
        if args.checkpoint:
            save()
        seconds = time.monotonic() - began
        pace = (steps - resumed_at) / seconds
        print(
            f"{steps:>9,} steps  {seconds:5.1f} s  {pace:>7,.0f} steps/s  "
            f"mean return {sum(returns) / max(len(returns), 1):6.1f}",
            flush=True,
        )

digest = envloom.hash_bytes(b"".join(x.detach().numpy().tobytes() for x in weights))
print(f"{'Solved' if is_solved() else 'Not solved'}. The weights' digest is {digest:016x}")
sys.exit(not is_solved())
