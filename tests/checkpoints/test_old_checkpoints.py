"""A release saved each of these files after `play_to_the_save`. Never rewrite them."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

from envloom import Status
from tests.checkpoints import envs
from tests.checkpoints.playing import play_on
from tests.recovery import stacks
from tests.recovery.disturbing import kill_worker, make, random_actions
from tests.recovery.envs import Tally

FOLDER = Path(__file__).with_name("of_52c0a8b")
POOLS = {  # each with the package that it needs
    "walk": (stacks.Walk, {"wrappers": [Tally]}, "gymnasium"),
    "lander": (stacks.lander, {"env_kwargs": {"length": 9}}, "Box2D"),
    "vector": (stacks.vector, {"batched": True}, "gymnasium"),
    "weiss": ("weiss", {"layout": "minimal"}, "weiss_sim"),
    "settled": (envs.Settled, {"wrappers": [Tally]}, "gymnasium"),
    "replayed": (envs.GeneratingAnew, {"wrappers": [Tally]}, "gymnasium"),
}


def open_pool(name, **more):
    env, options, package = POOLS[name]
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    return make(env, **options, **more)


def play_to_the_save(pool):
    return play_on(pool, pool.reset(), 13)[1]


@pytest.mark.parametrize("release", ["52c0a8b", "0.2.0"])
@pytest.mark.parametrize(
    ("name", "state_by"),
    [*((x, "auto") for x in ("walk", "lander", "vector", "weiss")), ("replayed", "replay")],
)
def test_one_that_is_whole_goes_on_exactly_and_through_a_death(name, state_by, release):
    with (
        open_pool(name, state_by=state_by, standby=False) as pool,
        open_pool(name, start_method="inline") as twin,
    ):
        loaded, batch = pool.load(FOLDER.with_name(f"of_{release}") / name), play_to_the_save(twin)
        for step in range(12):
            for field in "obs", "rewards", "engine_status", "episode_return", "episode_index":
                np.testing.assert_allclose(getattr(loaded, field), getattr(batch, field), 1e-4)
            if step == 2:
                kill_worker(pool)
            actions = random_actions(twin, batch, np.random.default_rng(step))
            loaded, batch = pool.step(actions), twin.step(actions)


def test_a_state_of_version_2_puts_an_env_where_its_source_was():
    state = FOLDER.with_name("of_0.2.0").joinpath("walk.state").read_bytes()
    with open_pool("walk") as pool:
        source = play_to_the_save(pool).obs[1]
        pool.reset(seed=5), pool.set_attr("tally", 0)
        np.testing.assert_allclose(pool.set_state([state], [0]).obs[0], source, 1e-4)
        assert pool.get_attr("tally") == [13, 0]


@pytest.mark.parametrize("name", ["settled", "replayed"])
def test_one_that_is_not_shown_to_be_is_flagged_unless_the_user_vouches(name):
    with open_pool(name) as pool, pytest.warns(match="begin new episodes.*state_by"):
        assert pool.load(FOLDER / name).engine_status.tolist() == [Status.COLLATERAL] * 2
        assert name == "replayed" or pool.get_attr("tally") == [13, 13]
    with open_pool(name, state_by="capture", start_method="inline") as pool:
        batch = pool.load(FOLDER / name)
        assert (batch.engine_status.tolist(), batch.episode_length.tolist()) == ([0, 0], [4, 4])
