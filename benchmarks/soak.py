"""Memory and descriptors of every process, while a served pool takes faults for a long time.

Three workers. Every env raises often. Worker 0 and its learner stay for the whole run. The envs of
the other two also crash, their workers are killed from outside, and their learners come and go,
every other one by `kill -9`. `envloom top` draws on a terminal and the metrics are scraped.
Exits 1 unless every process is flat after the warm-up, which is the first third of the run.
"""

import contextlib
import ctypes
import json
import logging
import os
import pty
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import gymnasium
import numpy as np
import psutil

import envloom
from envloom.client.core.watcher import Watcher

HERE = Path(__file__).parent
NAME, WORKERS, SHARD = "soak", 3, 4
BATCHES_PER_SECOND = 35
# Often enough that the coordinator's list of the latest 10,000 panics fills in the warm-up.
RAISE_SHARE, CRASH_SHARE = 0.1, 0.0002
MEMORY_SLACK = 512 << 10
LEAST_SAMPLES = 9
TRIES_PER_SAMPLE = 5

Samples = dict[str, list[tuple[int, int, int]]]  # by process: its pid, memory and descriptors


class Flaky(gymnasium.Wrapper):
    def __init__(self, crash_share: float) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self._crash_share = crash_share

    def step(self, action: Any) -> Any:
        luck = self.np_random.random()
        if luck < self._crash_share:
            ctypes.string_at(0)
        if luck > 1 - RAISE_SHARE:
            raise RuntimeError(f"unlucky draw {luck}")
        return self.env.step(action)


def learn(num_envs: int, seconds: float) -> None:
    logging.getLogger("envloom").setLevel(logging.ERROR)
    rng = np.random.default_rng()
    with envloom.connect(NAME, num_envs) as pool:
        pool.reset()
        print("stepping", flush=True)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            pool.step(rng.integers(2, size=num_envs))
            time.sleep(1 / BATCHES_PER_SECOND)


