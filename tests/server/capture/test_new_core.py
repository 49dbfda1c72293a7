"""An env that crashed keeps its wrappers, on a new core."""

import gymnasium as gym
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

from envloom import StateError
from envloom.server.capture import layers_of, load_state
from envloom.server.capture.new_core import close_core
from envloom.server.instances.env_handle import EnvHandle
from tests.server.capture.stacks import (
    LIMIT,
    STACKS,
    breakout,
    cartpole,
    lost,
    plain,
    play,
    used,
)
from tests.server.capture.test_rules import Holding, Task


@pytest.mark.parametrize("name", ["cartpole", "hopper", "dm-reacher", "turn-based", "sync-vector"])
def test_an_env_with_a_new_core_goes_on_as_one_that_was_only_reset_and_can_be_captured(name):
    make = STACKS[name]
    (env, capturer), (twin, _) = used(make), used(make)
    layers, replace = layers_of(env), close_core(env)
    layers[-1].damage = True
    replace(make())
    assert layers_of(env) == layers and "damage" not in vars(layers[-1])
    assert plain(env.reset(seed=4)) == plain(twin.reset(seed=4))
    assert play(env, 50) == play(twin, 50)
    load_state(target := make(), capturer.capture(limit=LIMIT))
    assert play(target, 50) == play(twin, 50)


def test_wrappers_references_lead_to_the_new_cores_parts():
    def make():
        ale = (env := breakout()).unwrapped.ale
        return Holding(env, ale=ale, lives=ale.lives, get=lambda: ale)

    env, fresh = make(), make()
    close_core(env)(fresh)
    assert env.ale is env.get() is env.lives.__self__ is env.unwrapped.ale is fresh.ale


class Closing(Task):
    def close(self):
        self.t = None


def test_a_cores_snapshot_is_taken_before_it_is_closed():
    env, _ = used(Closing, 7)
    replace = close_core(env)
    assert env.t is None
    replace(Closing())
    assert env.t == 7


class Slotted(CartPoleEnv):
    __slots__ = ("field",)


def test_a_core_with_slots_is_swapped_and_its_slots_are_named():
    def make():
        return EnvHandle(gym.wrappers.OrderEnforcing(Slotted())).env

    (env, capturer), fresh = used(make), make()
    close_core(env)(fresh)
    assert env.env is env.step.__self__ is fresh.env
    assert list(lost(capturer.capture(limit=LIMIT))) == ["Slotted.__slots__"]


def test_another_stack_is_refused():
    with pytest.raises(StateError, match="was rebuilt as TimeLimit"):
        close_core(cartpole())(gym.make("CartPole-v1"))


def test_views_and_shared_tables_follow_the_core_but_an_observation_stays():
    def make():
        core = (env := STACKS["hopper"]()).unwrapped
        parts = {"height": core.data.qpos[1:2], "foot": core.data.body("foot")}
        return Holding(env, start=core.init_qpos, **parts)

    env, capturer = used(make)
    env.last = last = env.unwrapped.init_qvel
    close_core(env)(make())
    env.reset(seed=8)
    core = env.unwrapped
    assert env.height == core.data.qpos[1] and (env.foot.xpos == core.data.body("foot").xpos).all()
    assert env.start is core.init_qpos and env.last is last is not core.init_qvel
    assert not lost(capturer.capture(limit=LIMIT))
