"""A learner that keeps what it is given, knowingly or not, learns what one that copies does."""

import gymnasium
import numpy as np
import pytest

import envloom

torch = pytest.importorskip("torch")
ENVS, STEPS = 4, 16


def cartpole(width):
    """With its observation repeated, to make it a large field."""
    space = gymnasium.spaces.Box(-np.inf, np.inf, (width,))
    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformObservation(env, lambda x: np.resize(x, width), space)


class Lists(list):
    def add(self, step, *fields):
        self.append([torch.as_tensor(x) for x in fields])

    def stacked(self):
        return [torch.stack(column) for column in zip(*self, strict=True)]


class Buffers(list):
    def add(self, step, *fields):
        fields = [torch.as_tensor(x) for x in fields]
        self[:] = self or [torch.zeros((STEPS, *x.shape), dtype=x.dtype) for x in fields]
        for buffer, x in zip(self, fields, strict=True):
            buffer[step] = x

    def stacked(self):
        return self


def ppo(pool, storage):
    torch.manual_seed(0)
    net = torch.nn.Linear(pool.single_observation_space.shape[0], 3)  # two logits and a value
    optimizer, batch = torch.optim.SGD(net.parameters(), 1e-3), pool.reset(seed=0)
    for _ in range(3):
        kept = storage()
        with torch.no_grad():
            for step in range(STEPS):
                obs = torch.as_tensor(batch.obs)
                choice = torch.distributions.Categorical(logits=net(obs)[:, :2])
                batch = pool.step(actions := choice.sample())
                outcome = batch.rewards, batch.terminated, batch.truncated
                kept.add(step, obs, batch.actions, choice.log_prob(actions), *outcome)
            obs, actions, old, rewards, terminated, truncated = kept.stacked()
            returns = [net(torch.as_tensor(batch.obs))[:, 2]]
        for step in reversed(range(STEPS)):
            returns.append(rewards[step] + 0.99 * returns[-1] * ~(terminated | truncated)[step])
        for _ in range(2):
            out = net(obs)
            gain = torch.stack(returns[:0:-1]) - out[..., 2]
            now = torch.distributions.Categorical(logits=out[..., :2]).log_prob(actions)
            ratio = (now - old).exp()
            clipped = torch.min(ratio * gain.detach(), ratio.clamp(0.8, 1.2) * gain.detach())
            optimizer.zero_grad()
            (gain.square() - clipped).mean().backward()
            optimizer.step()
    return net.weight.detach()


def gradient(pool, take):
    torch.manual_seed(0)
    net = torch.nn.Linear(pool.single_observation_space.shape[0], 2)
    batch, loss = pool.reset(seed=0), 0
    for _ in range(8):
        choice = torch.distributions.Categorical(logits=net(take(batch.torch().obs)))
        batch = pool.step(actions := choice.sample())
        loss -= choice.log_prob(actions).mean()
    loss.backward()
    return net.weight.grad


@pytest.fixture(params=[4, 4096], ids=["small", "large"])
def pool(request):
    with envloom.make(lambda: cartpole(request.param), ENVS, start_method="inline") as pool:
        yield pool


def test_ppo_with_lists_ends_with_the_weights_of_ppo_with_buffers(pool):
    assert torch.equal(ppo(pool, Lists), ppo(pool, Buffers))


def test_what_autograd_keeps_unseen_gives_the_true_gradient(pool):
    assert torch.equal(gradient(pool, lambda obs: obs), gradient(pool, torch.clone))
