"""The journal's record of ``set_attr`` and ``call``, which the coordinator keeps."""

from __future__ import annotations

from collections import Counter, defaultdict

from envloom.shared.faults.episode import RecordedCall

MAX_NOTES = 1024  # per env; past this, or MAX_NOTE_BYTES, only the settings are kept
MAX_NOTE_BYTES = 16 << 20
MAX_REPEATS = 256  # of one method's calls among the settings


class CallLog:
    def __init__(self) -> None:
        self._notes: defaultdict[int, list[RecordedCall]] = defaultdict(list)
        self._bytes: Counter[int] = Counter()
        self._pending: dict[int, tuple[int, list[tuple[int, RecordedCall]]]] = {}

    def propose(self, worker: int, command: int, notes: list[tuple[int, RecordedCall]]) -> None:
        """Hold a command's notes until it is known to have been published."""
        self.settle(worker, None)
        self._pending[worker] = command, notes

    def settle(self, worker: int, unpublished: int | None) -> None:
        command, notes = self._pending.pop(worker, (0, []))
        if command != unpublished:
            for env, note in notes:
                self._add(env, note)

    def of(self, env: int, episode: int) -> list[RecordedCall]:
        """The settings from before ``episode``, then all that was done in it."""
        notes = self._notes.get(env, [])
        earlier = _settings([note for note in notes if note.episode < episode])
        return earlier + [note for note in notes if note.episode >= episode]

    def _add(self, env: int, note: RecordedCall) -> None:
        notes = self._notes[env]
        full = len(notes) >= 2 * MAX_NOTES or self._bytes[env] > MAX_NOTE_BYTES
        if full or (notes and notes[-1].episode != note.episode):
            notes[:] = _settings(notes)[-MAX_NOTES:]
            self._bytes[env] = 0
        notes.append(note)
        self._bytes[env] += len(note.payload)


def _settings(notes: list[RecordedCall]) -> list[RecordedCall]:
    """The last value of each attribute, and the latest calls that were made for their effect."""
    seen: Counter[tuple[str, str]] = Counter()
    size: Counter[tuple[str, str]] = Counter()
    kept = []
    for note in reversed(notes):
        key = note.kind, note.name
        limit = MAX_REPEATS if note.kind == "call" else 1
        if note.persistent and seen[key] < limit and size[key] < MAX_NOTE_BYTES:
            seen[key] += 1
            size[key] += len(note.payload)
            kept.append(note)
    return kept[::-1]
