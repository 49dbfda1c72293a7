"""In an inline pool, the learner's signal handlers wait for the end of a command.

So Ctrl-C leaves whole rows, as it does with workers, and a handler of SIGTERM can save the pool.
"""

# `signal` wraps these in conversions to enums, which would take a sixth of a small step.
import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from envloom.shared.protocol.launch import JOB_SIGNALS

_INTERRUPT = int(signal.SIGINT)
_WARNINGS = [int(number) for number in (signal.SIGTERM, *JOB_SIGNALS)]


class HeldSignals:
    """This holds the handlers within a ``with`` block. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.interrupts = 0  # that have come within the block
        self._depth = 0
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._came: dict[int, FrameType | None] = {}

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number != _INTERRUPT:
            if self._depth:
                self._came[number] = frame
            else:
                self._handlers[number](number, frame)
            return
        self.interrupts += bool(self._depth)
        if self.interrupts > 1 or not self._depth:  # pdb may have put this handler back later
            raise KeyboardInterrupt

    def __enter__(self) -> None:
        if threading.get_ident() != threading.main_thread().ident:
            return
        if not self._depth:
            for number in _WARNINGS:
                if callable(handler := _signal.getsignal(number)) and handler is not self:
                    self._handlers[number] = handler
                    _signal.signal(number, self)
            if _signal.getsignal(_INTERRUPT) is signal.default_int_handler:
                self._handlers[_INTERRUPT] = signal.default_int_handler
                _signal.signal(_INTERRUPT, self)
        self._depth += 1

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if threading.get_ident() != threading.main_thread().ident:
            return
        if self._depth > 1:
            self._depth -= 1
            return
        interrupts, self.interrupts, self._depth = self.interrupts, 0, 0
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) is self:
                _signal.signal(number, handler)
        while self._came:
            number = next(iter(self._came))
            self._handlers[number](number, self._came.pop(number))
        if interrupts and kind is None:
            raise KeyboardInterrupt


held_signals = HeldSignals()
