"""An env's log records, on their way from a worker to the learner's handlers."""

import logging
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import msgpack

from envloom.shared.text import clip

MAX_RECORD = 1 << 16  # bytes, so that a record is one datagram
_MAX_TEXT = MAX_RECORD // 16
_STANDARD = frozenset(vars(logging.makeLogRecord({})))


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
    def plain(x: object) -> object:
        return x.tolist() if hasattr(x, "tolist") else repr(x)

    return msgpack.packb(value, default=plain, unicode_errors="surrogatepass")


def _table(pairs: list[tuple[object, object]]) -> dict[object, object]:
    """A key that was a tuple arrives as a list."""
    return {key if isinstance(key, Hashable) else repr(key): value for key, value in pairs}


def deliver(data: bytes) -> None:
    """Give a record to this process's handlers, but for those whose twins have had it."""
    fields, handled_by = msgpack.unpackb(
        data, unicode_errors="surrogatepass", strict_map_key=False, object_pairs_hook=_table
    )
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
