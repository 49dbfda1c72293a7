"""Ctrl-C at every line of a call. The pool must be whole afterwards, whatever comes next."""

import itertools
import signal
import sys

import numpy as np
import pytest

import envloom
from tests.support.probes import Counter

ENVS = 3
ONES = np.ones(ENVS, np.int64)

CALLS = {
    "step": lambda pool: pool.step(ONES),
    "send and recv": lambda pool: (pool.send(ONES), pool.recv()),
    "reset": lambda pool: pool.reset(),
    "partial reset": lambda pool: pool.reset(env_ids=[0, 2]),
    "call": lambda pool: pool.get_attr("steps"),
    "stats": lambda pool: pool.stats(),
}


@pytest.fixture(scope="module", params=["same_step", "disabled"])
def pool(request):
    with envloom.make(Counter, ENVS, num_workers=2, autoreset=request.param) as pool:
        yield pool


def interrupt_at(line, action):
    """Send SIGINT before that many lines of envloom's code have run. False if it has fewer."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("envloom."):
            return None
        if event == "line" and next(lines) == line:
            signal.raise_signal(signal.SIGINT)
        return trace

    tracer, handler = sys.gettrace(), signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(tracer)
        signal.signal(signal.SIGINT, handler)
    return False


def each_interruption(pool, call):
    for line in itertools.count():
        pool.reset()
        pool.step(ONES)
        if not interrupt_at(line, lambda: CALLS[call](pool)):
            assert line > 10
            return
        yield line


def assert_steps_in_order(pool):
    first = pool.step(ONES * 7)
    second = pool.step(ONES * 8)
    assert first.obs[:, 1].tolist() == [7] * ENVS
    assert second.obs.tolist() == (first.obs + 1).tolist()
    assert second.obs[:, 0].tolist() == pool.get_attr("steps")
    return first.obs[:, 0].tolist()


@pytest.mark.parametrize(
    ("call", "outcomes"),
    [
        ("step", [[2, 2, 2], [3, 3, 3]]),
        ("reset", [[2, 2, 2], [1, 1, 1]]),
        ("partial reset", [[2, 2, 2], [1, 2, 1]]),
        ("call", [[2, 2, 2]]),
        ("stats", [[2, 2, 2]]),
    ],
)
@pytest.mark.thorough_cases("disabled-*")
def test_an_interrupted_call_reached_every_env_or_none_and_stepping_goes_on(pool, call, outcomes):
    for line in each_interruption(pool, call):
        assert assert_steps_in_order(pool) in outcomes, line


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.thorough_cases("disabled-*")
def test_calls_and_a_reset_follow_an_interrupt(pool, call):
    for line in each_interruption(pool, call):
        assert pool.get_attr("label") == [None] * ENVS, line
        assert pool.stats()["num_envs"] == ENVS, line
        assert not pool.reset().obs.any(), line
        assert assert_steps_in_order(pool) == [1] * ENVS, line


def test_an_interrupted_recv_can_be_called_again_unless_it_had_its_batch(pool):
    received = 0
    for line in itertools.count():
        pool.reset()
        pool.send(ONES)
        if not interrupt_at(line, pool.recv):
            break
        try:
            assert pool.recv(30).obs.tolist() == [[1, 1]] * ENVS, line
            received += 1
        except RuntimeError as error:
            assert "nothing is stepping" in str(error), line
        assert assert_steps_in_order(pool) == [2] * ENVS, line
    assert received > 10
