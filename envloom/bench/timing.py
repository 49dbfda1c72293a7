"""One timed turn."""

from collections.abc import Callable
from time import perf_counter

TURN_SECONDS = 0.15

#: Steps some envs once, and returns how many.
Step = Callable[[], int]

#: Plays a turn of about that many seconds, and returns its env steps per second.
Play = Callable[[float], float]


def timed(step: Step, seconds: float) -> float:
    """Call ``step`` for ``seconds``, and return the env steps per second.

    A short untimed lead-in comes first. It refills the caches, and it uses up the steps that a
    pipelined contestant finished for free during the others' turns.
    """
    _rate(step, seconds / 6)
    return _rate(step, seconds)


def _rate(step: Step, seconds: float) -> float:
    start = perf_counter()
    steps = step()
    while (elapsed := perf_counter() - start) < seconds:
        steps += step()
    return steps / elapsed
