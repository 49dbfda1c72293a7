"""Keeping users' text harmless: bounded in size, and inert in a terminal."""

import re

# C0 and C1 controls but tab and newline, bidirectional overrides, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Replace control characters with their escapes; tabs and newlines stay."""
    return _UNPRINTABLE.sub(lambda found: ascii(found.group())[1:-1], text)


def one_line(text: str, limit: int = 200) -> str:
    """``text`` as one short printable line, for a table cell or a log record."""
    return printable(" ".join(clip(text, limit).split()))


def clip(text: str, limit: int) -> str:
    """Cut the middle out of a long text: a traceback matters at both ends."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [{len(text) - 2 * half:,} characters cut] {text[-half:]}"
