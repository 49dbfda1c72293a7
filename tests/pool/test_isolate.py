"""A process for each env: asked for, taken by itself, and advised."""

import os
import resource
import sys
import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

import envloom
from tests.drop_in.envs import Plain
from tests.support import ROOT, run_python

clock = 0


class Road(Plain):
    """Its clock is the module's, as a simulation of libsumo is the process's."""

    def step(self, action):
        global clock
        clock += 1
        return super().step(action)[0], float(clock), False, False, {}


class Level(Plain):
    def __init__(self, level, log):
        os.environ["ENVLOOM_TEST_LEVEL"], self.log = level, log
        self._note("built")

    def _note(self, what):
        with open(self.log, "a") as file:
            print(what, file=file)

    def level(self):
        return os.environ["ENVLOOM_TEST_LEVEL"]

    def close(self):
        self._note("closed")


def test_each_env_has_its_own_globals_and_a_crash_is_its_own():
    with envloom.make(Road, 3, isolate=True) as pool:
        pool.reset()
        assert pool.step([0, 0, 0]).rewards.tolist() == [1, 1, 1]
        batch = pool.step([0, 2, 0])
        assert (batch.valid.tolist(), batch.rewards.tolist()) == ([True, False, True], [2, 0, 2])
        assert pool.step([0, 0, 0]).rewards.tolist() == [3, 1, 3]
        assert [x["standby_pid"] for x in pool.stats()["workers"]] == [None] * 3


def test_a_partial_of_gymnasium_make_is_imported_once_for_all_workers(tmp_path, monkeypatch):
    (tmp_path / "noted.py").write_text(
        "import os, gymnasium, tests.drop_in.envs as envs\n"
        "class Noted(envs.Plain): importer = os.getpid()\n"
        "gymnasium.register('Noted-v0', envs.Plain)  # over which the learner's entry wins"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(gymnasium.registry, "Noted-v0", EnvSpec("Noted-v0", "noted:Noted"))
    with envloom.make(partial(gymnasium.make, "Noted-v0"), 2, isolate=True) as pool:
        assert len(set(pool.get_attr("importer"))) == 1


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"num_envs": 4, "num_workers": 2}, "does not go with num_workers"),
        ({"num_envs": 4, "start_method": "inline"}, "'inline' has none"),
        ({"num_envs": 1025}, "at most 1,024"),
    ],
)
def test_what_cannot_be_isolated_is_refused(options, why):
    with pytest.raises(ValueError, match=why):
        envloom.make(Plain, isolate=True, **options)


@pytest.mark.parametrize(("levels", "workers"), [("1111", 2), ("1123", 4)])
def test_envs_that_set_a_variable_differently_are_isolated(levels, workers, tmp_path):
    kwargs = [{"level": level, "log": tmp_path / "log"} for level in levels]
    with envloom.make(Level, 4, env_kwargs=kwargs, num_workers=2) as pool:
        assert (pool.call("level"), len(pool.worker_pids)) == (list(levels), workers)
    lines = (tmp_path / "log").read_text().split()
    assert lines.count("built") == lines.count("closed")


def test_inline_envs_that_do_so_get_one_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ENVLOOM_TEST_LEVEL", "")
    kwargs = [{"level": level, "log": tmp_path / "log"} for level in "123"]
    envloom.make(Level, 3, env_kwargs=kwargs, start_method="inline").close()
    [message] = caplog.messages
    assert "ENVLOOM_TEST_LEVEL" in message and "isolate=True" in message


NETWORK = """<net version="1.20">
<location netOffset="0,0" convBoundary="0,0,900,0" origBoundary="0,0,900,0" projParameter="!"/>
<edge id="road" from="a" to="b">
<lane id="road_0" index="0" speed="20" length="900" shape="0,0 900,0"/></edge>
<junction id="a" type="dead_end" x="0" y="0" incLanes="" intLanes=""/>
<junction id="b" type="dead_end" x="900" y="0" incLanes="road_0" intLanes=""/>
</net>"""


class Traffic(Plain):
    def reset(self, *, seed=None, options=None):
        sumo = sys.modules["libsumo"]
        sumo.start(["sumo", "-n", self.network, "--seed", str(seed)])
        sumo.route.add("route", ["road"])
        sumo.vehicle.add("car", "route")
        return np.zeros(2), {}

    def step(self, action):
        sumo = sys.modules["libsumo"]
        sumo.simulationStep()
        obs = np.array([sumo.simulation.getTime(), sumo.vehicle.getSpeed("car")])
        return obs, 0.0, False, False, {}


@pytest.mark.skipif(not find_spec("libsumo"), reason="libsumo is not installed")
def test_libsumo_gives_the_rows_of_async_vector_env(tmp_path):
    (tmp_path / "net.xml").write_text(NETWORK)

    def make():
        import_module("libsumo")
        return Traffic(network=str(tmp_path / "net.xml"))

    def play(envs):
        envs.reset(seed=0)
        rows = [envs.step(np.zeros(4, int))[0].tolist() for _ in range(5)]
        envs.close()
        return rows

    expected = play(gymnasium.vector.AsyncVectorEnv([make] * 4, context="fork"))
    del sys.modules["libsumo"]  # or each later pool that is forked from here would be isolated
    assert play(envloom.VectorEnv([make] * 4, num_workers=2)) == expected


class Remote(Plain):
    def step(self, action):
        time.sleep(0.05)
        return super().step(action)


def test_envs_that_wait_are_told_of_isolate_once(caplog):
    # A short timeout has the coordinator look more often.
    with envloom.make(Remote, 2, num_workers=1, close_timeout=0.5) as pool:
        pool.reset()
        while not caplog.messages:
            pool.step([0, 0])
        for _ in range(3):
            pool.step([0, 0])
    assert ["isolate=True" in message for message in caplog.messages] == [True]


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4096, reason="a low hard limit")
def test_a_learner_takes_more_descriptors_than_its_soft_limit_and_keeps_the_low_numbers():
    code = """
        import os, resource, socket
        from envloom.shared.protocol.channel import Channel
        from envloom.shared.protocol.messages import Done
        ours, theirs = map(Channel, socket.socketpair())
        theirs.send(Done(fds=[0] * 450))
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 4096))
        print(len(set(ours.receive().fds)), os.open(os.devnull, 0) < 100)
    """
    ran = run_python(code, cwd=ROOT)
    assert ran.stdout == "450 True\n", ran.stderr
