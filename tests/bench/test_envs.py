import pytest
from gymnasium.utils.env_checker import check_env

from envloom.bench.workloads import WORKLOADS
from envloom.server.envs.idle import IdleEnv
from envloom.server.envs.uneven import UnevenEnv


def test_one_uneven_step_in_fifty_is_slow(monkeypatch):
    waits = []
    monkeypatch.setattr("envloom.server.envs.uneven.time.sleep", waits.append)
    env = WORKLOADS["uneven-16"].make_env().unwrapped
    env.reset(seed=0)
    for _ in range(20_000):
        env.step(0)
    assert set(waits) == {0.001, 0.02}
    assert waits.count(0.02) == pytest.approx(400, rel=0.15)


def test_the_uneven_env_keeps_to_gymnasiums_api():
    check_env(UnevenEnv(usual=0, slow=0), skip_render_check=True)


def test_a_negative_wait_is_refused_at_once():
    with pytest.raises(ValueError, match="0 seconds or more"):
        UnevenEnv(slow=-1)


def test_the_idle_env_never_ends():
    env = IdleEnv()
    assert env.reset(seed=0)[0] in env.observation_space
    assert env.step(1)[1:] == (0.0, False, False, {})
