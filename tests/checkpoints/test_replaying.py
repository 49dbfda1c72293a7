"""Under `state_by="replay"`, a new core plays the episode again, in any process."""

import functools
import importlib.util
import os

import pytest

from envloom import StateError, Status
from tests.checkpoints import envs
from tests.checkpoints.playing import play_on
from tests.recovery.disturbing import BOTH_PATHS, assert_same_rows, kill_worker, losses, make
from tests.recovery.envs import Tally


def needs(package):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")


def assert_goes_on_elsewhere(env, num_envs, before, after, **options):
    options |= {"state_by": "replay", "wrappers": [Tally]}
    with make(env, num_envs, **options) as source:
        _, batch = play_on(source, source.reset(), before)
        assert batch.episode_index.all() and batch.episode_length.any()
        state, (expected, _) = source.state_dict(), play_on(source, batch, after)
    with make(env, num_envs, seed=9, **options) as pool:
        for _ in range(2):  # into new envs, and into used ones
            assert_same_rows(play_on(pool, pool.load_state_dict(state), after)[0], expected)
            assert pool.get_attr("tally") == [before + after] * num_envs


def test_generators_handles_and_files_are_made_anew(tmp_path):
    tasks = [envs.GeneratingAnew, envs.BehindAHandleAnew, functools.partial(envs.InAFile, tmp_path)]
    assert_goes_on_elsewhere(tasks, 3, 13, 20)


def test_pybullet_goes_on_from_the_middle_of_an_episode():
    needs("pybullet")
    assert_goes_on_elsewhere(envs.Falling, 2, 13, 20)


@BOTH_PATHS
def test_pybullet_is_refused_by_default_and_goes_on_through_a_death(standby):
    needs("pybullet")
    with make(envs.Falling, standby=standby) as pool, make(envs.Falling) as twin:
        batches = [play_on(each, each.reset(), 13)[1] for each in (pool, twin)]
        with pytest.raises(StateError, match="state_by='replay'"):
            pool.get_state()
        kill_worker(pool)
        assert_same_rows(play_on(pool, batches[0], 20)[0], play_on(twin, batches[1], 20)[0])
        assert losses(pool) == (0, 0)


def test_a_replay_is_checked_and_is_never_made_unasked():
    with make(envs.InItsClass, 1, state_by="replay") as pool, make(envs.InItsClass, 1) as other:
        play_on(pool, pool.reset(), 4)
        state = pool.get_state()
        with pytest.raises(StateError, match="needs that here too"):
            other.set_state(state)
        with pytest.raises(StateError, match="has begun a new episode"):
            pool.set_state(state)
        assert pool.panics()[0].code == Status.RESET_ERROR
        assert "did not repeat itself" in pool.panics()[0].message and pool.step([0]).valid.all()


def doom():
    import gymnasium
    import vizdoom.gymnasium_wrapper  # noqa: F401

    return gymnasium.make("VizdoomDefendCenter-v1", max_episode_steps=25, frame_skip=4)


def crossing():
    import sumo

    os.environ["SUMO_HOME"] = sumo.SUMO_HOME
    import sumo_rl

    nets = os.path.join(os.path.dirname(sumo_rl.__file__), "nets", "single-intersection")
    files = (os.path.join(nets, f"single-intersection.{x}.xml") for x in ("net", "rou"))
    return sumo_rl.SumoEnvironment(*files, single_agent=True, num_seconds=125, sumo_warnings=False)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("env", "package", "seeding"), [(doom, "vizdoom", "episode"), (crossing, "sumo_rl", "stream")]
)
def test_a_simulator_in_a_process_of_its_own_goes_on(env, package, seeding, tmp_path, monkeypatch):
    needs(package)
    monkeypatch.chdir(tmp_path)
    assert_goes_on_elsewhere(env, 1, 35, 30, seeding=seeding)
