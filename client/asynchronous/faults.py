"""Turns an async env's fault into a panic and a report, and tells the learner and the server."""

import dataclasses
from typing import Any

from envloom.client.asynchronous.journal import Journal
from envloom.client.asynchronous.server import Server
from envloom.client.core.fault_policy import FaultPolicy, remote_error
from envloom.shared.errors import EnvPanic
from envloom.shared.faults.panic import Alert, Cause, explain, new_panic
from envloom.shared.faults.panic_log import PanicLog
from envloom.shared.faults.reports import Report
from envloom.shared.faults.shown_actions import shown_action
from envloom.shared.faults.status import Status
from envloom.shared.protocol import messages
from envloom.shared.protocol.launch import ResolvedLaunch


class Faults:
    def __init__(self, launch: ResolvedLaunch) -> None:
        self._launch, self.policy = launch, FaultPolicy("restart")
        self.log = PanicLog(launch.options, self._hear, launch.write_reports)

    def _hear(self, _: int | None, alert: Alert) -> None:
        self.policy.hear([alert])

    def record(
        self,
        server: Server,
        place: tuple[int, int, int, int],
        stage: str,
        fault: tuple[Status, Cause],
        action: Any,
        journal: Journal,
    ) -> EnvPanic:
        """``place`` has a panic's first four fields. Returns the error, for a call to raise."""
        code, cause = fault
        if code == Status.CRASH and stage == "reset":
            code = Status.RESET_PANIC
        panic = new_panic(place, code, stage, cause, shown_action(action))

        def report() -> Report:
            options = dataclasses.replace(self._launch.options, num_envs=1).plain()
            between = None, "the env's process ended between two calls"
            episode = between if stage == "idle" else journal.episode()
            return Report(panic, options, self._launch.recipe, *episode)

        panic = self.log.add(0, panic, report)
        self._hear(None, Alert(panic))
        server.tell(messages.Panics([panic], self.log.total, b""))
        error = EnvPanic(explain(panic), panic)
        error.__cause__ = remote_error(cause.exception, cause.traceback)
        return error
