import functools
import os

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import envloom
from tests.support.evaluation_envs import Dice
from tests.support.inline_pools import closing_inline_pools, inline  # noqa: F401
from tests.support.learner_envs import Counter, Generated, Masked, as_plain

os.environ.setdefault("NUMBA_DISABLE_JIT", "1")  # its buffers would compile for ten seconds
pytest.importorskip("tianshou")
import torch
from tianshou.algorithm.algorithm_base import Policy
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.data import AsyncCollector, Batch, Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv, PettingZooEnv

pytestmark = pytest.mark.filterwarnings("ignore:n_step=", "ignore:n_episode=")


def ours(env, size=3, **options):
    return inline(env, size, **options).as_tianshou()


class Rule(Policy):
    def __init__(self, rule):
        super().__init__(spaces.Discrete(3))
        self.rule = rule

    def forward(self, batch, state=None):
        return Batch(act=self.rule(batch))


def collector_of(envs, policy):
    buffer = VectorReplayBuffer(600, len(envs))
    collector = Collector(policy, envs, buffer, raise_on_nan_in_buffer=True)
    collector.reset()
    return collector


def stored(collector):
    return collector.buffer.sample(0)[0]


def assert_same_transitions(data, expected):
    for key in "obs", "act", "rew", "terminated", "truncated", "obs_next":
        assert Batch(x=data[key]) == Batch(x=expected[key]), key


@pytest.mark.parametrize("autoreset", ["same_step", "next_step", "disabled"])
def test_a_collector_stores_what_it_does_from_a_dummy_env(autoreset):
    def collect(envs):
        assert envs.seed(3) == [[3], [4], [5]]
        collector = collector_of(envs, Rule(lambda batch: batch.info.hint))
        stats = [collector.collect(n_step=30), collector.collect(n_episode=7)]
        stats += [collector.collect(n_episode=2), collector.collect(n_step=30, random=True)]
        return stored(collector), [each.returns.tolist() for each in stats]

    envs, reference = ours(Dice, autoreset=autoreset), DummyVectorEnv([Dice] * 3)
    for worker in reference.workers:  # the class has one space for all its envs
        worker.env.action_space = worker.action_space = spaces.Discrete(3)
    (data, returns), (expected, expected_returns) = collect(envs), collect(reference)
    assert_same_transitions(data, expected)
    assert returns == expected_returns and data.info.envloom_valid.all()
    assert data.info.hint.tolist() == expected.info.hint.tolist()
    seeds = zip(envs.get_env_attr("seeds"), reference.get_env_attr("seeds"), strict=True)
    assert all(len(own) - len(theirs) in (0, 1) for own, theirs in seeds)  # one may be waiting


def test_nested_spaces_go_both_ways():
    box, choice = spaces.Box(0, 1, (2,)), spaces.Discrete(3)
    observed = spaces.Dict(a=box, b=spaces.Dict(c=choice))
    make = functools.partial(Generated, observed, spaces.Dict(push=box, pick=choice), "numbers")
    policy = Rule(lambda batch: Batch(push=batch.obs.a, pick=batch.obs.b.c))
    policy.map_action = lambda act: act
    data = []
    for envs in ours(make), DummyVectorEnv([make] * 3):
        envs.seed(0)
        collector = collector_of(envs, policy)
        collector.collect(n_step=30)
        data.append(stored(collector))
    assert_same_transitions(*data)

    pair = spaces.Tuple([choice, box])
    envs = ours(functools.partial(Generated, pair, pair, "numbers"), 2)
    obs = Batch(envs.reset()[0])
    envs.step(obs[::-1], [1, 0])
    given = as_plain(envs.get_env_attr("last_action"))
    assert given == [[row["0"], row["1"].tolist()] for row in obs]


def test_masks_keep_a_q_policy_to_legal_actions():
    class Values(torch.nn.Module):
        def forward(self, obs, state=None, info=None):
            return torch.rand(len(obs), 5), state

    envs = ours(Masked)
    obs, infos = envs.reset()
    assert [info["action_mask"].argmax() for info in infos] == obs.tolist()
    policy = DiscreteQLearningPolicy(model=Values(), action_space=Masked.action_space)
    collector_of(envs.with_masks(), policy).collect(n_step=30)
    assert envs.get_env_attr("illegal") == [0, 0, 0]
    with pytest.raises(ValueError, match="no action mask"):
        ours(Dice).with_masks()


