"""A state is known, shown or vouched to be whole. Any other is refused, or its row is flagged."""

import functools

import gymnasium as gym
import pytest

from envloom import StateError, Status
from tests.checkpoints import envs
from tests.checkpoints.playing import play_on
from tests.recovery import stacks
from tests.recovery.disturbing import assert_same_rows, kill_worker, make
from tests.recovery.envs import Holding, Tally


def files_in(folder):
    return {path: path.read_bytes() for path in folder.iterdir()}


def test_what_is_not_shown_is_refused_with_the_cure_and_changes_nothing(tmp_path):
    (folder := tmp_path / "own").mkdir()
    kinds = {
        envs.Generating: r"Generating\.levels cannot be pickled",
        envs.InItsClass: "went another way",
        envs.InItsModule: "went another way",
        envs.ReadAtReset: "went another way",
        envs.BehindAHandle: "went another way",
        functools.partial(envs.InAFile, folder): r"\.notes",
        functools.partial(envs.InAMapping, folder): "wrote to",
    }
    with make([*kinds, stacks.Walk], len(kinds) + 1) as pool:
        pool.reset()
        before = files_in(folder)
        for env, words in enumerate(kinds.values()):
            with pytest.raises(StateError, match=f"env {env} .*{words}.*state_by='replay'"):
                pool.get_state([env])
        assert pool.get_state([len(kinds)]) and files_in(folder) == before
        assert pool.step([0] * pool.num_envs).valid.all() and not pool.panics()


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        (stacks.Walk, {"start_method": "inline"}, "inline"),
        (Holding, {"env_kwargs": {"what": "thread", "when": "build"}}, "holds a thread"),
    ],
)
def test_where_there_can_be_no_rehearsal_the_user_has_to_vouch(env, options, words):
    with make(env, **options) as pool, make(env, state_by="capture", **options) as vouched:
        pool.reset()
        with pytest.raises(StateError, match=f"{words}.*state_by='capture'"):
            pool.get_state()
        _, batch = play_on(vouched, vouched.reset(), 4)
        state, (expected, _) = vouched.state_dict(), play_on(vouched, batch, 12)
        assert_same_rows(play_on(vouched, vouched.load_state_dict(state), 12)[0], expected)


def test_it_is_shown_again_when_a_new_kind_of_thing_is_in_it():
    with make(envs.Changing) as pool:
        play_on(pool, pool.reset(), 4)
        assert pool.get_state()
        pool.call("take_a_handle", env_ids=[1])
        with pytest.raises(StateError, match="env 1"):
            pool.get_state()


def test_an_env_that_refuses_random_actions_is_shown_by_its_last_ones():
    with make(envs.Strict, start_method="spawn") as pool:
        pool.reset(), pool.step([1, 0])
        batch = pool.set_state(pool.get_state([0]) * 2)
        assert batch.obs[0] == batch.obs[1] and len(set(pool.step([1, 1]).rewards)) == 1


def test_an_env_that_raises_in_both_rehearsals_alike_is_shown():
    with make(envs.Brief) as pool:
        pool.reset(), pool.step([1, 0])
        pool.set_state(pool.get_state([0]) * 2)
        assert len(set(pool.step([1, 1]).rewards)) == 1 and not pool.panics()


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_a_checkpoint_flags_those_rows_and_keeps_their_wrappers_and_settings(autoreset):
    tasks, options = [envs.InItsClass, stacks.Walk], {"wrappers": [Tally], "autoreset": autoreset}
    with make(tasks, **options) as source, make(tasks, seed=5, standby=False, **options) as pool:
        source.set_attr("length", 7)
        play_on(source, source.reset(), 5)
        with pytest.warns(match="new episodes when loaded: .*InItsClass"):
            state = source.state_dict()
        with pytest.warns(match=r"envs \[0\] begin new episodes"):
            loaded = pool.load_state_dict(state)
        assert loaded.engine_status.tolist() == [Status.COLLATERAL, Status.OK]
        assert (loaded.episode_index.tolist(), loaded.episode_length.tolist()) == ([1, 0], [0, 5])
        assert (pool.get_attr("tally"), pool.get_attr("length")) == ([5, 5], [7, 7])
        kill_worker(pool)
        pool.step([0, 0])
        for each in source.step([0, 0]), pool.step([0, 0]):
            assert each.valid.all()
        assert source.step([0, 0]).episode_return[1] == each.episode_return[1]


def test_a_vector_env_that_is_not_shown_is_flagged_as_a_whole():
    def build(num_envs):
        return gym.vector.SyncVectorEnv([lambda: Tally(envs.InItsClass())] * num_envs)

    with make(build, batched=True) as source, make(build, batched=True) as pool:
        play_on(source, source.reset(), 5)
        with pytest.warns(match="new episodes"):
            loaded = pool.load_state_dict(source.state_dict())
        assert loaded.engine_status.tolist() == [Status.COLLATERAL] * 2
        assert pool.get_attr("tally") == [5, 5] and pool.step([0, 0]).valid.all()


def test_a_game_that_draws_its_observations_on_a_surface_goes_on():
    pong = pytest.importorskip("pettingzoo.butterfly.cooperative_pong.cooperative_pong")
    with make(pong.parallel_env, 1) as source, make(pong.parallel_env, 1, seed=3) as pool:
        _, batch = play_on(source, source.reset(), 4)
        loaded = pool.load_state_dict(source.state_dict())
        assert_same_rows(play_on(pool, loaded, 4)[0], play_on(source, batch, 4)[0])


def test_a_box2d_world_that_outlives_its_episodes_is_exact_only_from_its_first():
    pytest.importorskip("Box2D")
    with make("BipedalWalker-v3", 1, env_kwargs={"max_episode_steps": 30}) as pool:
        _, batch = play_on(pool, pool.reset(), 20)
        state, (expected, _) = pool.state_dict(), play_on(pool, batch, 50)
        assert_same_rows(play_on(pool, pool.load_state_dict(state), 50)[0], expected)
        pool.reset()
        with pytest.raises(StateError, match="outlives an episode"):
            pool.get_state()


def test_workers_share_a_hash_seed_and_a_state_under_another_is_flagged(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with make(stacks.Walk, 1) as source:
        source.reset()
        state = source.state_dict()
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    with make(stacks.Walk, 1) as pool, pytest.warns(match="hash seed 0"):
        assert pool.load_state_dict(state).engine_status.tolist() == [Status.COLLATERAL]
