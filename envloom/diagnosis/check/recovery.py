"""Which way an env comes through its worker's death, found by killing one."""

import contextlib
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from envloom.client.batch import Batch, frame_of
from envloom.client.learning.sampling import RandomPolicy
from envloom.client.pool import Pool
from envloom.diagnosis.check.traces import Divergence, Stretch, first_divergence, moment_of
from envloom.shared.faults.status import Status

_PATIENCE = 10.0  # seconds, for a worker to renew its standby


@dataclass(frozen=True)
class Recovery:
    """``exact`` is None if no undisturbed run repeats itself, so that none can be compared."""

    way: Literal["standby", "captured state", "replay"]
    why: str
    exact: bool | None
    detail: str
    divergence: Divergence | None
    left_out: dict[str, str] | None  # by a captured state; None if none was captured


class Killing:
    """Repeats the first run, and kills the first worker halfway through its last stretch."""

    def __init__(self, pool: Pool, seed: int, repeats: bool) -> None:
        self._pool, self._seed = pool, seed
        self._policy = RandomPolicy(pool.single_action_space, seed)
        self._compares, self._is_deterministic = True, repeats
        self._standby: int | None = None
        self._obstacle: str | None = None
        self._killed: int | None = None
        self._steps = 0  # since the kill
        self._divergence: Divergence | None = None

    def run(self, stretches: list[Stretch], left_out: dict[str, str] | None) -> Recovery | None:
        """None if a fault comes before the kill."""
        lost, before = False, 0
        for stretch in stretches:
            batch = self._pool.reset(seed=None if before else self._seed)
            self._compare(batch, stretch, 0, before)
            for step in range(len(stretch.moments) - 1):
                if stretch is stretches[-1] and step == (len(stretch.moments) - 1) // 4:
                    self._renew_standby()
                if stretch is stretches[-1] and step == (len(stretch.moments) - 1) // 2:
                    self._kill()
                try:
                    actions = stretch.actions[step] if self._compares else self._policy(batch)
                except ValueError:  # no action is legal
                    break
                batch = self._pool.step(actions)
                self._steps += bool(self._killed)
                lost = bool((batch.engine_status == Status.COLLATERAL).any())
                self._compare(batch, stretch, step + 1, before)
                if batch.engine_status.any() or self._divergence:
                    break
            before += len(stretch.moments)
        return self._judge(lost, left_out) if self._steps else None

    def _compare(self, batch: Batch, stretch: Stretch, step: int, before: int) -> None:
        if self._compares:
            now = moment_of(frame_of(batch))
            found = first_divergence(stretch.moments[step], now, before + step)
            self._compares = found is None
            self._divergence = found if self._killed else None

    def _renew_standby(self) -> None:
        """The one there is may be from before the env's first reset started a thread, say."""
        old = self._pool.stats()["workers"][0]["standby_pid"]
        if old:
            with contextlib.suppress(ProcessLookupError):  # it has just been renewed
                os.kill(old, signal.SIGKILL)

        def renewed() -> bool:
            worker = self._pool.stats()["workers"][0]
            return bool(worker["no_standby"]) or worker["standby_pid"] not in (None, old)

        _wait_until(renewed)

    def _kill(self) -> None:
        worker = self._pool.stats()["workers"][0]
        self._standby, self._obstacle = worker["standby_pid"], worker["no_standby"]
        self._killed = worker["pid"]
        os.kill(worker["pid"], signal.SIGKILL)
        _wait_until(lambda: self._pool.stats()["restarts"] > 0)

    def _judge(self, lost: bool, left_out: dict[str, str] | None) -> Recovery:
        exact: bool | None = False
        found = self._divergence
        if lost:
            detail = "a worker was killed, and an env lost its episode (COLLATERAL)"
        elif self._compares:
            exact = True
            detail = f"a worker was killed, and the next {self._steps:,} step(s) were exact"
        elif found and self._is_deterministic:
            detail = f"a worker was killed, and with no flag its envs then differ at {found}"
        else:
            exact, found = None, None
            detail = "a worker was killed and its envs went on, but no two runs can be compared"
        if self._standby and not self._obstacle:
            why = "its envs hold no thread, process, connection or device"
            return Recovery("standby", why, exact, detail, found, left_out)
        why = f"there is no standby: {self._obstacle or 'none was forked in time'}"
        return Recovery("captured state", why, exact, detail, found, left_out)


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
