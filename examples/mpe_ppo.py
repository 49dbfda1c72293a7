"""Stable-Baselines3's PPO on an MPE game. It needs `pip install 'envloom[sb3,plot]' mpe2`.

Each agent is a row, and one policy plays them all. In `simple_adversary`, the adversary sees less
than the two others do, so `pad=True` gives the three one observation space. It is a game of two
sides, whose returns cancel as both learn. So the default is `simple_speaker_listener`, in which
one agent knows the goal and the other can walk there.
"""

import importlib
from contextlib import closing

import numpy as np
import torch
from progress import Curve, arguments
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

import envloom


class Watch(BaseCallback):
    def _on_step(self):
        return True

    def _on_rollout_end(self):
        curve.add(self.num_timesteps, np.mean([x["r"] for x in self.model.ep_info_buffer]))


def mean_return():
    """Over the same starts each time."""
    envs.seed(10_000)
    return evaluate_policy(model, envs, n_eval_episodes=args.steps // 1000, deterministic=False)[0]


args = arguments("mpe_ppo", __doc__, steps=200_000, env="simple_speaker_listener_v4")
torch.set_num_threads(1)
game = importlib.import_module(f"mpe2.{args.env}").parallel_env
# Continuous, since PPO knows no masks: the speaker has fewer discrete actions than the listener.
pool = envloom.make(game, 16, pad=True, env_kwargs={"continuous_actions": True}, seed=args.seed)
envs = VecNormalize(VecMonitor(pool.as_sb3()), norm_obs=False, gamma=0.95)
with closing(envs), Curve(args.out, "mean return") as curve:
    model = PPO(
        "MlpPolicy",
        envs,
        learning_rate=1e-3,
        n_steps=100,
        batch_size=400,
        n_epochs=5,
        gamma=0.95,
        policy_kwargs={"log_std_init": -1},
        seed=args.seed,
        device="cpu",
    )
    before = mean_return()
    model.learn(args.steps, callback=Watch())
    print(f"An agent's mean return was {before:.1f} before training and is {mean_return():.1f} now")
