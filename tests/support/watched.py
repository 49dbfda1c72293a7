"""An env whose action says what it does, and helpers for the tests that watch or stop a server."""

import contextlib
import ctypes
import json
import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
from click.testing import CliRunner

from envloom.cli import main
from tests.support import serving, wait_until

ENV = "tests.support.watched:Obedient"
PASS, RAISE, CRASH, DAWDLE, WAIT, WIN, NEW_BUG = range(7)
# It would retitle and clear a terminal, ring it, forge a log line, and be taken for rich markup.
HOSTILE = "before\x1b]0;owned\x07\x1b[2J\x9b31m\r\x08\x7f\u202e\nforged [/bold] after"


class Obedient(gymnasium.Env):
    """Leaves a file in ``folder`` for each thing that a test waits for or counts."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (1,), np.float32)
    action_space = gymnasium.spaces.Discrete(7)

    def __init__(self, folder=None, slow_start=False, hostile=None):
        self.folder, self.hostile, self.steps = folder and Path(folder), hostile, 0
        if hostile == "build":
            raise RuntimeError(HOSTILE)
        if slow_start:
            self._wait()

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        if action == RAISE or (self.hostile == "step" and self.steps == 2):
            self.complain()
        if self.hostile is None:
            if action == CRASH:
                ctypes.string_at(0)
            elif action == DAWDLE:
                time.sleep(0.05)
            elif action == WAIT:
                self._wait()
            elif action == NEW_BUG:
                raise type(f"Bug{time.monotonic_ns()}", (Exception,), {})()
        won = action == WIN and self.hostile != "step"  # or random actions might miss its fault
        return np.full(1, self.steps, np.float32), 5.0 * won, won, False, {}

    def complain(self):
        raise RuntimeError(HOSTILE)

    def close(self):
        if self.folder:
            (self.folder / f"closed-{os.getpid()}-{id(self)}").touch()

    def _wait(self):
        (self.folder / "waiting").touch()
        wait_until((self.folder / "go").exists, 100)


def serving_in(folder, *arguments):
    """Four envs on two workers, which leave their files in ``folder``."""
    kwargs = json.dumps({"folder": str(folder)})
    return serving(ENV, "-n", 4, "-w", 2, "--env-kwargs", kwargs, *arguments)


def closed_envs(folder):
    return len(list(folder.glob("closed-*")))


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def assert_inert(output):
    """The message is there, and none of its control characters is."""
    assert "before\\x1b]0;owned" in output or "before\\u001b]0;owned" in output, output
    assert not set(output) & set("\x1b\x07\x9b\r\x08\x7f\u202e"), output


def invoke(*arguments):
    """Run a command in this process, for those that only talk to a server."""
    arguments = list(map(str, arguments))
    return CliRunner().invoke(main, arguments, catch_exceptions=False, env={"COLUMNS": "200"})
