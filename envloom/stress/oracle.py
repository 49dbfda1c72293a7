"""What each row and each panic must be, worked out from envs that never fault.

Every env has an unarmed twin here, which gets the same seeds and actions and says which fault
was due. Only where an outside signal landed is taken from the pool's word, and then the row must
show it.
"""

from __future__ import annotations

import signal
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from envloom.client.batch import Batch
from envloom.server.envs.faulty import FAULTS, FaultyEnv
from envloom.shared.faults.panic import NO_ENV, Panic
from envloom.shared.faults.status import DEATHS, Status
from envloom.shared.fingerprints import episode_seed
from envloom.shared.options import Options

Row = dict[str, Any]

_ARRAYS = (
    "obs", "rewards", "terminated", "truncated", "valid", "engine_status", "decision_id",
    "episode_index", "episode_seed", "episode_return", "episode_length", "env_id",
)  # fmt: skip
_NO_STEP = {
    "rewards": 0.0, "terminated": False, "truncated": False, "valid": False,
    "engine_status": Status.OK, "episode_return": 0.0, "episode_length": 0,
}  # fmt: skip


class Discrepancy(Exception):
    """The pool broke a promise. The message says which."""


def rows_of(batch: Batch) -> list[Row]:
    """The batch as one dict per row."""
    fields: dict[str, Any] = {name: np.array(getattr(batch, name)) for name in _ARRAYS}
    fields["infos"] = list(batch.infos)
    if batch.final_obs is not None:
        fields.update(final_obs=batch.final_obs.copy(), final_infos=list(batch.final_infos or ()))
    return [{name: values[i] for name, values in fields.items()} for i in range(len(batch))]


def _outside_cause(panic: Panic) -> str | None:
    by_signal: dict[int | None, str] = {signal.SIGKILL: "kill", signal.SIGSTOP: "stop"}
    return by_signal.get(panic.signal)


class Oracle:
    """Raises Discrepancy at the first wrong row or panic: after it, a twin is out of step."""

    def __init__(self, options: Options) -> None:
        self.rows = 0
        self.faults: Counter[tuple[str, str]] = Counter()  # by kind and stage
        self.deaths = 0
        self.planted: list[Panic] = []  # the faults of the envs' own that have a report
        self._fingerprints: set[int] = set()
        self._twins = [_Twin(env, options, self) for env in range(options.num_envs)]

    def hear(self, panics: Iterable[Panic]) -> None:
        """Take new panics, before the rows that show them."""
        for panic in panics:
            if panic.fingerprint in self._fingerprints:
                raise Discrepancy(f"a fault was reported twice: {panic}")
            self._fingerprints.add(panic.fingerprint)
            self.deaths += panic.code in DEATHS
            if panic.env_id != NO_ENV:
                self._twins[panic.env_id].panics.append(panic)
            elif cause := _outside_cause(panic):
                self.faults[cause, panic.stage] += 1
            elif panic.code == Status.TIMEOUT:
                self.faults["starved", panic.stage] += 1
            else:
                raise Discrepancy(f"a worker died with no cause: {panic}\n{panic.traceback}")

    def after_reset(self, rows: Sequence[Row], env_ids: Iterable[int]) -> None:
        """Check the rows that came from resetting ``env_ids``."""
        waiting = set(env_ids)
        for row in rows:
            twin = self._twins[row["env_id"]]
            self._compare(twin, row, twin.reset() if twin.env_id in waiting else twin.hold())
            waiting.discard(twin.env_id)
        if waiting:
            raise Discrepancy(f"a reset returned no row for envs {sorted(waiting)}")

    def before_step(self, env_ids: Iterable[int], actions: Iterable[int]) -> None:
        """Record the actions that are about to be sent."""
        for env, action in zip(env_ids, actions, strict=True):
            if self._twins[env].action is not None:
                raise Discrepancy(f"env {env} returned no row for its last action")
            self._twins[env].action = action

    def after_step(self, rows: Sequence[Row]) -> None:
        """Check the rows that came from a step."""
        for row in rows:
            twin = self._twins[row["env_id"]]
            if twin.action is None:
                raise Discrepancy(f"env {twin.env_id} returned a row twice")
            self._compare(twin, row, twin.step())

    def finish(self, *, deaths: int, signals: int) -> None:
        """With nothing in flight, check the totals against counts that were taken elsewhere."""
        for twin in self._twins:
            if twin.action is not None:
                raise Discrepancy(f"env {twin.env_id} returned no row for its last action")
            twin.refuse_unshown()
        if deaths != self.deaths:
            raise Discrepancy(f"{deaths:,} workers died but {self.deaths:,} deaths were reported")
        outside = sum(n for (kind, _), n in self.faults.items() if kind in ("kill", "stop"))
        if outside > signals:
            raise Discrepancy(f"{signals:,} signals were sent but {outside:,} were reported")

    def _compare(self, twin: _Twin, row: Row, expected: Row) -> None:
        self.rows += 1
        for name, value in expected.items():
            same = np.array_equal(row[name], value) if name.endswith("obs") else row[name] == value
            if not same:
                raise Discrepancy(
                    f"env {twin.env_id}, episode {expected['episode_index']}, {name}: expected "
                    f"{value!s:.120} but received {row[name]!s:.120} "
                    f"(status {row['engine_status']})"
                )
        twin.refuse_unshown()