def test_a_crash_is_stored_as_truncated_and_not_valid():
    def act(batch):
        return np.where((batch.obs[:, 0] == 2) & [False, True], Counter.CRASH, Counter.GO)

    envs = envloom.make(Counter, 2, num_workers=1).as_tianshou()
    collector = collector_of(envs, Rule(act))
    collector.collect(n_step=8)
    collector.close()
    data = stored(collector)
    assert data.obs_next[:, 0].tolist() == [1, 2, 3, 4, 1, 2, 2, 1]
    assert np.flatnonzero(~data.info.envloom_valid).tolist() == [6]
    assert np.flatnonzero(data.truncated).tolist() == [6] and not data.terminated.any()
    assert data.info.envloom_fault.status.tolist() == [0] * 6 + [envloom.Status.CRASH, 0]


def test_a_raised_fault_leaves_the_envs_usable():
    envs = ours(Counter, 2, on_fault="raise")
    envs.reset([1])
    with pytest.raises(KeyError, match="planted"):
        envs.step([Counter.RAISE], [1])
    envs.reset()
    assert envs.step(np.zeros(2, int))[0].tolist() == [[1], [1]]


def test_a_reset_after_a_setting_or_with_arguments_is_a_real_one():
    envs = ours(Counter, 1, env_kwargs={"length": 1})
    envs.reset()
    envs.step([0])
    envs.set_env_attr("failing_resets", 1)
    assert envs.reset()[1][0]["envloom_fault"] == {"status": envloom.Status.RESET_ERROR}
    envs = ours(Dice, 2)
    obs, _ = envs.reset(seed=9)
    assert obs.tolist() == [Dice().reset(seed=9)[0].tolist()] * 2


def test_an_episode_lost_to_a_partial_reset_of_its_shard_is_not_valid():
    class ResetsAll(gymnasium.vector.SyncVectorEnv):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)

    envs = ours(
        lambda n: ResetsAll([Counter] * n, autoreset_mode="SameStep"),
        2,
        batched=True,
        num_workers=1,
    )
    envs.reset()
    envs.step([0, 0])
    envs.reset([0])
    *_, truncated, infos = envs.step([0, 0])
    assert truncated.tolist() == [False, True] == [not info["envloom_valid"] for info in infos]
    assert envs.reset([1])[0].tolist() == [[0]]


@pytest.mark.filterwarnings("ignore:Using async")
def test_the_async_collector_stores_what_it_does_from_a_dummy_env():
    class Hinted(Rule):
        def forward(self, batch, state=None):
            return Batch(act=batch.info.hint, state=Batch(hidden=batch.info.hint.copy()))

    def collect(envs):
        envs.seed(3)
        collector = AsyncCollector(Hinted(None), envs, VectorReplayBuffer(600, 3))
        collector.collect(n_step=30, reset_before_collect=True)
        return stored(collector)

    assert_same_transitions(collect(ours(Dice)), collect(DummyVectorEnv([Dice] * 3)))


def test_a_game_in_tianshous_wrapper_gives_its_turns_and_every_seats_reward():
    from pettingzoo.classic.tictactoe import tictactoe

    def game():
        return PettingZooEnv(tictactoe.env())

    def collect(envs):
        collector = collector_of(envs, Rule(lambda batch: batch.obs.mask.argmax(1)))
        collector.collect(n_step=45)
        return stored(collector)

    data, expected = collect(ours(game)), collect(DummyVectorEnv([game] * 3))
    assert data.rew.shape == (45, 2) and data.rew.min() == -1
    for key in "act", "rew", "terminated", "truncated":
        assert np.array_equal(data[key], expected[key]), key
    for key in "agent_id", "obs", "mask":
        assert np.array_equal(data.obs[key], expected.obs[key]), key
        assert np.array_equal(data.obs_next[key], expected.obs_next[key]), key
