"""What the tests of real processes share."""

import contextlib
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def wait_until(condition, seconds=30, what="the condition"):
    """Poll for something that has no event to wait on, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not come about within {seconds} s"
        time.sleep(0.005)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def descendants(pid):
    return [child.pid for child in psutil.Process(pid).children(recursive=True)]


def run_python(code, **kwargs):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **kwargs)


def cli_command(*arguments):
    return [sys.executable, "-m", "envloom", *map(str, arguments)]


def run_cli(*arguments, **kwargs):
    command = cli_command(*arguments)
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **kwargs)


@contextlib.contextmanager
def serving(env, *arguments, name="test"):
    """Run `envloom serve` until it is ready. Its `stderr` has the log from there on."""
    command = cli_command("serve", env, "--name", name, *arguments)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=ROOT) as server:
        try:
            server.log = ""
            while "envloom.connect" not in server.log:
                line = server.stderr.readline()
                assert line, f"the server did not start:\n{server.log}"
                server.log += line
            yield server
        finally:
            server.terminate()
            try:
                server.wait(20)
            finally:
                server.kill()
