"""The warnings that a scheduler sends to every process of a job are for the learner alone."""

import os
import signal
import subprocess

import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import envloom
from envloom.shared.protocol.launch import JOB_SIGNALS
from tests.support import descendants
from tests.support.comparing import kill_worker
from tests.support.watched import PASS, serving_in


class Pole(CartPoleEnv):
    def hang_up_on_a_program(self):
        with subprocess.Popen(["sleep", "20"]) as program:
            program.send_signal(signal.SIGHUP)
        return program.returncode


def warn_server(pid, numbers):
    for process in [pid, *descendants(pid)]:
        for number in numbers:
            os.kill(process, number)


@pytest.mark.parametrize("start_method", ["template", "fork", "spawn"])
def test_a_private_pool_goes_on_and_can_be_saved(tmp_path, start_method):
    twin = Pole()
    twin.reset(seed=0)
    with envloom.make(Pole, 1, seed=0, start_method=start_method) as pool:
        pool.reset()
        for action in 0, 1, 0:
            warn_server(pool.server_pid, JOB_SIGNALS)
            assert np.array_equal(pool.step([action]).obs[0], twin.step(action)[0])
        pool.save(tmp_path / "envs.checkpoint")
        assert not pool.panics() and not pool.stats()["restarts"]
        kill_worker(pool, 0)  # its standby has had the signals too
        assert np.array_equal(pool.step([1]).obs[0], twin.step(1)[0])
        assert pool.call("hang_up_on_a_program") == [-signal.SIGHUP]


def test_a_named_server_goes_on_but_for_a_hangup_which_stops_it_in_good_order(tmp_path):
    with serving_in(tmp_path) as server, envloom.connect("test") as pool:
        pool.reset()
        warn_server(server.pid, [signal.SIGUSR1, signal.SIGUSR2])
        assert pool.step([PASS] * 4).valid.all() and not pool.stats()["restarts"]
        server.send_signal(signal.SIGHUP)
        assert server.wait(30) == 0


class Warned(CartPoleEnv):
    def step(self, action):
        signal.raise_signal(signal.SIGUSR1)
        return super().step(action)


def test_a_handler_that_saves_an_inline_pool_waits_for_the_steps_end():
    saved = []
    usual = signal.signal(signal.SIGUSR1, lambda *_: saved.append(pool.get_attr("state")[0]))
    try:
        with envloom.make(Warned, 1, start_method="inline") as pool:
            pool.reset()
            assert np.allclose(pool.step([0]).obs, saved)
    finally:
        signal.signal(signal.SIGUSR1, usual)
