"""Polling, sleeping and pinning, as far as they show without a clock."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import envloom
from envloom.client.pool import core_of
from envloom.shared import system
from envloom.shared.memory.doorbell import Poller
from tests.support.probes import Counter

CORES = system.allowed_cores()
needs_cores = pytest.mark.skipif(len(CORES) < 2 or not system.LINUX, reason="needs two cores")


def own_cores(_):
    return sorted(os.sched_getaffinity(0))


def cores_of_a_child(_):
    code = "import os; print(*sorted(os.sched_getaffinity(0)))"
    return list(map(int, subprocess.check_output([sys.executable, "-Sc", code]).split()))


@needs_cores
def test_nothing_is_pinned_by_default():
    with envloom.make(Counter, 2 * len(CORES)) as pool:
        pool.reset()
        for _ in range(100):
            pool.step(np.zeros(pool.num_envs, int))
        assert pool.call("evaluate", own_cores) == [CORES] * pool.num_envs


@needs_cores
@pytest.mark.parametrize(("pin", "expected"), [(True, CORES[:2]), (CORES[1::-1], CORES[1::-1])])
def test_a_pin_holds_through_a_death_and_spares_an_envs_child(pin, expected):
    with envloom.make(Counter, 2, num_workers=2, pin=pin) as pool:
        pool.reset()
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        pool.step([0, 0])
        assert pool.call("evaluate", own_cores) == [[core] for core in expected]
        assert pool.call("evaluate", cores_of_a_child) == [CORES, CORES]


@pytest.mark.parametrize("pin", [[60_000], [], "0", [-1]])
def test_a_pin_to_no_usable_core_is_refused(pin):
    with pytest.raises((ValueError, TypeError), match="pin"):
        envloom.make(Counter, 1, pin=pin)


def test_workers_go_to_sleep_when_no_command_comes_and_wake_for_the_next():
    with envloom.make(Counter, 6, num_workers=3) as pool:
        pool.reset()
        asleep = core_of(pool).transport.control.asleep
        for step in range(1, 4):
            while not asleep[:3].all():
                os.sched_yield()
            assert pool.step(np.zeros(6, int)).obs[:, 0].tolist() == [step] * 6


def test_polls_that_run_out_become_rare_and_one_that_pays_ends_the_pause(monkeypatch):
    # One look and no clock: a real poll also runs out when another process takes the core.
    monkeypatch.setattr(
        "envloom.shared.memory.doorbell._poll_any", lambda word, past, _: word[0] > past
    )

    class Word:
        value = looks = 0

        def __getitem__(self, _):
            self.looks += 1
            return self.value

    poller, word, polled = Poller(), Word(), 0
    for _ in range(600):
        word.looks = 0
        assert not poller.poll(word, 0)
        polled += word.looks > 0
    assert polled <= 12
    word.value = 1
    assert any(poller.poll(word, 0) for _ in range(256))
    assert all(poller.poll(word, 0) for _ in range(10))


@pytest.mark.parametrize(("slowest", "polls"), [(0, 1), (3, 5), (100, 9)])
def test_a_poll_goes_on_for_a_while_as_long_as_another_worker_steps(monkeypatch, slowest, polls):
    looks = []
    monkeypatch.setattr("envloom.shared.memory.doorbell._poll_any", lambda *x: looks.append(x))
    assert not Poller(lambda: len(looks) <= slowest).poll([0], 0)
    assert len(looks) == polls


def test_the_portable_way_gives_the_same_rows():
    """It has a real fence around every word, as on ARM, and nothing compiled."""
    code = """if True:
        import numpy as np, envloom, zlib
        from envloom.shared import speedups
        from envloom.shared.memory import doorbell
        with envloom.make("CartPole-v1", 6, num_workers=3, seed=0) as pool:
            total, batch = 0, pool.reset()
            for actions in np.random.default_rng(0).integers(0, 2, (500, 6)):
                batch = pool.step(actions)
                for field in batch.obs, batch.episode_return, batch.terminated:
                    total = zlib.crc32(field, total)
        print(total, doorbell.order is not None and not speedups.COMPILED)"""
    usual, portable = (
        subprocess.check_output(
            [sys.executable, "-c", code], env={**os.environ, "ENVLOOM_PORTABLE": value}, text=True
        ).split()
        for value in "01"
    )
    assert portable == [usual[0], "True"]
