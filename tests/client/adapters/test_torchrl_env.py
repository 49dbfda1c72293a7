import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import envloom
from envloom.shared.errors import UsageError
from envloom.shared.spaces.leaves import leaves_of
from tests.support.evaluation_envs import Dice
from tests.support.inline_pools import closing_inline_pools, inline  # noqa: F401
from tests.support.learner_envs import Counter, Generated, Masked, generated_space

pytest.importorskip("torchrl")
import torch
from torchrl.collectors import Collector
from torchrl.envs import (
    ActionMask,
    FrameSkipTransform,
    GymWrapper,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VecNormV2,
    check_env_specs,
)


def ours(env, size=3, **options):
    return inline(env, size, **options).as_torchrl()


def serial(make):
    return SerialEnv(3, lambda: GymWrapper(make(), categorical_action_encoding=True))


def by_obs(observation):
    return (observation[:, 0] * 1000).long() % 2


def assert_equal(data, expected):
    assert data.shape == expected.shape
    for key in expected.keys(True, True):
        assert data[key].dtype == expected[key].dtype, key
        assert torch.equal(data[key], expected[key]), key


@pytest.mark.parametrize("autoreset", ["same_step", "next_step", "disabled"])
def test_rollouts_equal_those_of_a_serial_env(autoreset):
    env, reference = ours(Dice, autoreset=autoreset), serial(Dice)
    assert env.set_seed(5) == reference.set_seed(5)
    for flags in (
        {"break_when_any_done": False},
        {"break_when_any_done": True},
        {"break_when_any_done": False, "break_when_all_done": True},
        {"break_when_any_done": False},
    ):
        data = env.rollout(20, by_obs, **flags)
        assert_equal(data, reference.rollout(20, by_obs, **flags).exclude("_step"))
        assert data["next", "done"].any() and not data["next", "faulted"].any()


def test_a_collector_gets_the_same_frames_and_closes_the_pool():
    def collect(env):
        env.set_seed(1)
        collector = Collector(env, by_obs, frames_per_batch=60, total_frames=120)
        batches = [batch.clone() for batch in collector]
        collector.shutdown()
        return torch.cat(batches, 1)

    env = envloom.make("CartPole-v1", 3, num_workers=2).as_torchrl()
    data = collect(env)
    assert_equal(data, collect(serial(lambda: gymnasium.make("CartPole-v1"))))
    assert data["next", "done"].any() and "closed" in repr(env.pool)


def test_a_collector_keeps_the_marks_of_faults():
    def act(observation, step_count):
        return torch.where(step_count[:, 0] == 2, Counter.RAISE, Counter.GO)

    env = TransformedEnv(ours(Counter, 1), StepCounter())
    for data in Collector(env, act, frames_per_batch=6, total_frames=12):
        assert data["next", "faulted"].ravel().tolist() == [False, False, True] * 2
        assert data["next", "observation"].ravel().tolist() == [1, 2, 2] * 2


def test_no_env_is_reset_twice():
    env = ours(Dice)
    data = env.rollout(30, by_obs, break_when_any_done=False)
    episodes = 1 + data["next", "done"].sum((1, 2))
    assert [len(seeds) for seeds in env.pool.get_attr("seeds")] == episodes.tolist()


@pytest.mark.parametrize("seed", range(6))
def test_nested_spaces_pass_the_spec_check_and_actions_arrive(seed):
    rng = np.random.default_rng(seed)
    observed, acted = generated_space(rng, 2), generated_space(rng, 2)
    env = ours(functools.partial(Generated, observed, acted, "mixed"))
    check_env_specs(env, break_when_any_done="both")
    data, arrived = env.rand_step(env.reset()), env.pool.get_attr("last_action")
    for leaf in leaves_of(acted):
        sent = data[("action", *map(str, leaf.path))].reshape(3, *leaf.shape)
        assert sent.tolist() == [leaf.pick(action, "action").tolist() for action in arrived]
        assert all(np.asarray(leaf.pick(x, "action")) in leaf.space for x in arrived)


def test_text_is_observed_as_it_is():
    space = spaces.Dict(said=spaces.Text(6), level=spaces.Discrete(3))
    make = functools.partial(Generated, space, spaces.Discrete(2), "numbers")
    env, one = ours(make, seed=0), make()
    data = env.rollout(12, break_when_any_done=False)
    said = [one.reset(seed=0)[0]["said"]]
    for _ in range(11):
        obs, _, terminated, truncated, _ = one.step(0)
        said.append((one.reset()[0] if terminated or truncated else obs)["said"])
    assert list(data[0]["said"]) == said and data[0]["next", "done"].any()
    check_env_specs(env)


