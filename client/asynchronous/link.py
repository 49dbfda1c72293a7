"""The learner's hold on one worker, from its fork until it has gone with all that it started."""

import asyncio
import contextlib
import socket
from collections.abc import Sequence

from envloom.client.asynchronous.server import Server
from envloom.shared import errors, limits, system
from envloom.shared.asynchronous.frames import HEADER, MAX_PICKLE, PACKET_BYTES
from envloom.shared.faults.panic import Cause
from envloom.shared.faults.status import Status
from envloom.shared.protocol import messages

Answer = asyncio.Future[bytes | bytearray | None]  # None if the worker has ended


def own_cause(message: str) -> Cause:
    return Cause(message, "", [message.partition(":")[0]])


class Link:
    def __init__(self, server: Server, worker: int, env_id: int) -> None:
        """The process comes from ``spawn``, or from a fork that is given ``theirs``."""
        try:
            self._socket, self.theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        except OSError as error:
            raise errors.StartError(f"no room for another env: {limits.describe(error)}") from None
        self._server, self._loop, self.worker = server, server.loop, worker
        self.process = next(server.numbers)
        self.is_open = True
        self.death: tuple[Status, Cause] | None = None
        self._commands = server.table.control.commands.data
        self._command, self._inbox, self._outbox = 0, bytearray(), memoryview(b"")
        self._answer: Answer | None = None
        self._spawning: asyncio.Future[messages.Message | None] | None = None
        self._ending: asyncio.Task[None] | None = None
        server.table.clear(worker, env_id)
        server.listeners[worker] = self._hear_of_death
        self._socket.setblocking(False)
        self.theirs.setblocking(True)
        self._loop.add_reader(self._socket.fileno(), self._read)

    async def spawn(self) -> None:
        with self.theirs:
            request = messages.Spawn(self.worker, id=self.process, fds=[self.theirs.fileno()])
            try:
                self._spawning = self._server.request(request)
            except OSError as error:
                text = f"no room for another env: {limits.describe(error)}"
                raise errors.StartError(text) from None
        if isinstance(answer := await asyncio.shield(self._spawning), messages.Error):
            raise answer.exception()

    def expect(self) -> tuple[int, Answer]:
        """Gives a command that has no request. Returns it, and the future of its reply."""
        answer = self._new_command()
        self._commands[self.worker] = self._command
        return self._command, answer

    def _new_command(self) -> Answer:
        self._command, answer = next(self._server.numbers), self._loop.create_future()
        if self.is_open:
            self._answer = answer
        else:
            answer.set_result(None)
        return answer

    def ask(self, request: bytes, descriptors: Sequence[int] = ()) -> Answer:
        answer, command = self._new_command(), self._command
        data = HEADER.pack(command, len(request)) + request
        try:
            if descriptors:
                sent = socket.send_fds(self._socket, [data], descriptors, _NO_SIGNAL)
            else:
                sent = self._socket.send(data[:PACKET_BYTES], _NO_SIGNAL)
        except OSError:
            self._hang_up()
            return answer
        if sent == len(data):
            self._commands[self.worker] = command  # from here on, the watchdog counts
        else:
            self._outbox = memoryview(data)[sent:]
            self._loop.add_writer(self._socket.fileno(), self._write)
        return answer

    def _write(self) -> None:
        try:
            while self._outbox:
                sent = self._socket.send(self._outbox[:PACKET_BYTES], _NO_SIGNAL)
                self._outbox = self._outbox[sent:]
        except BlockingIOError:
            return
        except OSError:
            return self._hang_up()
        self._outbox, self._commands[self.worker] = memoryview(b""), self._command
        self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> bool:
        """Returns whether there may be more."""
        try:
            data: bytes | bytearray = self._socket.recv(PACKET_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._hang_up()
            return False
        if self._inbox:
            self._inbox += data
            data = self._inbox
        command, size = HEADER.unpack_from(data) if len(data) >= HEADER.size else (0, 0)
        answer, missing = self._answer, HEADER.size + size - len(data)
        # A header is sent in one piece, so anything else was written by the env.
        if answer is None or command != self._command or size > 2 * MAX_PICKLE or missing < 0:
            self.death = Status.BAD_OUTPUT, own_cause("the env wrote to envloom's own socket")
            self._hang_up()
        elif missing:
            self._inbox = self._inbox or bytearray(data)
        else:
            self._answer = None
            if data is self._inbox:
                self._inbox = bytearray()
            if not answer.done():
                answer.set_result(data[HEADER.size :])
        return self.is_open

    def _hear_of_death(self, notice: messages.Ended | None) -> None:
        while self.is_open and self._read():  # it may have replied first
            pass
        if notice:
            self.death = self.death or (notice.code, notice.cause)
        self._hang_up()

    def _hang_up(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        self._socket.close()
        self.theirs.close()
        if self._answer and not self._answer.done():
            self._answer.set_result(None)
        self.end(closes=False)

    def end(self, *, closes: bool) -> asyncio.Future[None]:
        """Ends the process, and removes its folder. With ``closes``, an idle env is closed first.

        It goes on whether or not the result is awaited.
        """
        if self._ending is None:
            self._ending = self._loop.create_task(self._end(closes and self._answer is None))
        return asyncio.shield(self._ending)

    async def _end(self, closes: bool) -> None:
        if closes and self.is_open:
            _, exited = self.expect()
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
            await exited
        self._hang_up()
        if self._spawning:
            await self._spawning
        await self._server.request(messages.End(self.worker))
        del self._server.listeners[self.worker]
        if self._server.launch.recipe.workdir:
            await asyncio.to_thread(self._server.folders.remove_those_of, self.process)


_NO_SIGNAL = int(system.NO_SIGPIPE)
