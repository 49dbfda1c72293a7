"""One stress run: play until there have been enough faults, close, then replay the reports."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from envloom.client.batch import Batch
from envloom.client.core.local import LocalTransport
from envloom.client.make import describe_launch, open_private
from envloom.client.pool import Pool, core_of
from envloom.diagnosis.replay.replay import replay
from envloom.server.envs.faulty import FaultyEnv
from envloom.shared import system
from envloom.shared.errors import EnvloomError, Refused
from envloom.shared.faults.panic import Panic
from envloom.shared.options import Options
from envloom.stress.leaks import Leaks
from envloom.stress.oracle import Discrepancy, Oracle, Row, rows_of
from envloom.stress.signaller import Signaller

MAX_ENVS = 4096  # one step's panics must fit among the 10,000 that a server keeps
_ENV = f"{FaultyEnv.__module__}:{FaultyEnv.__name__}"
_FAULT_REWARD = -8.0  # one that the env never pays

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


@dataclass
class Outcome:
    """What a run saw. It passed if ``problems`` is empty."""

    seed: int
    rows: int = 0
    faults: int = 0
    worker_deaths: int = 0
    signals_sent: int = 0
    by_kind: dict[str, dict[str, int]] = field(default_factory=dict)  # then by stage
    replayed: int = 0
    recurred: int = 0
    play_seconds: float = 0.0
    replay_seconds: float = 0.0
    problems: list[str] = field(default_factory=list)


def run_stress(plan: Plan, progress: Progress = lambda *_: None) -> Outcome:
    """Carry out ``plan``, whose ``pool`` must have ``num_envs``, ``seed`` and ``report_dir``."""
    if not system.LINUX:
        raise Refused("a stress run needs Linux, to be sure which processes it signals")
    leaks = Leaks()
    with tempfile.NamedTemporaryFile(prefix="envloom-roll-") as roll:
        keywords: dict[str, Any] = {
            **plan.pool,
            "env_kwargs": {**plan.pool.get("env_kwargs", {}), "roll": roll.name},
            "step_timeout": plan.timeout,
            "reset_timeout": plan.timeout,
            "fault_reward": _FAULT_REWARD,
            "fault_budget": None,
        }
        launch = describe_launch(_ENV, keywords.pop("num_envs"), keywords)
        oracle, outcome = Oracle(launch.options), Outcome(plan.pool["seed"])
        began = time.monotonic()
        with open_private(launch) as pool:
            leaks.opened(pool.server_pid)
            patience = plan.patience + 20 * plan.timeout
            with Signaller(pool, outcome.seed, plan.signal_interval, patience) as signaller:
                try:
                    _Player(pool, launch.options, oracle, signaller).play(plan.faults, progress)
                    workers = signaller.signalled | set(map(int, roll.read().split()))
                    deaths = len(workers - set(pool.worker_pids))
                    oracle.finish(deaths=deaths, signals=len(signaller.signalled))
                    outcome.problems += leaks.in_server()
                except (Discrepancy, EnvloomError) as error:
                    hang = f"the pool hung: no batch came for {patience:g} s"
                    outcome.problems.append(hang if signaller.hung else str(error))
        outcome.play_seconds = time.monotonic() - began
    outcome.problems += leaks.after_close()
    outcome.rows, outcome.faults = oracle.rows, oracle.faults.total()
    outcome.worker_deaths, outcome.signals_sent = oracle.deaths, len(signaller.signalled)
    for (kind, stage), count in sorted(oracle.faults.items()):
        outcome.by_kind.setdefault(kind, {})[stage] = count
    if plan.replay:
        replay_reports(oracle.planted, outcome, progress)
    return outcome


def replay_reports(panics: list[Panic], outcome: Outcome, progress: Progress) -> None:
    """Add to ``outcome`` whether each panic's report gives its fingerprint again."""
    began = time.monotonic()
    for panic in panics:
        assert panic.report_path is not None
        progress("replays", outcome.replayed, len(panics))
        outcome.replayed += 1
        try:
            if replay(panic.report_path).recurred:
                outcome.recurred += 1
            else:
                outcome.problems.append(f"{panic.report_path} did not recur: {panic}")
        except EnvloomError as error:
            outcome.problems.append(f"{panic.report_path} cannot be replayed: {error}")
    outcome.replay_seconds = time.monotonic() - began


class _Player:
    """A learner with random actions, which shows the oracle all that it sends and gets."""

    def __init__(self, pool: Pool, options: Options, oracle: Oracle, signaller: Signaller) -> None:
        self._pool, self._options, self._oracle, self._signaller = pool, options, oracle, signaller
        core = core_of(pool)
        self._worker_of = core.addresses.worker_of
        self._connection = cast(LocalTransport, core.transport).connection
        self._random = np.random.default_rng(options.seed)
        self._heard = 0
        self._stepping = 0

    def play(self, faults: int, progress: Progress) -> None:
        everyone = list(self._pool.env_ids)
        self._oracle.after_reset(self._read(self._pool.reset()), everyone)
        ready = everyone
        while (count := self._oracle.faults.total()) < faults or not self._signaller.cease():
            progress("faults", count, faults)
            ready = self._step(ready)
        # A last step of every worker, after which each death has been dealt with.
        self._drain()
        self._step(everyone)
        self._drain()

    def _step(self, envs: list[int]) -> list[int]:
        actions = self._random.integers(FaultyEnv.action_space.n, size=len(envs))
        self._oracle.before_step(envs, actions.tolist())
        self._stepping += len(envs)
        if self._options.batch_size is None:
            return self._take(self._pool.step(actions))
        self._pool.send(actions, envs)
        return self._take(self._pool.recv())

    def _drain(self) -> None:
        while self._stepping > 0:
            self._take(self._pool.recv())

    def _take(self, batch: Batch) -> list[int]:
        rows = self._read(batch)
        self._stepping -= len(rows)
        self._oracle.after_step(rows)
        ended = [int(row["env_id"]) for row in rows if row["terminated"] or row["truncated"]]
        if ended and self._options.autoreset == "disabled":
            self._oracle.after_reset(self._read(self._pool.reset(env_ids=ended)), ended)
        return [int(row["env_id"]) for row in rows]

    def _read(self, batch: Batch) -> list[Row]:
        rows = rows_of(batch)
        self._signaller.answered({self._worker_of[row["env_id"]] for row in rows})
        panics, self._heard = self._connection.panics(self._heard)
        self._oracle.hear(panics)
        return rows
