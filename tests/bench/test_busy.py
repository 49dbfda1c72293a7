import os
import subprocess
import sys
import time

import psutil
import pytest

from envloom.bench.busy import busy_process
from envloom.bench.suite import run_workload
from envloom.bench.timing import ContestantFailed
from envloom.bench.workloads import WORKLOADS
from tests.bench.test_driver import still_running


def test_it_computes_in_a_session_of_its_own_until_the_race_ends():
    with busy_process() as pid:
        process = psutil.Process(pid)
        started = process.cpu_times().user
        while process.cpu_times().user < started + 0.1:
            time.sleep(0.01)
        assert os.getsid(pid) == pid
    assert not still_running([process])


def test_it_ends_even_if_the_harness_is_killed():
    harness = """
from envloom.bench.busy import busy_process
with busy_process() as pid:
    print(pid, flush=True)
    input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", harness], **pipes) as process:
        busy = psutil.Process(int(process.stdout.readline()))
        process.kill()
        process.wait()
    assert not still_running([busy])


def test_a_race_that_lost_its_busy_process_fails():
    with pytest.raises(ContestantFailed, match="died"), busy_process() as pid:
        psutil.Process(pid).kill()


def test_a_busy_workload_is_raced_beside_one_more_process():
    def drivers_during(name):
        counts = []
        run_workload(
            WORKLOADS[name], [], 1, 0.01, lambda: counts.append(len(psutil.Process().children()))
        )
        return counts[0]

    assert drivers_during("cartpole-16-busy") == drivers_during("cartpole-16") + 1
