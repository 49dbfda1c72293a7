"""The server's log, on standard error."""

import json
import logging
from datetime import datetime, timezone

from envloom.shared.faults.panic import panic_to_plain
from envloom.shared.text import printable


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
