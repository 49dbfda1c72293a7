"""The event loop on which a worker runs an env's ``async def`` methods."""

import asyncio
import inspect
import os
import selectors
import socket
from typing import Any

from envloom.shared import system


class OwnLoop:
    """It is made when first needed, and lasts, since an env's locks and sessions belong to it."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self.descriptors: set[int] = set()  # the two ends of the socket that wakes it

    def finish(self, result: Any) -> Any:
        """Returns what a method returned, or if that is awaitable, what comes of it."""
        if not inspect.isawaitable(result):
            return result
        if self._loop is None:
            before = system.open_descriptors()
            # A fork would share the kernel's state of the usual selector, and poll has none.
            self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
            self.descriptors = system.open_descriptors() - before
            asyncio.set_event_loop(self._loop)
        return self._loop.run_until_complete(result)

    def part_from_source(self) -> None:
        """Gives a branch's loop a socket of its own."""
        if self.descriptors:
            for end, descriptor in zip(socket.socketpair(), self.descriptors, strict=True):
                with end:
                    end.setblocking(False)
                    os.dup2(end.fileno(), descriptor, inheritable=False)
