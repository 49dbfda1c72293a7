"""An env's log records, on their way from a worker to the learner's handlers."""

import logging
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from envloom.shared.text import clip

MAX_RECORD = 1 << 16  # bytes, so that a record is one datagram
_MAX_TEXT = MAX_RECORD // 16
_STANDARD = frozenset(vars(logging.makeLogRecord({})))
_SCALARS: Any = (str, str.__str__), (int, int), (float, float), ((bytes, bytearray), bytes)


class LogSettings(NamedTuple):
    """What of the learner's logging decides which records an env makes."""

    levels: dict[str, int]
    disabled_up_to: int
    root_has_handlers: bool

    @classmethod
    def here(cls) -> "LogSettings":
        levels = {logger.name: logger.level for logger in all_loggers() if logger.level}
        levels["root"] = logging.root.level
        return cls(levels, logging.root.manager.disable, bool(logging.root.handlers))

    def apply(self) -> None:
        for name, level in self.levels.items():
            if not is_own(name):
                logging.getLogger(name).setLevel(level)
        logging.disable(self.disabled_up_to)
        if self.root_has_handlers:  # or else `logging.info` would add one that prints
            logging.root.addHandler(logging.NullHandler())


def is_own(logger_name: str) -> bool:
    return logger_name.partition(".")[0] == "envloom"


def all_loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(x for x in named if isinstance(x, logging.Logger))]


def handlers_of(first: logging.Logger) -> Iterator[tuple[str, logging.Handler]]:
    """Each with a label. A module that both sides import adds handlers with the same labels."""
    logger: logging.Logger | None = first
    while logger:
        for handler in logger.handlers:
            target = getattr(handler, "baseFilename", "")
            yield f"{logger.name} {type(handler).__qualname__} {target}", handler
        logger = logger.parent if logger.propagate else None


def encode(record: logging.LogRecord, handled_by: list[str]) -> bytes:
    """Its arguments and exception go as text, since the learner may lack their classes."""
    fields = {**vars(record), "msg": record.getMessage(), "args": None, "exc_info": None}
    fields.pop("message", None)
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    data = _pack([fields, handled_by])
    if len(data) > MAX_RECORD:
        short = {
            name: clip(x, _MAX_TEXT) if isinstance(x, str) else x
            for name, x in fields.items()
            if name in _STANDARD
        }
        data = _pack([short, handled_by])
    return data


def _pack(value: object) -> bytes:
    return pickle.dumps(_plain(value), 5)


def _plain(value: Any) -> Any:
    """Returns it in built-in types alone."""
    if value is None or isinstance(value, bool):
        return value
    for kind, convert in _SCALARS:
        if isinstance(value, kind):
            return convert(value)
    if isinstance(value, dict):
        return dict(map(_plain, value.items()))
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return _plain(value.tolist()) if hasattr(value, "tolist") else repr(value)


def deliver(data: bytes) -> None:
    """Give a record to this process's handlers, but for those whose twins have had it."""
    fields, handled_by = pickle.loads(data)
    record = logging.makeLogRecord(fields)
    logger = logging.getLogger(record.name)
    if logger.disabled or not logger.filter(record):
        return
    handlers = list(handlers_of(logger))
    if not (handlers or handled_by) and logging.lastResort:
        handlers = [("", logging.lastResort)]
    for label, handler in handlers:
        if label not in handled_by and record.levelno >= handler.level:
            handler.handle(record)
