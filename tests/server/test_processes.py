import signal
import subprocess
import sys


def test_a_child_whose_parent_died_first_ends_as_if_it_had_been_taken_along():
    code = "from envloom.server import processes; processes.run_as_child(-1, print)"
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, check=False)
    assert (ended.returncode, ended.stdout) == (-signal.SIGKILL, b"")
