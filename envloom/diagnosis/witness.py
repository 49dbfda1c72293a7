"""A pool whose faults are evidence to collect, and not news to log or raise."""

from __future__ import annotations

from envloom.client.alerts import Alerts
from envloom.client.pool import Pool
from envloom.shared.panic import Panic, panic_from_plain
from envloom.shared.wire import Message


class _Witness(Alerts):
    def __init__(self) -> None:
        super().__init__("restart")
        self.panics: list[Panic] = []

    def hear(self, alerts: list[Message]) -> None:
        self.panics += [panic_from_plain(alert["panic"]) for alert in alerts if "panic" in alert]


def witness(pool: Pool) -> list[Panic]:
    """Silence the pool. The list that is returned grows by each step's and reset's panics."""
    pool._turns.alerts = alerts = _Witness()
    return alerts.panics
