"""Holds a worker to ``memory_cap``. It looks after each call of an env, so that one is blamed.

A worker that has passed the cap ends, since only that frees whatever holds the memory.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

from envloom.server import exiting
from envloom.server.tracebacks import format_exception
from envloom.shared.system.memory_cap import MemoryCap

_cap: MemoryCap | None = None
_tell: Callable[[str], None]


def begin(cap: int | str | None, tell: Callable[[str], None]) -> None:
    """``tell`` gets the traceback, if there is one, just before this process ends."""
    global _cap, _tell
    if cap:  # its children's peaks do not count, since rehearsals are among them
        _cap, _tell = MemoryCap(int(cap), counts_children=False), tell


def forget_peak() -> None:
    """What recovering took is no env's doing."""
    if _cap:
        _cap.forget_peak()


def check(error: BaseException | None = None) -> None:
    """Ends this process if it has passed the cap, or if ``error`` says that it would have."""
    if _cap and _cap.was_passed(error):
        try:
            _cap.lift()
            _tell(format_exception(error) if error else "")
            exiting.flush([])
        finally:
            os._exit(1)


def checked(call: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the call with a ``check`` after it. With no cap, that is the call itself."""
    return functools.partial(_call_and_check, call) if _cap else call


def _call_and_check(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        result = call(*args, **kwargs)
    except BaseException as error:
        check(error)
        raise
    check()
    return result
