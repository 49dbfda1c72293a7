"""One stress run: play each pool until it has had its faults, then replay some of the reports."""

import contextlib
import os
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from envloom.client.core.local import LocalTransport
from envloom.client.make import describe_launch, open_private
from envloom.client.pool import Pool, core_of
from envloom.diagnosis.replay.replay import replay
from envloom.shared import system
from envloom.shared.errors import EnvloomError, Refused
from envloom.shared.faults.panic import Panic
from envloom.stress.leaks import Leaks
from envloom.stress.learner import Learner
from envloom.stress.ledger import Discrepancy, Ledger
from envloom.stress.oracle import Oracle
from envloom.stress.outside_envs import HOLDERS
from envloom.stress.outside_player import OutsidePlayer
from envloom.stress.outside_world import World
from envloom.stress.player import Player
from envloom.stress.setups import KINDS, Setup, mix
from envloom.stress.signaller import Signaller

MAX_ENVS = 4096  # one step's panics must fit among the 10,000 that a server keeps
_FEWEST_REPLAYS, _MOST_REPLAYS, _FAULTS_PER_REPLAY = 20, 200, 1000

Progress = Callable[[str, int, int], None]  # what is counted, how many so far, and of how many


@dataclass(frozen=True)
class Plan:
    """``pool`` has keywords of ``make``. With no ``signal_interval``, no signal is sent."""

    faults: int
    pool: dict[str, Any]
    timeout: float = 0.25
    signal_interval: float | None = 0.1
    replay: bool = True
    patience: float = 60.0  # seconds with no batch, beyond the timeouts, that count as a hang
    kind: str | None = None  # of shard; None for each in turn


@dataclass
class Outcome:
    """What a run saw. It passed if ``problems`` is empty."""

    seed: int
    rows: int = 0
    subsets: int = 0
    rollouts: int = 0
    saves: int = 0
    loads: int = 0
    branches: int = 0
    lost_episodes: int = 0  # of envs whose steps cannot be taken again without harm
    faults: int = 0
    worker_deaths: int = 0
    signals_sent: int = 0
    by_kind: dict[str, dict[str, int]] = field(default_factory=dict)  # then by stage
    signals: dict[str, dict[str, int]] = field(default_factory=dict)  # then by moment
    setups: list[str] = field(default_factory=list)
    replayed: int = 0
    recurred: int = 0
    play_seconds: float = 0.0
    replay_seconds: float = 0.0
    problems: list[str] = field(default_factory=list)


