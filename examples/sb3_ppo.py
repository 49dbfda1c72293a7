"""Stable-Baselines3's PPO on envloom. It needs `pip install 'envloom[sb3,plot]'`.

`vec_env_cls=envloom.VecEnv` is the only change that it needs. The buffer here is optional:
without it, PPO takes a step that faulted for one that met a time limit.
"""

from contextlib import closing

import numpy as np
import torch
from progress import Curve, arguments
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

import envloom


class ValidRowsBuffer(RolloutBuffer):
    """Keeps the steps that faulted out of the advantages and the minibatches."""

    def reset(self):
        super().reset()
        self.valid = np.ones((self.buffer_size, self.n_envs), bool)

    def compute_returns_and_advantage(self, last_values, dones):
        # Such a step ends its episode, so this reward gives it an advantage of zero.
        self.rewards[~self.valid] = self.values[~self.valid]
        super().compute_returns_and_advantage(last_values, dones)

    def _get_samples(self, batch_inds, env=None):
        return super()._get_samples(batch_inds[self.valid.T.ravel()[batch_inds]], env)


class Watch(BaseCallback):
    left_out = 0

    def _on_step(self):
        buffer = self.model.rollout_buffer
        for row, info in enumerate(self.locals["infos"]):
            if "envloom_fault" in info:
                buffer.valid[buffer.pos, row] = info["envloom_fault"]["valid"]
        return True

    def _on_rollout_end(self):
        self.left_out += np.count_nonzero(~self.model.rollout_buffer.valid)
        returns = [episode["r"] for episode in self.model.ep_info_buffer] or [np.nan]
        curve.add(self.num_timesteps, np.mean(returns), f"rows left out {self.left_out}")


args = arguments("sb3_ppo", __doc__, steps=120_000, env="CartPole-v1")
torch.set_num_threads(1)
chosen = {"fault_budget": 10}  # this learner drops faulted rows, so it can put up with many
envs = make_vec_env(args.env, 16, args.seed, vec_env_cls=envloom.VecEnv, vec_env_kwargs=chosen)
with closing(envs), Curve(args.out, "mean return") as curve:
    model = PPO(
        "MlpPolicy",
        envs,
        learning_rate=1e-3,
        n_steps=64,
        batch_size=256,
        gamma=0.98,
        gae_lambda=0.8,
        rollout_buffer_class=ValidRowsBuffer,
        seed=args.seed,
        device="cpu",
    )
    model.learn(args.steps, callback=Watch())
