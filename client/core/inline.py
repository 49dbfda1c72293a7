"""The transport of ``start_method="inline"``: a command is carried out as it is given."""

import os
from collections.abc import Sequence

from envloom.client.core.mapped import MappedTransport
from envloom.server.inline import InlineServer
from envloom.shared.faults.panic import Alert, Panic
from envloom.shared.memory.control import NEXT_COMMAND, STEP
from envloom.shared.protocol.launch import Launch
from envloom.shared.protocol.stats import Stats
from envloom.shared.speedups import publish


class InlineTransport(MappedTransport):
    def __init__(self, launch: Launch) -> None:
        self._server = server = InlineServer(launch.resolved())
        self.server_pid = os.getpid()
        super().__init__(
            server.control, server.buffers, range(len(server.workers)), server.rollout_memory
        )
        self._may_roll, self._asleep = False, server.control.asleep.data

    def step_everyone(self, slot: int) -> None:
        self._sequence += NEXT_COMMAND
        publish(self._command, self._sequence | STEP | slot, self._asleep)
        self._server.carry_out(self.everyone)

    def start(self, operation: int, workers: Sequence[int]) -> None:
        self._write_commands(operation, workers)
        self._server.carry_out(workers)

    def nudge(self, workers: Sequence[int]) -> None:
        if behind := [worker for worker in workers if not self.is_done(worker)]:
            self._server.carry_out(behind)

    def await_roll(self, timeout: float | None) -> bool:
        self._server.carry_out(self.everyone)
        return True

    def _await_commands(self, workers: Sequence[int]) -> None:
        self.nudge(workers)

    def finished(self, workers: Sequence[int], timeout: float | None) -> list[int]:
        self.nudge(workers)
        return list(workers)

    def take_alerts(self) -> list[Alert]:
        return self._server.take_alerts()

    def panics(self) -> list[Panic]:
        return self._server.log.since(0)

    def stats(self) -> Stats:
        return self._server.stats()

    def close(self) -> None:
        if os.getpid() == self.server_pid:  # a fork only lets go of its copies
            self._server.close()
