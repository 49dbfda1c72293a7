"""``envloom run``: step an env with random actions, and sum up."""

import contextlib
import dataclasses
import json
import math
import os
import signal
import time
from collections.abc import Callable
from typing import Any

import click
import numpy as np

from envloom.cli.common.checkpoint_flags import checkpoint_of, checkpoint_options
from envloom.cli.common.dashboard import print_signatures, seat_returns
from envloom.cli.common.outputs import writing
from envloom.cli.common.pool_flags import launch_of, pool_arguments, pool_options
from envloom.cli.common.progress import live_progress
from envloom.client.batch import Batch, frame_of
from envloom.client.learning.sampling import RandomPolicy
from envloom.client.make import open_private
from envloom.client.pool import Pool, core_of
from envloom.shared.errors import Refused
from envloom.shared.memory.fields import Phase
from envloom.shared.protocol.stats import Stats
from envloom.shared.text import one_line, printable

_DEMO = {"env": "envloom/Demo-v0", "num_envs": 64, "seed": 0}
_SECONDS = 3.0
_Show = Callable[[float, str], None]


@click.command("run")
@click.option("--seconds", type=click.FloatRange(min=0), help=f"How long. Default: {_SECONDS:g}.")
@click.option("--steps", type=click.IntRange(min=0), help="How many batches, in place of a time.")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
@checkpoint_options
@pool_options(without=["batch_size", "groups", "copy"])
def command(**flags: Any) -> None:
    """Step ENV with random actions, with live progress, and print a summary.

    With no ENV it runs CartPole with one planted segfault, to show how a fault is contained.
    """
    arguments = pool_arguments(flags)
    if not arguments["env"]:
        arguments = pool_arguments(flags, **_DEMO)
    launch = launch_of(arguments)
    steps, seconds = arguments["steps"], arguments["seconds"]
    if flags["steps"] is not None or flags["seconds"] is not None:  # either wins over the file's
        steps, seconds = flags["steps"], flags["seconds"]
    if seconds is not None and math.isnan(seconds):
        raise Refused("seconds: expected 0 or more but received nan")
    if steps is None and seconds is None:
        seconds = _SECONDS
    saver = _Saver(*checkpoint_of(arguments))
    # What an env prints must not end up in the JSON.
    pool = open_private(dataclasses.replace(launch, prints_to_stderr=arguments["as_json"]))
    with pool, live_progress(launch.recipe.name) as show:
        elapsed = _play(pool, launch.options.seed, steps, seconds, show, saver)
        saver.save(pool)
        stats = pool.stats()
    if arguments["as_json"]:
        speed = {"seconds": elapsed, "steps_per_second": stats["env_steps"] / elapsed}
        click.echo(json.dumps({**stats, **speed}, indent=1))
    else:
        _print_summary(stats, elapsed)


class _Saver:
    """With no path it does nothing, and SIGTERM ends the run as it would any."""

    def __init__(self, path: str | None, every: float | None) -> None:
        self._path, self._every, self.terminated = path, every or math.inf, False
        self.due = time.perf_counter() + self._every
        if path:
            signal.signal(signal.SIGTERM, lambda *_: setattr(self, "terminated", True))

    def begin(self, pool: Pool) -> Batch:
        return pool.load(self._path) if self._path and os.path.exists(self._path) else pool.reset()

    def save(self, pool: Pool) -> None:
        if self._path:
            with writing(self._path):
                pool.save(self._path)

    def save_and_go_on(self, pool: Pool) -> None:
        """A disk that is full for a while does not end the run."""
        try:
            self.save(pool)
        except Refused as error:
            click.echo(printable(str(error)), err=True)
        self.due = time.perf_counter() + self._every


def _play(
    pool: Pool,
    seed: int | None,
    steps: int | None,
    seconds: float | None,
    show: _Show,
    saver: _Saver,
) -> float:
    policy = RandomPolicy(pool.single_action_space, seed)
    resets_by_hand = core_of(pool).layout.options.autoreset == "disabled"
    batch = saver.begin(pool)
    began = shown = time.perf_counter()
    taken = rows = 0
    with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C ends the run early, with its summary
        while True:
            now = time.perf_counter()
            limits = ((taken, steps), (now - began, seconds))
            share = max(done / limit if limit else 1 for done, limit in limits if limit is not None)
            if share >= 1 or saver.terminated:
                break
            if now >= saver.due:
                saver.save_and_go_on(pool)
            if now - shown >= 0.1:
                shown = now
                show(share, f"{rows:,} steps, {rows / (now - began):,.0f} per second")
            batch = pool.step(policy(batch))
            frame = frame_of(batch)
            taken, rows = taken + 1, rows + frame.size
            if resets_by_hand:
                ended = np.isin(frame.per_env("phase"), (Phase.ENDED, Phase.BROKEN))
                if ended.any():
                    batch = pool.reset(env_ids=frame.per_env("env_id")[ended])
    return time.perf_counter() - began


def _print_summary(stats: Stats, seconds: float) -> None:
    episodes = f"{stats['episodes']:,}"
    if stats["episodes"]:
        episodes += f", mean return {stats['mean_return']:,.2f}"
        episodes += f", mean length {stats['mean_length']:,.1f}"
    steps = stats["env_steps"]
    lines = {
        "env": f"{one_line(stats['env'])}, seed {stats['seed']}",
        "pool": f"{stats['num_envs']:,} envs on {stats['num_workers']} workers",
        "steps": f"{steps:,} in {seconds:.1f} s, {steps / seconds:,.0f} per second",
        "episodes": episodes,
        **({"seats": seat_returns(stats)} if stats["seats"] else {}),
        "faults": f"{stats['panics']:,} contained, {stats['restarts']:,} worker restarts, "
        f"{stats['collateral']:,} other episodes lost",
    }
    for label, text in lines.items():
        click.echo(click.style(label.ljust(10), bold=True) + text)
    print_signatures(stats["signatures"])
