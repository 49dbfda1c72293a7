"""Vector envs that are not a `SyncVectorEnv`, and so take seeds and give infos in other ways."""

import contextlib

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers.vector import RecordEpisodeStatistics

import envloom
from envloom import Status
from tests.support.comparing import kill_worker

# Sticky actions make every step depend on the seed.
PONG = {"repeat_action_probability": 0.5}
SIZE = 3


@pytest.fixture(scope="module")
def ale():
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    envs = gymnasium.make_vec("ALE/Pong-v5", SIZE, "vector_entry_point", **PONG)
    with contextlib.closing(envs):
        yield envs


@pytest.fixture(scope="module")
def shared_pong(ale):
    options = {"batched": True, "num_workers": 1, "journal_size": 0, "env_kwargs": PONG}
    with envloom.make("ALE/Pong-v5", SIZE, seed=0, **options) as pool:
        yield pool


@pytest.fixture
def pong(shared_pong):
    shared_pong.reset(seed=0)
    return shared_pong


def assert_goes_on_alike(pool, batch, ale, obs):
    for actions in np.random.default_rng(0).integers(2, 4, (25, SIZE)):
        assert not batch.engine_status.any()
        np.testing.assert_array_equal(batch.obs, obs)
        batch, obs = pool.step(actions), ale.step(actions)[0]
        assert batch.valid.all()
    assert len({row.tobytes() for row in obs}) == SIZE


def test_ale_begins_from_the_new_seeds_that_its_rows_show_after_a_death(pong, ale):
    idle = np.zeros(SIZE, int)
    episodes = pong.step(idle).episode_index.copy()
    kill_worker(pong, 0)
    assert pong.step(idle).engine_status.tolist() == [Status.COLLATERAL] * SIZE
    batch = pong.step(idle)
    assert not batch.engine_status.any()
    assert (batch.episode_index - episodes).tolist() == [1] * SIZE
    assert len({*batch.episode_seed.tolist(), *range(SIZE)}) == 2 * SIZE
    assert batch.episode_seed.max() < 2**31, "ale-py takes no larger seed"
    obs, _ = ale.reset(seed=batch.episode_seed.astype(np.int32))
    assert_goes_on_alike(pong, batch, ale, obs)


@pytest.mark.parametrize("seeds", [[5, 1, 8], [5, None, 8]], ids=["all", "some"])
def test_ale_takes_a_list_of_seeds(pong, ale, seeds):
    ale.reset(seed=0)
    obs, _ = ale.reset(seed=np.array([-1 if x is None else x for x in seeds], np.int32))
    batch = pong.reset(seed=seeds)
    assert not batch.engine_status.any()
    assert batch.episode_seed.tolist() == [5, 1, 8]
    assert_goes_on_alike(pong, batch, ale, obs)


@pytest.mark.parametrize(
    ("seed", "env_ids", "seeds"),
    [(30, [1], [0, 31, 2]), (30, [0, 2], [30, 1, 32]), ([9, 7], [2, 1], [0, 7, 9])],
    ids=["one", "apart", "listed"],
)
def test_ale_takes_a_seeded_partial_reset(pong, ale, seed, env_ids, seeds):
    ale.reset(seed=0)
    ale.step(np.full(SIZE, 2))
    episodes = pong.step(np.full(SIZE, 2)).episode_index.copy()
    mask = np.isin(range(SIZE), env_ids)
    obs, _ = ale.reset(seed=np.array(seeds, np.int32)[mask], options={"reset_mask": mask})
    batch = pong.reset(seed=seed, env_ids=env_ids)
    assert not batch.engine_status.any()
    assert batch.episode_seed.tolist() == seeds
    assert (batch.episode_index - episodes).tolist() == mask.tolist()
    assert_goes_on_alike(pong, batch, ale, obs)


def test_a_dict_in_a_batched_info_reaches_only_the_rows_that_its_mask_names():
    direct = RecordEpisodeStatistics(gymnasium.make_vec("CartPole-v1", 6, "vector_entry_point"))
    options = {"batched": True, "num_workers": 1, "wrappers": [RecordEpisodeStatistics]}
    with envloom.make("CartPole-v1", 6, seed=4, **options) as pool, contextlib.closing(direct):
        pool.reset()
        direct.reset(seed=4)
        episodes = 0
        for actions in np.random.default_rng(1).integers(2, size=(80, 6)):
            infos, info = pool.step(actions).infos, direct.step(actions)[4]
            ended = np.flatnonzero(info.get("_episode", [])).tolist()
            returns = {i: own["episode"]["r"] for i, own in enumerate(infos) if "episode" in own}
            assert returns == {i: info["episode"]["r"][i] for i in ended}
            episodes += len(ended)
        assert episodes > 6
