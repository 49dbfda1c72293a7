"""What the learners of a stress run share: they hear of faults, and save, load and branch."""

import abc
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from envloom.client.batch import Batch
from envloom.client.core.local import LocalTransport
from envloom.client.pool import Pool, core_of
from envloom.shared.errors import StateError
from envloom.stress.ledger import Ledger
from envloom.stress.signaller import Signaller


class Learner(abc.ABC):
    def __init__(self, pool: Pool, seed: int | None, signaller: Signaller, ledger: Ledger) -> None:
        self._pool, self._signaller, self.ledger = pool, signaller, ledger
        self._worker_of = core_of(pool).addresses.worker_of
        self._connection = cast(LocalTransport, core_of(pool).transport).connection
        self._random = np.random.default_rng(seed)
        self.commands: Counter[str] = Counter()
        self.rows = self._heard = 0
        self._checkpoint: dict[str, Any] | None = None

    @abc.abstractmethod
    def play(self, faults: int, progress: Callable[[int], None]) -> None:
        """Until there have been so many faults. Raises Discrepancy at the first broken promise."""

    def _goes_on(self, faults: int, progress: Callable[[int], None]) -> bool:
        progress(count := self.ledger.faults.total())
        return count < faults or not self._signaller.cease()

    def _hear(self, batch: Batch | None) -> None:
        if batch is not None:
            self._signaller.answered({self._worker_of[env] for env in batch.env_id.tolist()})
        new = self._connection.panics(self._heard)
        self._heard = new.total
        self.ledger.hear(new.panics)

    def _use_states(self) -> None:
        """Save, go back to the last save, or give one env the state of another."""
        use = self._random.choice(["saves", "loads", "branches"]) if self._checkpoint else "saves"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of states that are not whole, which their rows show
            if use == "saves":
                self._checkpoint = self._pool.state_dict()
                self._save()
            elif use == "loads":
                self._loaded(self._load(self._pool.load_state_dict, self._checkpoint))
            else:
                self._branch()
        self.commands[use] += 1

    def _load(self, load: Callable[..., Batch], *arguments: object) -> Batch:
        """Loads again for as long as signals strike envs while they take their states."""
        while True:
            self.ledger.go_back()
            try:
                return load(*arguments)
            except StateError:
                self._hear(None)
                if not self.ledger.excuse_loads():
                    raise

    @abc.abstractmethod
    def _save(self) -> None:
        """Keep what the pool must go back to."""

    @abc.abstractmethod
    def _loaded(self, batch: Batch) -> None: ...

    @abc.abstractmethod
    def _branch(self) -> None: ...