@contextlib.contextmanager
def running(*arguments: str, **streams: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen([sys.executable, *arguments], cwd=HERE, **streams) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def learner(num_envs: int, seconds: float) -> Iterator[subprocess.Popen[bytes]]:
    code = f"import soak; soak.learn({num_envs}, {seconds})"
    with running("-c", code, stdout=subprocess.PIPE) as process:
        if not (process.stdout and process.stdout.readline()):
            raise click.ClickException("a learner could not attach")
        yield process


@contextlib.contextmanager
def serving(log: Path) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    """The server, and the address of its metrics."""
    kwargs = [{"crash_share": CRASH_SHARE * (env >= SHARD)} for env in range(WORKERS * SHARD)]
    flags = f"--name {NAME} -w {WORKERS} --seed 0 --fault-budget none --metrics-port 0".split()
    command = ["-m", "envloom", "serve", "soak:Flaky", "--env-kwargs", json.dumps(kwargs), *flags]
    with log.open("w") as file, running(*command, stderr=file) as server:
        while "envloom.connect" not in log.read_text():
            if server.poll() is not None:
                raise click.ClickException(f"the server did not start:\n{log.read_text()}")
            time.sleep(0.1)
        yield server, re.findall(r"http://\S+", log.read_text())[0]


@contextlib.contextmanager
def watching() -> Iterator[subprocess.Popen[bytes]]:
    screen, terminal = pty.openpty()

    def discard() -> None:
        with contextlib.suppress(OSError):
            while os.read(screen, 1 << 16):
                pass

    threading.Thread(target=discard, daemon=True).start()
    env = {**os.environ, "TERM": "xterm"}
    with running("-m", "envloom", "top", NAME, stdout=terminal, env=env) as top:
        yield top


def visit(number: int, rng: random.Random, watcher: Watcher) -> None:
    """One learner's stay. Every third sees a worker killed, and every other one is killed."""
    seconds = rng.uniform(8, 16)
    with learner(rng.choice([SHARD, 2 * SHARD]), seconds) as visitor:
        time.sleep(seconds / 2)
        if number % 3 == 0:
            with contextlib.suppress(ProcessLookupError):  # it has just crashed
                os.kill(rng.choice(watcher.stats()["workers"][1:])["pid"], signal.SIGKILL)
        if number % 2:
            time.sleep(rng.uniform(0, seconds / 4))
            visitor.kill()
        elif visitor.wait():
            raise click.ClickException("a visiting learner failed")


def sample(samples: Samples, server: int, others: dict[str, int]) -> None:
    """Workers go by their number, so that a leak which replacements inherit shows too."""
    found = {}
    for _ in range(TRIES_PER_SAMPLE):  # a renewal ends one standby and begins another
        with contextlib.suppress(psutil.NoSuchProcess):
            found = snapshot(server, others)
            ending = "" in found  # a process that exits loses its title
            if not (ending or any(name.startswith("a second") for name in found)):
                break
        time.sleep(0.1)
    for name, figures in found.items():
        samples[name].append(figures)


def snapshot(server: int, others: dict[str, int]) -> dict[str, tuple[int, int, int]]:
    processes = {name: psutil.Process(pid) for name, pid in others.items()}
    for process in (psutil.Process(server), *psutil.Process(server).children(recursive=True)):
        title = " ".join(process.cmdline()).removeprefix("envloom ").partition(" [")[0]
        processes[f"a second {title}" if title in processes else title] = process
    return {
        name: (each.pid, (memory := each.memory_info()).rss - memory.shared, each.num_fds())
        for name, each in processes.items()
    }


def judge(samples: Samples) -> bool:
    """Compare medians: of the first sixth after the warm-up, and of the run's last sixth."""
    count, all_flat = len(samples["coordinator"]), True
    if count < LEAST_SAMPLES:
        raise click.ClickException(f"{count} samples are too few to judge: run for longer")
    print("| process | lives | MB at start | after warm-up | at end | descriptors | flat |")
    print("|---|---|---|---|---|---|---|")
    for name, series in sorted(samples.items()):
        if len(series) != count:
            print(f"| {name} | in {len(series)} of {count} samples | | | | | NO |")
            all_flat = False
            continue
        pids, memory, descriptors = zip(*series, strict=True)
        spans = slice(count // 3, count // 2), slice(-(count // 6), None)
        early, late = (statistics.median_low(memory[span]) for span in spans)
        opened, still_open = (statistics.median_low(descriptors[span]) for span in spans)
        flat = late - early <= MEMORY_SLACK and still_open <= opened
        all_flat &= flat
        megabytes = " | ".join(f"{size / 1e6:.2f}" for size in (memory[0], early, late))
        verdict = f"{opened} to {still_open} | {'yes' if flat else 'NO'}"
        print(f"| {name} | {len(set(pids))} | {megabytes} | {verdict} |")
    return all_flat


@click.command(help=__doc__)
@click.option("--minutes", type=click.FloatRange(min=3), default=20.0, show_default=True)
def main(minutes: float) -> None:
    samples: Samples = defaultdict(list)
    rng, visits = random.Random(0), 0
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(ENVLOOM_RUNTIME_DIR=str(folder / "run"), XDG_STATE_HOME=str(folder))
        server, metrics = stack.enter_context(serving(folder / "log"))
        stayers = {"learner": stack.enter_context(learner(SHARD, 60 * minutes + 600))}
        stayers["top"] = stack.enter_context(watching())
        watcher = stack.enter_context(Watcher(NAME, 60))
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + 60 * minutes
        while time.monotonic() < deadline:
            visit(visits, rng, watcher)
            visits += 1
            with direct.open(metrics, timeout=60) as answer:
                if b"envloom_up 1" not in answer.read():
                    raise click.ClickException("the metrics say that the server is down")
            time.sleep(0.5)  # for the last step of a killed learner, and a crash in it
            if ended := [name for name, each in stayers.items() if each.poll() is not None]:
                raise click.ClickException(f"ended early: {', '.join(ended)}")
            sample(samples, server.pid, {name: each.pid for name, each in stayers.items()})
        stats = watcher.stats()
        disk = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    cpu = sum(os.times()[:4]) / (60 * minutes)
    print(
        f"{minutes:g} minutes, {stats['env_steps']:,} steps, {stats['panics']:,} panics "
        f"{stats['panics_by_status']}, {stats['restarts']:,} worker restarts, {visits} visiting "
        f"learners ({visits // 2} killed), {disk / 1e3:,.0f} kB of log and reports, "
        f"{cpu:.0%} of a core. The server exited with {server.returncode}.\n"
    )
    sys.exit(0 if judge(samples) and server.returncode == 0 else 1)


if __name__ == "__main__":
    main()