def run_stress(plan: Plan, progress: Progress = lambda *_: None) -> Outcome:
    """Carry out ``plan``, whose ``pool`` must have ``num_envs``, ``seed`` and ``report_dir``."""
    if not system.LINUX:
        raise Refused("a stress run needs Linux, to be sure which processes it signals")
    outcome, began = Outcome(plan.pool["seed"]), time.monotonic()
    chance = random.Random(outcome.seed)
    reports: dict[tuple[str, ...], list[Panic]] = {}  # by kind of shard, fault and stage
    for setup in mix(plan.faults, plan.kind, plan.pool):
        outcome.setups.append(str(setup))
        leaks = Leaks()
        ledger = _run_pool(plan, setup, leaks, outcome, progress)
        outcome.problems += leaks.after_close()
        outcome.faults += ledger.faults.total()
        outcome.worker_deaths += ledger.deaths
        _add(outcome.by_kind, ledger.faults)
        for key, panics in ledger.planted.items():
            reports.setdefault((setup.kind, *key), []).append(chance.choice(panics))
        if outcome.problems:
            outcome.problems = [f"{problem} [{setup}]" for problem in outcome.problems]
            break
    outcome.play_seconds = time.monotonic() - began
    if plan.replay:
        count = min(_FEWEST_REPLAYS + plan.faults // _FAULTS_PER_REPLAY, _MOST_REPLAYS)
        replay_reports(_varied(list(reports.values()), chance)[:count], outcome, progress)
    return outcome


def _run_pool(
    plan: Plan, setup: Setup, leaks: Leaks, outcome: Outcome, progress: Progress
) -> Ledger:
    with contextlib.ExitStack() as closing:
        folder = closing.enter_context(tempfile.TemporaryDirectory(prefix="envloom-stress-"))
        keywords = {**setup.pool, "step_timeout": plan.timeout, "reset_timeout": plan.timeout}
        keywords["report_dir"] = Path(keywords["report_dir"]) / f"pool-{len(outcome.setups)}"
        count, world = keywords.pop("num_envs"), None
        if setup.kind == "outside":
            world = World(folder, _holdings(count, keywords["seed"]), closing)
            keywords["env_kwargs"] = world.env_kwargs
        elif setup.kind != "weiss":
            keywords["env_kwargs"] = {**keywords["env_kwargs"], "roll": folder}
        launch = describe_launch(KINDS[setup.kind].env, count, keywords)
        pool = closing.enter_context(open_private(launch))
        leaks.opened(pool.server_pid)
        patience = plan.patience + 20 * plan.timeout
        signaller = closing.enter_context(_signaller(pool, setup, plan, patience))
        learner: Learner
        if world:
            learner = OutsidePlayer(pool, keywords["seed"], signaller, world)
        else:
            oracle = Oracle(launch.options, setup.twin, core_of(pool).layout.shards)
            learner = Player(pool, launch.options, oracle, signaller, calls=setup.kind != "weiss")
        try:
            learner.play(
                setup.faults, lambda n: progress("faults", outcome.faults + n, plan.faults)
            )
            if not world:
                _count_deaths(oracle, signaller, set(map(int, os.listdir(folder))), pool)
            outcome.problems += leaks.in_server()
            if world:
                pool.close()
                world.look()
        except (Discrepancy, EnvloomError) as error:
            hang = f"the pool hung: no batch came for {patience:g} s"
            outcome.problems.append(hang if signaller.hung else str(error))
    outcome.rows += learner.rows
    for name, count in learner.commands.items():
        vars(outcome)[name] += count
    outcome.signals_sent += signaller.sent.total()
    _add(outcome.signals, signaller.sent)
    return learner.ledger


def _holdings(envs: int, seed: int) -> list[str]:
    """What each env holds. A database or socket costs its worker the standby, so those go first."""
    chance, first = random.Random(seed), -(-envs // 3)
    mixed = ["database", "socket", *chance.sample(list(HOLDERS), len(HOLDERS))]
    others = chance.sample(["plain", "files", "memmap", "handle"], 4)
    return chance.sample((mixed * first)[:first], first) + (others * envs)[: envs - first]


def _count_deaths(oracle: Oracle, signaller: Signaller, planted: set[int], pool: Pool) -> None:
    doomed = signaller.workers | planted
    # A template's death takes its workers along, and may hide one's own.
    hidden = signaller.templates_killed * len(pool.worker_pids)
    deaths = range(len(doomed) - hidden, len(doomed | signaller.standbys) + 1)
    oracle.finish(deaths=deaths, signals=len(signaller.workers | signaller.standbys))


def _signaller(pool: Pool, setup: Setup, plan: Plan, patience: float) -> Signaller:
    words = cast(LocalTransport, core_of(pool).transport).control
    interval = plan.signal_interval and plan.signal_interval * KINDS[setup.kind].calm
    return Signaller(pool.server_pid, words, setup.pool["seed"], interval, patience)


def _add(table: dict[str, dict[str, int]], counts: Counter[tuple[str, str]]) -> None:
    for (row, column), count in sorted(counts.items()):
        cells = table.setdefault(row, {})
        cells[column] = cells.get(column, 0) + count


def _varied(groups: list[list[Panic]], chance: random.Random) -> list[Panic]:
    """One of each group, then another of each, and so on."""
    chance.shuffle(groups)
    for each in groups:
        chance.shuffle(each)
    longest = max(map(len, groups), default=0)
    return [group[k] for k in range(longest) for group in groups if k < len(group)]


def replay_reports(panics: list[Panic], outcome: Outcome, progress: Progress) -> None:
    """Add to ``outcome`` whether each panic's report gives its fingerprint again."""
    began = time.monotonic()
    with ThreadPoolExecutor(min(system.usable_cores(), 8)) as threads:
        for problem in threads.map(_replay, panics):
            outcome.replayed += 1
            progress("replays", outcome.replayed, len(panics))
            if problem:
                outcome.problems.append(problem)
            else:
                outcome.recurred += 1
    outcome.replay_seconds = time.monotonic() - began


def _replay(panic: Panic) -> str | None:
    assert panic.report_path is not None
    try:
        recurred = replay(panic.report_path).recurred
    except EnvloomError as error:
        return f"{panic.report_path} cannot be replayed: {error}"
    return None if recurred else f"{panic.report_path} did not recur: {panic}"
