"""A learner with random actions, calls and settings, which shows the oracle all that it does."""

from collections.abc import Callable
from typing import Any

import numpy as np

from envloom.client.batch import Batch
from envloom.client.pool import Pool
from envloom.shared.errors import EnvloomError, ServerGone
from envloom.shared.options import Options
from envloom.stress.learner import Learner
from envloom.stress.oracle import Oracle, rows_of
from envloom.stress.rollouts import noting_policy, steps_of
from envloom.stress.signaller import Signaller
from envloom.stress.twins import Request, Row

_CALLS, _STATES = 0.15, 0.04  # of the steps, which come after a call, or a use of states
_SUBSETS, _ROLLOUTS = 0.15, 0.1  # of a synchronous pool's commands
_LONGEST_ROLLOUT, _MOST_ROWS = 12, 4096  # its panics must fit among those that a server keeps
_REQUESTS = [
    *[
        Request("set_attr", "level", (0,)),  # the core's
        Request("call", "raise_level", (0,)),
        Request("set_attr", "bonus", (0,)),  # the wrapper's
        Request("call", "stir", (0,)),
        Request("get_attr", "tally"),
    ]
    * 6,
    Request("call", "end_process"),
]


class Player(Learner):
    def __init__(
        self, pool: Pool, options: Options, oracle: Oracle, signaller: Signaller, *, calls: bool
    ) -> None:
        super().__init__(pool, options.seed, signaller, oracle.ledger)
        self._options, self._oracle = options, oracle
        self._calls, self._states = _CALLS * calls, _STATES * calls
        self._rollouts = _ROLLOUTS * (calls and options.autoreset != "disabled")
        self._policy = noting_policy()
        self._stepping = 0

    def play(self, faults: int, progress: Callable[[int], None]) -> None:
        everyone = list(self._pool.env_ids)
        self._oracle.after_reset(self._read(self._pool.reset()), everyone)
        ready = self._revive(everyone)
        while self._goes_on(faults, progress):
            if self._random.random() < self._calls:
                self._call(ready)
            elif self._random.random() < self._states:
                self._drain()
                self._use_states()
                ready = everyone
            draw = self._random.random() if self._options.batch_size is None else 1
            if draw < _SUBSETS:
                self._step_some()
            elif draw < _SUBSETS + self._rollouts:
                self._roll_out()
            else:
                ready = self._step(ready)
        # A last step of every worker, after which each death has been dealt with.
        self._drain()
        self._step(everyone)
        self._drain()

    def _save(self) -> None:
        self._saved = self._oracle.copies(self._pool.env_ids)

    def _loaded(self, batch: Batch) -> None:
        self._oracle.after_load(self._read(batch), self._saved, self._pool.env_ids)

    def _branch(self) -> None:
        source, target = (self._unit(x) for x in self._random.integers(self._pool.num_envs, size=2))
        target = target if len(target) == len(source) else source
        batch = self._load(self._pool.set_state, self._pool.get_state(source), target)
        self._oracle.after_load(self._read(batch), self._oracle.copies(source), target)

    def _unit(self, env: int) -> list[int]:
        """The envs that are called, and take states, together with this one."""
        if not self._options.batched:
            return [int(env)]
        return [x for x in self._pool.env_ids if self._worker_of[x] == self._worker_of[env]]

    def _call(self, ready: list[int]) -> None:
        random = self._random
        request = _REQUESTS[random.integers(len(_REQUESTS))]
        request = request._replace(args=tuple(int(random.integers(1000)) for _ in request.args))
        env = ready[random.integers(len(ready))]
        is_for_all = request.name != "end_process" and random.random() < 0.5
        envs = ready if is_for_all else self._unit(env)
        received: Any
        try:
            received = getattr(self._pool, request.how)(request.name, *request.args, env_ids=envs)
        except ServerGone:
            raise
        except EnvloomError as error:
            received = error
        self._hear(None)
        self._oracle.after_call(request, envs, received)

    def _step(self, envs: list[int]) -> list[int]:
        actions = np.array(self._oracle.choose(envs, self._random))
        self._stepping += len(actions)
        if self._options.batch_size is None:
            return self._take(self._pool.step(actions))
        self._pool.send(actions, np.repeat(envs, len(actions) // len(envs)))
        return self._take(self._pool.recv())

    def _step_some(self) -> None:
        envs, everyone = self._oracle.subset(self._random), list(self._pool.env_ids)
        actions = np.array(self._oracle.choose(envs, self._random), np.int64)
        self._oracle.after_step(self._read(self._pool.step(actions, envs)), {*everyone} - {*envs})
        self.commands["subsets"] += 1
        self._revive(everyone)

    def _roll_out(self) -> None:
        longest = min(_LONGEST_ROLLOUT, _MOST_ROWS // self._pool.num_envs)
        rollout = self._pool.rollout(self._policy, self._random.integers(longest) + 1)
        self._hear(rollout.batch)
        self.rows += len(rollout) * len(rollout.batch)
        self._oracle.after_rollout(steps_of(rollout, same_step=rollout.batch.final_obs is not None))
        self.commands["rollouts"] += 1

    def _drain(self) -> None:
        while self._stepping > 0:
            self._take(self._pool.recv())

    def _take(self, batch: Batch) -> list[int]:
        rows = self._read(batch)
        self._stepping -= len(rows)
        self._oracle.after_step(rows)
        return self._revive(list(dict.fromkeys(row["env_id"] for row in rows)))

    def _revive(self, envs: list[int]) -> list[int]:
        while self._options.autoreset == "disabled" and (ended := self._oracle.ended(envs)):
            self._oracle.after_reset(self._read(self._pool.reset(env_ids=ended)), ended)
        return envs

    def _read(self, batch: Batch) -> list[Row]:
        self._hear(batch)
        self.rows += len(batch)
        return rows_of(batch)
