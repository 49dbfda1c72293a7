"""A state that does not fit is refused, and the pool stays as it was."""

import io
import pickle
from functools import partial

import numpy as np
import pytest

from envloom import StateError
from tests.checkpoints import envs
from tests.checkpoints.playing import play_on
from tests.recovery.disturbing import assert_same_rows, make

inline = partial(make, start_method="inline")


def test_checking_a_state_writes_nothing_to_the_envs_files(tmp_path):
    with make(envs.logging_walk, env_kwargs={"folder": tmp_path}) as pool:
        play_on(pool, pool.reset(), 3)
        pool.state_dict()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["step\n" * 3 + "closed\n"] * 2


def test_bad_files_and_other_pools_are_refused_and_change_nothing(tmp_path):
    path = tmp_path / "envs"

    def saved(env, num_envs=2, **options):
        with inline(env, num_envs, **options) as other:
            other.reset()
            other.save(path)
        return path.read_bytes()

    good = saved("CartPole-v1")
    files = {
        b"": "cut off",
        good[:-40]: "cut off",
        good[:500] + bytes([good[500] ^ 1]) + good[501:]: "damaged",
        pickle.dumps({}): "not an envloom checkpoint",
        good[:8] + b"\2" + good[9:]: "version 2",
        saved("CartPole-v1", 3): "num_envs=3",
        saved("CartPole-v1", autoreset="next_step"): "autoreset",
        saved("CartPole-v0"): "of CartPole-v0",
        saved("Acrobot-v1"): r"Discrete\(3\)",
        saved("CartPole-v1", wrappers=["gymnasium.wrappers:NormalizeReward"]): "NormalizeReward",
    }
    with inline("CartPole-v1", seed=3) as pool, inline("CartPole-v1", seed=3) as twin:
        batch = pool.reset()
        for data, words in files.items():
            path.write_bytes(data)
            with pytest.raises(StateError, match=words):
                pool.load(path)
        state = pool.get_state()
        for states in [state[1], state[0][:-1]], [state[1], b"junk"]:
            with pytest.raises(StateError, match="env 1"):
                pool.set_state(states)
        with pytest.raises(ValueError, match="expected 2"):
            pool.set_state(state[:1])
        with pytest.raises(TypeError, match="list"):
            pool.set_state(state[0])
        with pytest.raises(StateError, match="state_dict"):
            pool.load_state_dict({"weights": 1})
        with pytest.raises(FileNotFoundError, match="nowhere"):
            pool.save(tmp_path / "nowhere" / "envs")
        assert_same_rows(play_on(pool, batch, 30)[0], play_on(twin, twin.reset(), 30)[0])


def test_a_state_that_has_fitted_one_env_is_still_refused_by_another_kind():
    with inline(["CartPole-v1", "CartPole-v0"]) as pool:
        pool.reset()
        states = pool.get_state()
        for _ in range(2):
            pool.set_state(states)
            with pytest.raises(StateError, match=r"env 1 .*of CartPole-v1"):
                pool.set_state(states[:1] * 2)


def test_without_strict_it_loads_what_fits_and_says_what_did_not():
    with inline(["CartPole-v1", "CartPole-v0"]) as source, inline("CartPole-v1", 3) as pool:
        _, batch = play_on(source, source.reset(), 5)
        with pytest.warns(match=r"num_envs=2.*envs \[1\] were not loaded: it is of CartPole-v0"):
            loaded = pool.load_state_dict(source.state_dict(), strict=False)
        assert loaded.episode_length.tolist() == [5, 0, 0]
        assert np.array_equal(loaded.obs[0], batch.obs[0]) and pool.step([0] * 3).valid.all()


def test_torch_loads_a_state_dict_by_default():
    torch = pytest.importorskip("torch")
    with inline("CartPole-v1", journal_size=0) as pool:
        first = pool.reset().obs.copy()
        torch.save({"envs": pool.state_dict()}, file := io.BytesIO())
        pool.step([0, 0])
        state = torch.load(io.BytesIO(file.getvalue()))["envs"]
        assert np.array_equal(pool.load_state_dict(state).obs, first)


def test_an_env_that_is_asked_for_itself_is_a_true_copy_or_is_refused():
    pytest.importorskip("mujoco"), pytest.importorskip("Box2D")
    with inline("Hopper-v5", 1) as pool:
        play_on(pool, pool.reset(), 5)
        (copy,), action = pool.get_attr("unwrapped"), np.full(3, 0.1, np.float32)
        assert np.array_equal(copy.step(action)[0], pool.step([action]).obs[0])
    with inline("LunarLander-v3", 1) as pool:
        pool.reset()
        with pytest.raises(StateError, match="get_state"):
            pool.get_attr("unwrapped")
