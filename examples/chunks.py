"""A chunked policy, evaluated on several MuJoCo tasks. It needs `pip install 'envloom[mujoco]'`.

    python examples/chunks.py

The policy looks once and returns eight actions, as a robot's often does. Here it is a gait that
waves the joints in turn: put your own in its place.
"""

import argparse

import numpy as np

import envloom

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--episodes", type=int, default=8, help="of each task")
parser.add_argument("--length", type=int, default=1000, help="steps of an episode, at most")
args = parser.parse_args()

TASKS, HORIZON = ["Swimmer-v5", "HalfCheetah-v5", "Hopper-v5"], 8


def policy(batch, joints):
    """Actions as [rows, horizon, joints]. A task with fewer joints ignores the rest."""
    steps = batch.decision_id[:, None, None] + np.arange(HORIZON)[:, None]
    return np.sin(0.25 * steps - 1.5 * np.arange(joints))


rows, limit = args.episodes * len(TASKS), {"max_episode_steps": args.length}
with envloom.make(TASKS, rows, pad=True, seed=0, env_kwargs=limit) as pool:
    (joints,), batch = pool.single_action_space.shape, pool.reset()
    returns, steps, looks, faulted = np.zeros((4, rows))
    playing = np.ones(rows, bool)  # each env's first episode counts, so short ones are not favoured
    while playing.any():
        batch = pool.step_chunk(policy(batch, joints))
        returns += playing * batch.rewards
        steps += playing * batch.steps_taken
        looks += playing
        faulted += playing & ~batch.valid
        playing &= ~(batch.terminated | batch.truncated)

print(f"{'task':<16}{'return':>8}{'steps':>8}{'looks':>8}{'faulted':>9}")
for k, task in enumerate(TASKS):
    means = "".join(f"{x[k :: len(TASKS)].mean():8.1f}" for x in (returns, steps, looks))
    print(f"{task:<16}{means}{faulted[k :: len(TASKS)].sum():9.0f}")
