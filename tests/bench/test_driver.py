import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext

import psutil
import pytest

from envloom.bench.driver import Driver
from envloom.bench.timing import ContestantFailed


def still_running(processes):
    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while (left := list(filter(running, processes))) and time.monotonic() < deadline:
        time.sleep(0.01)
    return left


def test_a_contestants_error_and_output_reach_the_harness():
    def build():
        print("last words", flush=True)
        raise KeyError("no such level")

    with Driver(build) as driver:
        for _ in range(2):
            with pytest.raises(ContestantFailed, match=r"(?s)KeyError.*no such level.*last words"):
                driver.play(0)


def test_a_death_is_noticed_though_a_forked_worker_lives_on():
    def build():
        if (worker := os.fork()) == 0:
            time.sleep(60)
            os._exit(0)
        return nullcontext(lambda seconds: os._exit(1) if seconds else worker)

    with Driver(build) as driver:
        worker = psutil.Process(driver.play(0))
        with pytest.raises(ContestantFailed, match="died"):
            driver.play(1)
    assert not still_running([worker])


def test_paused_workers_end_even_if_the_harness_is_killed():
    harness = """
import contextlib, os, signal, subprocess
from envloom.bench.driver import Driver

def build():
    worker = subprocess.Popen(["sleep", "60"])
    worker.send_signal(signal.SIGSTOP)
    return contextlib.nullcontext(None)

driver = Driver(build)
driver.wait_built()
print(flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", harness], **pipes) as process:
        process.stdout.readline()
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGKILL)
    assert len(descendants) == 2
    assert not still_running(descendants)
