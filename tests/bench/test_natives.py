import gymnasium
import pytest

from envloom.bench.natives import native_versions
from envloom.bench.workloads import Workload


def versions(env, **kwargs):
    return {x.title: x for x in native_versions(Workload("", env, 8, env_kwargs=kwargs))}


def test_a_version_that_plays_alike_is_told_from_one_that_does_not(monkeypatch):
    def vector(num_envs, **_):
        return gymnasium.make_vec("Pendulum-v1", num_envs, "sync")

    spec = gymnasium.envs.registration.EnvSpec(
        "own/Pendulum-v1", gymnasium.spec("Pendulum-v1").entry_point, vector_entry_point=vector
    )
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    (same,) = versions(spec.id).values()
    assert "the same trajectories" in same.comparison
    assert "other trajectories" in versions(spec.id, g=1.0)["batched=True"].comparison


def test_envpool_has_a_version_unless_it_lacks_an_argument():
    pytest.importorskip("envpool")
    assert "other trajectories" in versions("Pendulum-v1")["envpool/Pendulum-v1"].comparison
    assert not versions("Pendulum-v1", g=5.0)["envpool/Pendulum-v1"].can_run
