"""A served pool's own checkpoints: loaded before any learner comes, and saved beside its steps.

To save, the coordinator raises each worker's SAVE word. A worker sends its states between two
commands, and waits. One that is a command behind its lease's others takes that, and sends again.
"""

import logging
import math
import os
import pickle
import time
from collections.abc import Callable
from typing import Any

from envloom.server.coordinator.supervisor import Supervisor
from envloom.shared.errors import StateError
from envloom.shared.memory import control
from envloom.shared.memory.control import ASIDE, LOAD, NEXT_COMMAND
from envloom.shared.memory.doorbell import fence
from envloom.shared.protocol import messages
from envloom.shared.saving.checkpoint import Checkpoint
from envloom.shared.saving.saved_env import Put, SavedEnv, Shown, Unfit
from envloom.shared.text import one_line, printable

logger = logging.getLogger("envloom.server")


class Checkpoints:
    def __init__(self, supervisor: Supervisor, path: str, every: float | None) -> None:
        self._supervisor, self._control = supervisor, supervisor.control
        self._path, self._name, self._every = path, one_line(path, 4096), every or math.inf
        self._due = time.monotonic() + self._every
        self.is_saving = self.has_failed = False
        self._saved_at: list[int] = []  # the workers' commands

    def resume(self, wait_until: Callable[[Callable[[], bool]], None]) -> None:
        """Act as the learner would. Raises StateError if the file does not fit."""
        if not os.path.exists(self._path):
            return
        checkpoint, layout = Checkpoint.read(self._path), self._supervisor.recorder.layout
        remarks = checkpoint.differences(layout, layout.options.num_envs)
        puts = [Put(state, Shown.AS_IT_WAS) for state in checkpoint.envs]
        requests = [dict(enumerate(puts[x.start : x.stop])) for x in layout.shards]
        if not remarks:
            cells = self._buffers["asides"]
            for worker, request in enumerate(requests):
                cells[2 * worker] = pickle.dumps(request)
            self._command(NEXT_COMMAND | ASIDE, wait_until)
            answers = (x for k in range(len(requests)) for x in pickle.loads(cells[2 * k + 1]))
            remarks = [f"env {i}: {x.why}" for i, x in enumerate(answers) if x][:1]
        if not remarks:
            for worker, request in enumerate(requests):
                self._buffers["requests"][worker] = pickle.dumps(request)
            self._command(2 * NEXT_COMMAND | LOAD | 1, wait_until)
            wanted = [SavedEnv.unpack(state).episode_index for state in checkpoint.envs]
            if self._buffers["1/episode_index"].tolist() != wanted:
                remarks = ["an env failed as it took its state"]
        if remarks:
            raise StateError(f"{self._name} does not fit: {printable('; '.join(remarks))}")
        self._saved_at = self._control.commands.tolist()
        logger.info("resumed from %s", self._name)

    @property
    def _buffers(self) -> Any:
        return self._supervisor.buffers

    def _command(self, word: int, wait_until: Callable[[Callable[[], bool]], None]) -> None:
        fence()
        self._control.commands[:] = word
        self._supervisor.call_attention()
        wait_until(lambda: bool((self._control.progress[:, control.DONE] == word).all()))

    def begin(self) -> None:
        self._due = time.monotonic() + self._every
        if not self.is_saving and self._control.commands.tolist() != self._saved_at:
            self.is_saving = True
            self._control.notices[:, control.SAVE] = 1
            self._supervisor.call_attention()

    def attend(self, leases: list[range]) -> None:
        """Call it after every wait."""
        if not self.is_saving and time.monotonic() >= self._due:
            self.begin()
        shards = self._supervisor.shards
        saved = [shard.process.saved if shard.process else None for shard in shards]
        if not self.is_saving or not all(saved):
            return
        done = self._control.progress[:, control.DONE].tolist()
        behind = [
            worker
            for lease in leases
            for worker in lease
            if self._control.in_flight(worker) and not self._control.is_rolling(worker)
            if self._control.commands[worker] in done[lease.start : lease.stop]
        ]
        if not behind:
            self._control.notices[:, control.SAVE] = 0
        for worker in behind or range(len(shards)):
            if process := shards[worker].process:
                process.saved = None
            shards[worker].tell(messages.Done())
        if not behind:
            self.is_saving, self._saved_at = False, done
            self._write([x for each in saved if each for x in pickle.loads(each.answers)])

    def _write(self, answers: list[bytes | Unfit | None]) -> None:
        if not any(answers):  # no learner has reset the envs yet
            return
        try:
            for unfit in (x for x in answers if not isinstance(x, bytes)):
                raise StateError(unfit.why if unfit else "some envs have never been reset")
            states = [state for state in answers if isinstance(state, bytes)]
            Checkpoint.of_pool(self._supervisor.recorder.layout, states).write(self._path)
        except (StateError, OSError) as error:
            self.has_failed, self._saved_at = True, []
            logger.error("%s was not saved: %s", self._name, printable(str(error)))
        else:
            self.has_failed = False
            logger.info("saved %s", self._name)
