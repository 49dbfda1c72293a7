"""A signal handler that saves in the midst of another call."""

import itertools
import sys

import numpy as np
import pytest

import envloom
from tests.recovery.disturbing import make


def at_line(number, handler, call):
    """Run the handler before that line of the pool's, as Python may. False if there were fewer."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == number:
            handler()
        return trace if frame.f_code.co_filename.endswith(("mapped.py", "scheduler.py")) else None

    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
    return next(lines) > number


@pytest.mark.parametrize("doing", ["get_state", "set_state", "step"])
def test_a_call_gives_its_own_answer_wherever_a_handler_takes_states(doing):
    with make("CartPole-v1", 2, start_method="fork") as pool:
        obs, states = pool.reset().obs.copy(), pool.get_state()
        taken = []

        def get_state():
            assert len(pool.get_state([1])) == 1

        def set_state():
            assert np.array_equal(pool.set_state(states[:1], [1]).obs[1], obs[0])

        def step():
            assert pool.step(np.zeros(2, int)).valid.all()

        call = locals()[doing]
        for line in itertools.count():
            if not at_line(line, lambda: taken.append(pool.get_state()), call):
                break
        assert line > 5 and {len(x) for x in taken} == {2} and not pool.panics()


def test_saves_that_nest_without_end_are_refused_and_the_pool_goes_on():
    with make("CartPole-v1", 2, start_method="inline") as pool:
        pool.reset()
        transport = envloom.client.pool.core_of(pool).transport
        transport.nudge = lambda _: pool.get_state()
        with pytest.raises(envloom.UsageError, match="3 deep"):
            pool.get_state()
        del transport.nudge
        assert len(pool.get_state()) == 2
