"""An OmegaConf config takes its resolvers along to the workers."""

import threading

import gymnasium
import pytest

import envloom

OmegaConf = pytest.importorskip("omegaconf").OmegaConf
pytestmark = pytest.mark.filterwarnings("ignore:register_new_resolver")


def test_resolvers_run_in_the_workers_and_one_that_cannot_travel_does_no_harm():
    lock = threading.Lock()
    OmegaConf.register_new_resolver("halved", lambda value: value / 2)
    OmegaConf.register_new_resolver("locked", lambda: lock.locked())
    try:
        config = OmegaConf.create({"g": 10, "env": {"g": "${halved:${g}}"}, "x": "${locked:}"})

        def make(own):
            assert own.g == config.env.g
            return gymnasium.make("Pendulum-v1", **own)

        with envloom.make(make, 2, env_kwargs={"own": config.env}) as pool:
            assert pool.get_attr("g") == [5.0, 5.0]
    finally:
        OmegaConf.clear_resolvers()


def test_a_callable_that_misses_what_the_learner_registered_names_the_cure():
    def make():
        return gymnasium.make("Pendulum-v1", g=OmegaConf.create({"g": "${moon:}"}).g)

    OmegaConf.register_new_resolver("moon", lambda: 1.6)
    try:
        with pytest.raises(envloom.EnvloomError, match="start_method='fork'"):
            envloom.make(make, 1)
        with envloom.make(make, 1, start_method="fork") as pool:
            assert pool.get_attr("g") == [1.6]
    finally:
        OmegaConf.clear_resolvers()
