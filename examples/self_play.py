"""Masked self-play on Leduc hold'em. It needs `pip install 'envloom[torch,plot]'`.

One network plays both seats, and learns by policy gradient from the chips that each seat won.
The curve is what it wins from a random player. Last, a hand is told through its events.
"""

import numpy as np
import torch
from progress import Curve, arguments
from torch import nn

import envloom

GAME, ENVS, HORIZON = "envloom/Leduc-v0", 128, 16

args = arguments("self_play", __doc__, steps=200_000)
torch.manual_seed(args.seed)
torch.set_num_threads(1)
rng = np.random.default_rng(args.seed)
network = nn.Sequential(nn.Linear(23, 128), nn.ReLU(), nn.Linear(128, 4))  # 3 logits and a value
optimizer = torch.optim.Adam(network.parameters(), 3e-3)


def act(batch):
    with torch.no_grad():
        logits = network(batch.torch().obs.float())[:, :3].numpy()
    return envloom.sample_legal(batch, logits=logits, rng=rng)[0]


def learn(batches, actions):
    """Credit each move with what its seat won, if its hand was played to the end with no fault."""
    chips, resolved, moves = np.zeros((ENVS, 2), np.float32), np.zeros(ENVS, bool), []
    for t in reversed(range(HORIZON)):
        before, after = batches[t], batches[t + 1]
        chips[after.terminated] = after.seat_rewards[after.terminated]
        resolved = (after.terminated | (resolved & ~after.truncated)) & after.valid
        won = chips[np.arange(ENVS), before.actor]
        moves.append([x[resolved] for x in (before.obs, before.masks, actions[t], won)])
    obs, masks, taken, won = (torch.from_numpy(np.concatenate(x)) for x in zip(*moves, strict=True))

    outputs = network(obs.float())
    policy = torch.distributions.Categorical(logits=outputs[:, :3].masked_fill(~masks, -1e9))
    surprise = won - outputs[:, 3]
    gain = policy.log_prob(taken) * surprise.detach() + 0.2 * policy.entropy()
    optimizer.zero_grad()
    (0.1 * surprise.square() - gain).mean().backward()
    optimizer.step()


def winnings(pool):
    """Chips a hand against a random player, from each seat in half of the envs."""
    seat, rows, won = np.arange(ENVS) % 2, np.arange(ENVS), []
    batch = pool.reset()
    for _ in range(48):
        random = envloom.sample_legal(batch, rng=rng)
        batch = pool.step(np.where(batch.actor == seat, act(batch), random))
        won.extend(batch.seat_rewards[rows, seat][batch.terminated & batch.valid])
    return np.mean(won)


def tell_a_hand():
    print("One hand. Each line is what the seat to act may see; another's card is redacted.")
    with envloom.make(GAME, 1, seed=args.seed, event_capacity=8, autoreset="disabled") as table:
        batch = table.reset()
        while True:
            told = [" ".join(map(str, [x.name, *x.payloads])) for x in batch.events(0)]
            print(f"  seat {max(batch.actor[0], 0)} sees: {', '.join(told)}")
            if batch.terminated[0] or batch.truncated[0]:
                break
            batch = table.step(act(batch))
        print(f"  chips won: {batch.seat_rewards[0].tolist()}")


with (
    envloom.make(GAME, ENVS, seed=args.seed, check_actions=True) as pool,
    envloom.make(GAME, ENVS, seed=args.seed + ENVS) as evaluation,
    Curve(args.out, "chips a hand") as curve,
):
    batches = [pool.reset()]
    curve.add(0, winnings(evaluation))
    for update in range(1, args.steps // (ENVS * HORIZON) + 1):
        batches, actions = batches[-1:], []
        for _ in range(HORIZON):
            actions.append(act(batches[-1]))
            batches.append(pool.step(actions[-1]))
        learn(batches, actions)
        if update % 10 == 0:
            curve.add(update * ENVS * HORIZON, winnings(evaluation), f"faults {len(pool.panics())}")
    tell_a_hand()
