"""Passing the envs' log records on to the learner, so that no env waits until that one reads."""

import contextlib
import logging
import select
import socket

from envloom.shared.protocol import log_records
from envloom.shared.protocol.channel import Channel
from envloom.shared.protocol.messages import Logged, Message

logger = logging.getLogger("envloom.server")

MAX_WAITING_BYTES = 256 << 20
_PER_TURN = 4096  # more than the socket holds, and an end to an env that logs without pause


class RecordRelay:
    def __init__(self, source: socket.socket, learner: Channel | None) -> None:
        source.setblocking(False)
        self._source, self._learner = source, learner
        self._waiting = 0  # bytes, since the learner had last read everything

    def tell(self, message: Message) -> None:
        """Sends the learner a message, after all that has been logged before it."""
        self.relay()
        if self._learner:
            self._learner.send(message)

    def relay(self) -> None:
        records: list[bytes] = []
        with contextlib.suppress(BlockingIOError):
            while len(records) < _PER_TURN:
                records.append(self._source.recv(log_records.MAX_RECORD))
        if not (records and self._learner and self._learner.fileno() >= 0):
            return
        if not self._learner.sending:
            self._waiting = 0
        if self._waiting <= MAX_WAITING_BYTES:
            self._waiting += sum(map(len, records))
            self._learner.send(Logged(records))
            if self._waiting > MAX_WAITING_BYTES:
                logger.error("the envs' log records are dropped until the learner's next call")

    def finish(self, seconds: float) -> None:
        """Wait for the learner to read the rest."""
        if self._learner and self._learner.sending:
            poller = select.poll()
            poller.register(self._learner, select.POLLOUT)
            while self._learner.sending and poller.poll(seconds * 1000):
                self._learner.flush()