class _Twin:
    """One env as the documentation says that a pool treats it."""

    def __init__(self, env_id: int, options: Options, oracle: Oracle) -> None:
        self.env_id, self._options, self._oracle = env_id, options, oracle
        self.panics: deque[Panic] = deque()
        self.action: int | None = None
        self._env = FaultyEnv(**{**(options.env_kwargs or {}), "armed": False, "roll": None})
        self._episode, self._seed, self._steps, self._return = -1, 0, 0, 0.0
        self._obs: Any = None
        self._ended = self._faulted = False

    def hold(self) -> Row:
        return {**self._decision(), "valid": False}

    def reset(self) -> Row:
        return self._begin(dict(_NO_STEP))

    def step(self) -> Row:
        action, self.action = self.action, None
        if self._ended:
            return self.reset()
        obs, reward, terminated, truncated, info = self._env.step(action)
        status = self._outcome("step")
        if status:
            reward, terminated, truncated, info = self._options.fault_reward, False, True, {}
        else:
            self._obs = obs
        self._return += reward
        row = {
            "rewards": np.float32(reward), "terminated": terminated, "truncated": truncated,
            "valid": not status, "engine_status": status, "infos": info,
            "episode_return": self._return, "episode_length": self._steps + 1,
        }  # fmt: skip
        self._steps += not status
        self._ended = terminated or truncated
        if self._ended and self._options.autoreset in (None, "same_step"):
            return self._begin({**row, "final_obs": self._obs, "final_infos": info})
        return {**row, **self._decision()}

    def refuse_unshown(self) -> None:
        if self.panics:
            raise Discrepancy(f"a fault was reported that no row shows: {self.panics[0]}")

    def _begin(self, row: Row) -> Row:
        base = self._options.seed or 0
        self._steps, self._return, self._ended = 0, 0.0, False
        while True:
            self._episode += 1
            seed = None
            if self._faulted or self._options.seeding == "episode":
                seed = self._seed = episode_seed(base, self.env_id, self._episode)
            elif self._episode == 0:
                seed = self._seed = base + self.env_id
            self._obs, info = self._env.reset(seed=seed)
            status = self._outcome("reset")
            row["engine_status"] = row["engine_status"] or status
            if not status:
                return {**row, **self._decision(), "infos": info}

    def _decision(self) -> Row:
        return {
            "episode_index": self._episode, "episode_seed": self._seed,
            "decision_id": self._steps, "obs": self._obs,
        }  # fmt: skip

    def _outcome(self, stage: str) -> Status:
        """The status of the call just made, whose panic it takes from the queue."""
        due, in_step = self._env.due, stage == "step"
        place = stage, self._episode, self._seed, self._steps
        panic = self.panics[0] if self.panics else None
        if panic and place != (
            panic.stage, panic.episode_index, panic.episode_seed, panic.decision_id
        ):  # fmt: skip
            panic = None
        self._faulted = panic is not None
        if panic is None:
            if due:
                raise Discrepancy(
                    f"env {self.env_id}, episode {self._episode}, decision {self._steps}: "
                    f"the fault {due!r} in {stage} was not reported"
                )
            return Status.OK
        self.panics.popleft()
        kind = _outside_cause(panic)
        planted = due and (FAULTS[due].in_step if in_step else FAULTS[due].in_reset)
        if kind:
            killed = Status.CRASH if in_step else Status.RESET_PANIC
            expected = killed if kind == "kill" else Status.TIMEOUT
        elif panic.code == Status.TIMEOUT != planted:
            # The timeout is short, and a busy machine can keep a worker waiting for that long.
            kind, expected = "starved", Status.TIMEOUT
        elif due and planted:
            kind, expected = due, planted
            if panic.report_path:
                self._oracle.planted.append(panic)
        else:
            raise Discrepancy(f"a fault was reported that did not happen: {panic}")
        if panic.code != expected:
            raise Discrepancy(f"expected {expected.name} for {kind!r} but received {panic}")
        self._oracle.faults[kind, stage] += 1
        return expected
