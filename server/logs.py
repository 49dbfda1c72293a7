"""The server's own log, on standard error, and the way of its envs' records to the learner."""

import contextlib
import json
import logging
import os
import time
from datetime import datetime, timezone

from envloom.server.instances.muting import Mute
from envloom.shared import system
from envloom.shared.faults.panic import panic_to_plain
from envloom.shared.memory.control import Control
from envloom.shared.protocol import log_records
from envloom.shared.protocol.launch import Launch
from envloom.shared.text import printable

_alerts = memoryview(bytearray(8)).cast("Q")  # the learner's, once this is a worker


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Indented, so that an env's message cannot pass for a record of its own.
        return printable(super().format(record)).replace("\n", "\n  ")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(),
            "level": record.levelname,
            "pid": record.process,
            "message": record.getMessage(),
        }
        if panic := getattr(record, "panic", None):
            entry["panic"] = panic_to_plain(panic)
        return json.dumps(entry)


def configure_logging(log_format: str, *, private: bool) -> None:
    """A private server's learner logs its faults, so that server keeps them to itself."""
    handler = logging.StreamHandler()
    text = _TextFormatter("%(asctime)s envloom %(levelname)s %(message)s")
    handler.setFormatter(_JsonFormatter() if log_format == "json" else text)
    root = logging.getLogger("envloom")
    root.addHandler(handler)
    root.propagate = False
    root.setLevel(logging.WARNING if private else logging.INFO)
    if private:
        logging.getLogger("envloom.server").setLevel(logging.ERROR)


def forward_records(launch: Launch, descriptor: int) -> None:
    """From here on, records go to the learner too, if this server has its own.

    Each is one datagram, so an env's threads and forks may log at once. This is no handler: one
    on the root would miss loggers that do not propagate, and turn off an env's ``basicConfig``.
    """
    os.set_inheritable(descriptor, False)
    if launch.log_settings is None:
        return
    launch.log_settings.apply()
    call_own_handlers = logging.Logger.callHandlers

    def call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
        labels = [label for label, _ in log_records.handlers_of(logger)]
        if labels:
            call_own_handlers(logger, record)
        if log_records.is_own(logger.name) or Mute.active:  # a muted one was sent the first time
            return
        try:
            data = log_records.encode(record, labels)
        except Exception:
            logging.Handler().handleError(record)
            return
        with contextlib.suppress(OSError):  # the coordinator has gone
            system.own_write(os.write(descriptor, data))
        _alerts[0] = time.perf_counter_ns()

    logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign,assignment]


def announce_records(words: Control) -> None:
    """So that the learner has a step's records by the time it has the batch."""
    global _alerts
    _alerts = words.alerts.data
