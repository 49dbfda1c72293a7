"""The requests that brought an async env to where it is, kept for the report of a fault."""

from __future__ import annotations

import copy

import msgspec

from envloom.shared.faults.episode import Episode, RecordedCall

DEFAULT_SIZE = 100_000
MAX_EPISODE_BYTES = 64 << 20
MAX_EARLIER_BYTES = 1 << 20  # of the episodes before, which may have left something in the env
_OVERHEAD = 48  # of a request in Python's memory


class Journal:
    """Each request stays the pickle that was sent, so a branch shares its source's."""

    def __init__(self, build: bytes, size: int | None) -> None:
        self._size = DEFAULT_SIZE if size is None else size
        self._build = build
        self._earlier: list[bytes] = []  # up to and with the episode's reset
        self._steps: list[bytes] = []
        self._calls: list[RecordedCall] = []
        self._bytes = self._earlier_bytes = 0
        self._is_whole = True

    def copy(self) -> Journal:
        twin = copy.copy(self)
        vars(twin).update({k: x.copy() for k, x in vars(self).items() if isinstance(x, list)})
        return twin

    def add_reset(self, request: bytes) -> None:
        self._earlier_bytes += self._bytes
        if self._is_whole and self._earlier_bytes <= MAX_EARLIER_BYTES:
            self._earlier += in_order(self._steps, self._calls)
        else:
            self._earlier, self._earlier_bytes = [], 0
        self._earlier.append(request)
        self._steps, self._calls, self._is_whole = [], [], True
        self._bytes = len(request) + _OVERHEAD

    def add_step(self, request: bytes) -> None:
        self._steps.append(request)
        self._bytes += len(request) + _OVERHEAD
        if self._bytes > MAX_EPISODE_BYTES or len(self._steps) > self._size:
            self._give_up()

    def add_call(self, name: str, request: bytes) -> None:
        self._calls.append(RecordedCall(0, len(self._steps), "call", name, request, False))
        self._bytes += len(request) + _OVERHEAD
        if self._bytes > MAX_EPISODE_BYTES:
            self._give_up()

    def _give_up(self) -> None:
        self._steps, self._calls, self._is_whole = [], [], False

    def episode(self) -> tuple[Episode | None, str | None]:
        """Returns a report's episode, or else why there is none."""
        if not (self._is_whole and self._size):
            most = f"journal_size={self._size} steps, or {MAX_EPISODE_BYTES:,} bytes"
            return None, f"the episode was longer than the journal ({most})"
        anchor = msgspec.msgpack.encode([self._build, *self._earlier])
        return Episode(anchor, len(self._steps), [self._steps[:]], [], self._calls[:]), None


def in_order(steps: list[bytes], calls: list[RecordedCall]) -> list[bytes]:
    requests = steps[:]
    for call in reversed(calls):
        requests.insert(call.step, call.payload)
    return requests
