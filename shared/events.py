"""What happened inside an env: its log of events, and what each seat may see of them."""

import struct
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from envloom.shared.fingerprints import hash_bytes

Payload = str | bytes | np.ndarray

MAX_NAME_BYTES = 256
MAX_EVENT_BYTES = 16 * 2**20
MAX_EVENTS = 65_536
MAX_SEAT = 127  # a batch's ``actor`` is an int8

# Long doubles are left out: their padding bytes would make fingerprints unstable.
_NUMERIC_CODES = "?bBhHiIlLqQefdFD"


@dataclass(frozen=True, eq=False)
class Event:
    """One thing that happened in an env. Events are equal when their contents are.

    Attributes:
        name: What kind of thing it was.
        type_id: The low 32 bits of ``hash_bytes`` of the name: the same in every process.
        payloads: Strings, bytes and arrays, in the order given.
        viewer: The only seat that may see it, or ``None`` if it is public.
    """

    name: str
    type_id: int
    payloads: tuple[Payload, ...] = ()
    viewer: int | None = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Event):
            return NotImplemented
        return list(_canonical(self)) == list(_canonical(other))

    def __hash__(self) -> int:
        return hash(tuple(_canonical(self)))


class EventLog:
    """The events of one env, in order. A pool reads it from the env's ``events`` attribute.

    A log that nobody clears keeps its latest 65,536 events, and counts the rest in ``dropped``.

    >>> log = EventLog()
    >>> log.add("deal", "queen", viewer=1)
    >>> [(event.name, event.payloads) for event in log.export()]
    [('deal', ('queen',))]
    """

    def __init__(self) -> None:
        self._events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self._added = 0

    def add(self, name: str, *payloads: Payload, viewer: int | None = None) -> None:
        """Append an event, with a copy of each payload. A refused event adds nothing.

        Args:
            name: The kind of event, in at most 256 bytes of UTF-8.
            payloads: Strings, bytes or numeric arrays of any shape, at most 16 MiB in all.
            viewer: The only seat, 0 to 127, that may see it. ``None`` makes it public.

        Raises:
            TypeError, ValueError: An argument is of another type, or is past its limit.
        """
        if not isinstance(name, str):
            raise TypeError(f"expected a str as the event's name but received {_kind(name)}")
        name, type_id = _intern(name)
        if viewer is not None:
            viewer = _seat(viewer)
        size = sum(map(_payload_size, payloads))
        if size > MAX_EVENT_BYTES:
            expected = f"at most {MAX_EVENT_BYTES:,} bytes of payloads"
            raise ValueError(f"expected {expected} but received {size:,}")
        self._events.append(Event(name, type_id, tuple(map(_copy, payloads)), viewer))
        self._added += 1

    def export(self) -> list[Event]:
        """The events since the last ``clear``, oldest first. They stay in the log."""
        return list(self._events)

    def clear(self) -> None:
        """Forget the events. Names keep their type ids."""
        self._events.clear()
        self._added = 0

    @property
    def dropped(self) -> int:
        """How many events the full log has let go since the last ``clear``."""
        return self._added - len(self._events)

    def __len__(self) -> int:
        return len(self._events)


def seen_by(events: Iterable[Event], seat: int) -> list[Event]:
    """``events`` with those private to another seat redacted. A negative seat sees as seat 0."""
    seat = max(seat, 0)
    return [event if event.viewer in (None, seat) else REDACTED for event in events]


def events_fingerprint(events: Iterable[Event]) -> int:
    """Hash the events' order, names, viewers and payloads, alike in every process."""
    pieces = (piece for event in events for piece in _canonical(event))
    # Each piece carries its length, so that moving a boundary changes the hash.
    return hash_bytes(b"".join(struct.pack("<Q", len(piece)) + piece for piece in pieces))


def _canonical(event: Event) -> Iterator[bytes]:
    viewer = -1 if event.viewer is None else event.viewer
    yield struct.pack("<IiI", event.type_id, viewer, len(event.payloads))
    yield _utf8(event.name)
    for payload in event.payloads:
        if isinstance(payload, str):
            yield from (b"str", _utf8(payload))
        elif isinstance(payload, bytes):
            yield from (b"bytes", payload)
        else:
            dtype = payload.dtype.newbyteorder("<")
            yield dtype.str.encode() + struct.pack(f"<{payload.ndim}Q", *payload.shape)
            yield payload.astype(dtype, copy=False).tobytes()


@lru_cache(maxsize=4096)
def _intern(name: str) -> tuple[str, int]:
    encoded = name.encode()
    if len(encoded) > MAX_NAME_BYTES:
        expected = f"an event name of at most {MAX_NAME_BYTES} bytes"
        raise ValueError(f"expected {expected} but received {len(encoded):,}")
    return encoded.decode(), hash_bytes(encoded) & 0xFFFF_FFFF


def _seat(viewer: object) -> int:
    if isinstance(viewer, bool) or not isinstance(viewer, int | np.integer):
        raise TypeError(f"expected a seat number or None as viewer but received {_kind(viewer)}")
    if not 0 <= viewer <= MAX_SEAT:
        raise ValueError(f"expected a viewer from 0 to {MAX_SEAT} but received {viewer}")
    return int(viewer)


def _payload_size(payload: object) -> int:
    if isinstance(payload, str):
        return len(_utf8(payload))
    if isinstance(payload, bytes):
        return len(payload)
    if isinstance(payload, np.ndarray) and payload.dtype.char in _NUMERIC_CODES:
        return payload.nbytes
    expected = "a payload that is a str, bytes or a numeric array (uint8, float64, ...)"
    raise TypeError(f"expected {expected} but received {_kind(payload)}")


def _copy(payload: Payload) -> Payload:
    # Subclasses become plain values: the learner may not be able to import an env's own types.
    if isinstance(payload, str):
        return str.__str__(payload)
    if isinstance(payload, bytes):
        return bytes(payload)
    array = np.array(payload, order="C")
    array.flags.writeable = False
    return array


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _kind(value: object) -> str:
    return f"an array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__


REDACTED = Event(*_intern("redacted"))
