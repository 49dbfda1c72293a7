"""Control messages: size-limited msgpack maps on a Unix socket, with descriptors attached."""

import array
import contextlib
import os
import select
import socket
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from envloom.shared import limits, system
from envloom.shared.errors import Refused, SpecMismatch
from envloom.shared.memory.buffers import PROTOCOL_VERSION
from envloom.shared.protocol.messages import Message

MAX_REQUEST = 1 << 16  # what a server takes from a client
MAX_MESSAGE_BYTES = (1 << 32) - 1  # what any process takes from the server's own
_DESCRIPTORS_PER_SEND = 200  # the kernel's limit is 253

_KINDS = {kind.__struct_config__.tag: kind for kind in Message.__subclasses__()}
_ENCODER = msgspec.msgpack.Encoder(enc_hook=os.fspath)
_DECODER = msgspec.msgpack.Decoder(ext_hook=lambda _, text: str(text, "utf-8", "surrogatepass"))


class _Text:
    """This is a string that may have lone surrogates, which MessagePack's own cannot hold."""

    def __init__(self, text: str) -> None:
        self.extension = msgspec.msgpack.Ext(0, text.encode(errors="surrogatepass"))


def pack(value: object) -> bytes:
    try:
        return _ENCODER.encode(value)
    except UnicodeEncodeError:  # of an undecodable path, say
        plain = msgspec.to_builtins(value, builtin_types=[bytes], enc_hook=os.fspath)
        return msgspec.msgpack.encode(_with_texts(plain), enc_hook=lambda text: text.extension)


def _with_texts(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(map(_with_texts, value.items()))
    if isinstance(value, (list, tuple)):
        return list(map(_with_texts, value))
    return _Text(value) if isinstance(value, str) and not value.isascii() else value


def unpack(data: bytes | bytearray) -> Any:
    return _DECODER.decode(data)


def _message(body: bytearray) -> Message:
    try:
        plain = unpack(body)
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        plain = None
    if not isinstance(plain, dict) or not isinstance(kind := plain.get("type"), str):
        raise Refused("expected a msgpack map with a 'type' but received something else")
    if kind == "hello" and plain.get("protocol") != PROTOCOL_VERSION:
        raise SpecMismatch(
            f"the server speaks protocol version {PROTOCOL_VERSION} and the client "
            f"{plain.get('protocol')!r:.40}. Run the same release of envloom on both sides."
        )
    if kind not in _KINDS:
        raise Refused(f"unknown request {kind!r:.40}")
    try:
        return msgspec.convert(plain, _KINDS[kind], dec_hook=lambda _, path: Path(path))
    except (msgspec.ValidationError, TypeError) as error:
        raise Refused(f"a malformed {kind!r} message: {error!s:.200}") from None


def prepare_to_receive(*kinds: type[Message]) -> None:
    """Have msgspec study these now, so that each of this process's forks need not."""
    for kind in kinds:
        msgspec.msgpack.Decoder(kind)


class Channel:
    """One end of a connection. On a non-blocking socket, ``send`` queues what does not fit."""

    def __init__(self, connection: socket.socket, limit: int = MAX_MESSAGE_BYTES) -> None:
        self.socket = connection
        self._limit = limit
        self._inbox = bytearray()
        self._descriptors: list[int] = []
        self._outbox: deque[tuple[memoryview, list[int]]] = deque()

    def fileno(self) -> int:
        return self.socket.fileno()

    @property
    def sending(self) -> bool:
        return bool(self._outbox)

    def send(self, message: Message) -> None:
        body, descriptors = pack(message), message.fds
        data = memoryview(len(body).to_bytes(4, "big") + body)
        for start in range(0, len(descriptors), _DESCRIPTORS_PER_SEND):
            copies = [os.dup(each) for each in descriptors[start : start + _DESCRIPTORS_PER_SEND]]
            self._outbox.append((data[:1], copies))
            data = data[1:]
        self._outbox.append((data, []))
        self.flush()

    def flush(self) -> None:
        """Send what is queued. A dead peer shows in the next ``fill``, not here."""
        while self._outbox:
            data, descriptors = self._outbox[0]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
            try:
                sent = self.socket.sendmsg([data], rights if descriptors else [], system.NO_SIGPIPE)
            except BlockingIOError:
                return
            except OSError:
                sent = len(data)
            self._outbox.popleft()
            _close_all(descriptors)
            if sent < len(data):
                self._outbox.appendleft((data[sent:], []))

    def fill(self) -> bool:
        """Read once; False if nothing was there. Raises EOFError when the peer has gone."""
        room = 0 if self._limit == MAX_REQUEST else _DESCRIPTORS_PER_SEND
        try:
            data, descriptors, flags, _ = socket.recv_fds(self.socket, 1 << 18, room)
        except BlockingIOError:
            return False
        except ConnectionError:
            raise EOFError from None
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        are_many = len(descriptors) == _DESCRIPTORS_PER_SEND
        self._descriptors += map(limits.moved_up, descriptors) if are_many else descriptors
        if room and flags & socket.MSG_CTRUNC:
            raise Refused("too many open files for this pool: raise `ulimit -n`")
        if not data:
            raise EOFError
        self._inbox += data
        return True

    def take(self) -> Message | None:
        """The next whole message that has been read, if there is one."""
        if len(self._inbox) < 4:
            return None
        size = int.from_bytes(self._inbox[:4], "big")
        if size > self._limit:
            raise Refused(
                f"expected a message of at most {self._limit:,} bytes but received {size:,}"
            )
        if len(self._inbox) < 4 + size:
            return None
        body = self._inbox[4 : 4 + size]
        del self._inbox[: 4 + size]
        message = _message(body)
        count = len(message.fds)
        message.fds, self._descriptors = self._descriptors[:count], self._descriptors[count:]
        return message

    def receive(self, timeout: float | None = None) -> Message:
        deadline = None if timeout is None else time.monotonic() + timeout
        while (message := self.take()) is None:
            if deadline is not None and not readable([self.fileno()], deadline - time.monotonic()):
                raise TimeoutError
            self.fill()
        return message

    def close(self) -> None:
        _close_all(self._descriptors)
        while self._outbox:
            _close_all(self._outbox.pop()[1])
        self.socket.close()


def readable(descriptors: Sequence[int], timeout: float | None) -> list[int]:
    """Wait for input. Unlike ``select``, this works for descriptors past 1,023."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return [fd for fd, _ in poller.poll(None if timeout is None else max(timeout, 0) * 1000)]


def _close_all(descriptors: list[int]) -> None:
    while descriptors:
        with contextlib.suppress(OSError):
            os.close(descriptors.pop())
