"""A learner of the envs that hold something outside, which looks at that after every command.

Such an env may lose its episode with its worker, so it has no twin. Each valid row must follow from
the row before, and only the envs that a pool can repeat without harm must stay exact.
"""

from collections.abc import Callable

import numpy as np

from envloom.client.batch import Batch
from envloom.client.pool import Pool
from envloom.shared.errors import StateError
from envloom.shared.faults.status import DEATHS, Status
from envloom.stress.learner import Learner
from envloom.stress.ledger import Discrepancy, Ledger
from envloom.stress.outside_envs import FAULT_CODES, following
from envloom.stress.outside_world import MAX_STEPS, World
from envloom.stress.signaller import Signaller

_FAULTS, _STATES = 0.4, 0.04  # of the steps, which have a fault, or come after a use of states
_LOTS = ["segfault", "abort", "exit"] * 20 + ["exception", "nan"] * 20 + ["sleep"]
_NEVER_LOST = ("plain", "files")


class OutsidePlayer(Learner):
    def __init__(self, pool: Pool, seed: int, signaller: Signaller, world: World) -> None:
        super().__init__(pool, seed, signaller, Ledger())
        self._world, self._tickets = world, 0
        self._states = np.zeros(pool.num_envs, np.int64)  # as the last rows showed them
        self._saved = self._states

    def play(self, faults: int, progress: Callable[[int], None]) -> None:
        self._take(self._pool.reset(), {})
        most = MAX_STEPS * len(self._states) // 2  # the rest are for the signals to end in
        while self._goes_on(faults * (self._tickets < most), progress):
            if self._random.random() < _STATES:
                self._use_states()
                self._world.look()
            faulty = [self._random.integers(len(self._states))] * (self._random.random() < _FAULTS)
            self._step({int(env): _LOTS[self._random.integers(len(_LOTS))] for env in faulty})
        self._step({})  # after which each death has been dealt with

    def _step(self, faults: dict[int, str]) -> None:
        first, count = self._tickets + 1, len(self._states)
        self._tickets += count
        actions = np.array(
            [[first + k, FAULT_CODES.get(faults.get(k, ""), 0)] for k in range(count)]
        )
        batch, before = self._pool.step(actions), self._states
        self._take(batch, faults)
        ended = batch.terminated & (batch.final_obs is not None)
        for env, holds in enumerate(self._world.holds):
            self._world.note(env, first + env, stepped=batch.valid[env])
            shown = (batch.final_obs if ended[env] else batch.obs)[env, 0]
            if batch.valid[env] and env in faults:
                raise Discrepancy(f"env {env} ({holds}): the fault {faults[env]!r} does not show")
            if batch.valid[env] and shown != following(before[env], first + env):
                raise Discrepancy(f"env {env} ({holds}): a valid row does not follow from the last")
            if batch.engine_status[env] == Status.COLLATERAL:
                self.commands["lost_episodes"] += 1
                if holds in _NEVER_LOST:
                    raise Discrepancy(f"env {env} ({holds}) lost its episode to another's fault")
        self._world.look()

    def _take(self, batch: Batch, faults: dict[int, str]) -> None:
        self._hear(batch)
        self.rows += len(batch)
        self._states = batch.obs[:, 0].astype(np.int64)
        for env, status in enumerate(batch.engine_status.tolist()):
            codes = self.ledger.take_all(env, faults.get(env)) or [Status.OK, Status.COLLATERAL]
            if status not in codes and not (status == Status.COLLATERAL and {*DEATHS} & {*codes}):
                raise Discrepancy(f"env {env} shows {Status(status).name}, and reported {codes}")
        self.ledger.planted.clear()  # a replay would take their steps again

    def _save(self) -> None:
        self._saved = self._states

    def _loaded(self, batch: Batch) -> None:
        self._hear(batch)
        self._states = batch.obs[:, 0].astype(np.int64)
        for env, holds in enumerate(self._world.holds):
            self.ledger.take_all(env, None)  # a signal may strike the reset of one that begins anew
            is_excused = batch.engine_status[env] and holds != "plain"
            if self._states[env] != self._saved[env] and not is_excused:
                raise Discrepancy(f"env {env} ({holds}) did not load what was saved")

    def _branch(self) -> None:
        holds = self._world.holds
        source = int(self._random.integers(len(holds)))
        target = int(self._random.choice([k for k, x in enumerate(holds) if x == holds[source]]))
        try:
            batch = self._load(self._pool.set_state, self._pool.get_state([source]), [target])
        except StateError as error:
            if holds[source] == "plain":
                raise Discrepancy(f"a plain env cannot branch: {error}") from None
            return
        self._states = self._states.copy()
        self._states[target] = self._states[source]
        self._hear(batch)
