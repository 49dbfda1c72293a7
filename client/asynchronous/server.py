"""The learner's line to the coordinator of an async pool."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
from collections.abc import Callable

from envloom.client.core.connection import start_private
from envloom.shared import errors
from envloom.shared.asynchronous.folders import Folders
from envloom.shared.asynchronous.table import Table
from envloom.shared.protocol import log_records, messages
from envloom.shared.protocol.channel import PROTOCOL_VERSION, Channel
from envloom.shared.protocol.launch import ResolvedLaunch

_SPAWNS_AT_ONCE = 32  # each has a descriptor on its way, and the kernel limits those
_EXIT_SECONDS = 15.0


class Server:
    """Making one starts the server. ``table`` and ``folders`` come with ``started``."""

    table: Table
    folders: Folders

    def __init__(self, launch: ResolvedLaunch) -> None:
        self.loop = asyncio.get_running_loop()
        line, self._process = start_private(launch)
        line.setblocking(False)
        self.launch = dataclasses.replace(launch, owner=(os.getpid(), -1))
        self.pid = self._process.pid
        self.numbers = itertools.count(1)  # of requests, commands and processes
        self.spawns = asyncio.Semaphore(_SPAWNS_AT_ONCE)
        self.listeners: dict[int, Callable[[messages.Ended | None], None]] = {}  # by worker
        self.gone: errors.EnvloomError | None = None
        self.started: asyncio.Future[None] = self.loop.create_future()  # or has failed to
        self._has_gone: asyncio.Future[None] = self.loop.create_future()
        self._channel = Channel(line)
        self._answers: dict[int, asyncio.Future[messages.Message | None]] = {}
        self.loop.add_reader(self._channel.fileno(), self._read)
        self.tell(messages.Hello(PROTOCOL_VERSION, "learner"))

    def require_alive(self) -> None:
        if self.gone:
            raise type(self.gone)(*self.gone.args)

    def request(self, message: messages.Message) -> asyncio.Future[messages.Message | None]:
        """The future has the answer, or None if the server has gone."""
        answer = self.loop.create_future()
        if self.gone:
            answer.set_result(None)
        else:
            message.id = message.id or next(self.numbers)
            self.tell(message)
            self._answers[message.id] = answer
        return answer

    def tell(self, message: messages.Message) -> None:
        if not self.gone:
            self._channel.send(message)
            if self._channel.sending:
                self.loop.add_writer(self._channel.fileno(), self._flush)

    def _flush(self) -> None:
        self._channel.flush()
        if not self._channel.sending:
            self.loop.remove_writer(self._channel.fileno())

    def _read(self) -> None:
        try:
            self._channel.fill()
            while not self.gone and (message := self._channel.take()):
                self._hear(message)
        except EOFError:
            self._lose(errors.ServerGone("the server has died"))
        except errors.Refused as error:
            self._lose(error)

    def _hear(self, message: messages.Message) -> None:
        match message:
            case messages.Message(id=int(number)):
                if not (answer := self._answers.pop(number)).done():
                    answer.set_result(message)
            case messages.Ended(worker) if worker in self.listeners:
                self.listeners[worker](message)
            case messages.Logged(records):
                for record in records:
                    self.loop.call_soon(log_records.deliver, record)  # a handler may raise
            case messages.Welcome(folder=folder):
                self.table, self.folders = Table(self.launch, message.fds), Folders(folder)
                for descriptor in message.fds:
                    os.close(descriptor)
                self.started.set_result(None)
            case messages.Error():
                self._lose(message.exception())

    def _lose(self, reason: errors.EnvloomError) -> None:
        self.gone = reason
        self.loop.remove_reader(self._channel.fileno())
        self.loop.remove_writer(self._channel.fileno())
        self._channel.close()
        awaited: list[asyncio.Future] = [self.started, self._has_gone, *self._answers.values()]
        for future in awaited:
            if not future.done():
                future.set_result(None)
        for listener in list(self.listeners.values()):
            listener(None)

    async def stop(self) -> None:
        """Returns once the server's processes and files are gone."""
        self.tell(messages.Stop())
        patience = self.launch.options.close_timeout
        await asyncio.wait([self._has_gone], timeout=patience and patience + _EXIT_SECONDS)
        if not self.gone:
            self._lose(errors.ServerGone("the server did not stop, and was killed"))
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()  # its last words come after it has cleaned up
        self._process.wait()
