"""The coordinator's one wait, for input and for timers. Silent workers cost it nothing."""

import sched
import selectors
import socket
from collections.abc import Callable, Iterator

from envloom.shared.protocol.channel import MAX_MESSAGE_BYTES, MAX_REQUEST, Channel
from envloom.shared.protocol.messages import Message

Handler = Callable[[], object]


class Events:
    def __init__(self) -> None:
        self.selector, self._timers = selectors.DefaultSelector(), sched.scheduler()

    def on_input(self, source: int | socket.socket | Channel, handler: Handler) -> None:
        self.selector.register(source, selectors.EVENT_READ, handler)

    def after(self, seconds: float, handler: Handler) -> None:
        self._timers.enter(seconds, 0, handler)

    def run_until(self, finished: Callable[[], bool]) -> None:
        timeout: float | None = 0
        while not finished():
            for key, _ in self.selector.select(timeout):
                key.data()
            timeout = self._timers.run(blocking=False)


class Link(Channel):
    """This channel never blocks. Its handler is called when there may be something to read."""

    def __init__(
        self, events: Events, connection: socket.socket, handler: Handler, *, trusted: bool = True
    ) -> None:
        connection.setblocking(False)
        super().__init__(connection, MAX_MESSAGE_BYTES if trusted else MAX_REQUEST)
        self._selector, self._handler, self._trusted = events.selector, handler, trusted
        self.is_open = True
        events.on_input(self, handler)

    @property
    def _may_read(self) -> bool:
        """A client that does not read its answers is not read from, so they cannot pile up."""
        return self.is_open and (self._trusted or not self.sending)

    def flush(self) -> None:
        super().flush()
        if self.is_open:
            wanted = selectors.EVENT_READ * self._may_read | selectors.EVENT_WRITE * self.sending
            self._selector.modify(self, wanted, self._handler)

    def arrived(self) -> Iterator[Message]:
        """Yields the messages that have come. If the peer has gone, it closes the link."""
        self.flush()
        try:
            more = True
            while more:  # only once for a client, which might never pause
                more = self._may_read and self.fill() and self._trusted
                while self._may_read and (message := self.take()):
                    yield message
        except EOFError:
            self.close()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._selector.unregister(self)
            super().close()
