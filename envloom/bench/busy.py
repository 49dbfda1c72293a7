"""The busy machine: one process that computes without a pause, as a learner does."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from envloom.bench.driver import Driver
from envloom.bench.timing import Play


@contextmanager
def busy_process() -> Iterator[int]:
    """Keep a core's worth of work going, and give the id of the process that does it.

    It is a driver for two reasons. A driver ends when the harness does, even by SIGKILL. And it
    has a session of its own, so a kernel that shares the cores out by session sets it against
    every contestant alike.
    """
    with Driver(_start_computing) as driver:
        driver.wait_built()
        yield driver.pid
        driver.play(0)  # Raises if it died, since the machine was then not busy throughout.


def _start_computing() -> AbstractContextManager[Play]:
    threading.Thread(target=_compute, daemon=True).start()
    return nullcontext(lambda seconds: 0.0)


def _compute() -> None:
    while True:
        pass