def test_masks_drive_the_action_mask_transform():
    env = ours(Masked)
    masked = TransformedEnv(env, ActionMask())
    check_env_specs(masked)
    data = masked.rollout(10)
    assert torch.equal(data["action"], data["action_mask"].long().argmax(-1))
    assert env.pool.get_attr("illegal") == [0, 0, 0]
    game = TransformedEnv(ours("envloom/Leduc-v0", check_actions=True, seed=0), ActionMask())
    ends = game.rollout(30, break_when_any_done=False)["next"]
    assert not ends["faulted"].any() and (ends["done"].sum(0) == 1).any()
    assert ours("Taxi-v4" if "Taxi-v4" in gymnasium.registry else "Taxi-v3").reset()[
        "action_mask"
    ].shape == (3, 6)


@pytest.mark.parametrize("autoreset", ["same_step", "next_step", "disabled"])
def test_a_faulted_row_is_truncated_and_marked(autoreset):
    env = ours(Counter, 2, autoreset=autoreset)
    data = env.step_and_maybe_reset(env.reset().set("action", torch.tensor([0, 0])))[1]
    step, data = env.step_and_maybe_reset(data.set("action", torch.tensor([0, Counter.RAISE])))
    shown = {key: value.ravel().tolist() for key, value in step["next"].items()}
    assert shown["faulted"] == shown["truncated"] == shown["done"] == [False, True]
    assert shown["terminated"] == [False, False] and shown["observation"] == [2, 1]
    after = env.step(data.set("action", torch.tensor([0, 0])))["next"]
    assert after["observation"].ravel().tolist() == [3, 1] and not after["faulted"].any()


def test_misuse_is_refused_and_the_pool_outlives_its_adapter():
    env = ours(Counter, 1, env_kwargs={"length": 1})
    data = env.step(env.reset().set("action", torch.tensor([0])))
    with pytest.raises(UsageError, match="reset them"):
        env.step(data)
    pool = env.pool
    env.__del__()
    assert len(pool.reset()) == 1
    with pytest.raises(ValueError, match="'reward' has another meaning"):
        ours(lambda: Generated(spaces.Dict(reward=Dice.action_space), Dice.action_space, "mixed"))
    with pytest.raises(ValueError, match="next_step"):
        ours("CartPole-v1", batched=True)


def test_running_statistics_equal_those_over_a_serial_env_past_partial_resets():
    def normalized(env):
        env = TransformedEnv(env, VecNormV2(in_keys=["observation"], reduce_batch_dims=True))
        env.set_seed(2)
        return env.rollout(40, lambda observation: torch.ones(3).long(), break_when_any_done=False)

    data = normalized(ours("CartPole-v1"))
    assert_equal(data, normalized(serial(lambda: gymnasium.make("CartPole-v1"))))
    assert (data["next", "done"].sum(0) == 1).any()


@pytest.mark.parametrize("autoreset", ["same_step", "disabled"])
def test_skipped_frames_stop_at_an_episodes_end(autoreset):
    limited = [lambda n=n: gymnasium.make("CartPole-v1", max_episode_steps=n) for n in (2, 4)]
    env = TransformedEnv(ours(limited, 2, autoreset=autoreset), FrameSkipTransform(3))
    ends = env.rollout(4, break_when_any_done=False)["next"]
    assert ends["reward"].squeeze(-1).tolist() == [[2, 2, 2, 2], [3, 1, 3, 1]]
    assert ends["truncated"].squeeze(-1).tolist() == [[1, 1, 1, 1], [0, 1, 0, 1]]
    assert not ends["faulted"].any() and ends["observation"].all()


def test_a_game_says_whose_turn_it_is_and_what_every_seat_got():
    env = ours("pettingzoo.classic.tictactoe.tictactoe:env", 1)
    moves = iter([0, 3, 1, 4, 2])
    data = env.rollout(5, lambda *observed: torch.tensor([next(moves)]))[0]
    assert data["actor"].ravel().tolist() == [0, 1, 0, 1, 0]
    assert data["next", "seat_rewards"].tolist() == [[0, 0]] * 4 + [[1, -1]]


def test_the_envs_attributes_methods_and_reset_arguments_are_reached_as_in_a_serial_env():
    env, reference = ours("CartPole-v1"), serial(lambda: gymnasium.make("CartPole-v1"))
    each = [{"seed": seed, "options": {"low": 0.01 * seed}} for seed in (1, 2, 3)]
    assert_equal(env.reset(list_of_kwargs=each), reference.reset(list_of_kwargs=each))
    assert env.gravity == [9.8] * 3 and env.get_wrapper_attr("tau") == [0.02] * 3
    assert not hasattr(env, "missing") and not env.pool.panics()
    env.close()
    assert not hasattr(env, "gravity")
