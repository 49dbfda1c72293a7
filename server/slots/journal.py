"""One shard's journal in shared memory, where it outlives the worker.

Each step of the shard adds an entry to a ring: every env's action, and a digest of the
observation that it answered. A running env steps whenever its shard does, so its episode is the
last ``episode_length`` entries. Each env also has two anchors. A reset writes the one that the
committed rows do not point to, so that publishing a command commits the journal with the rows.
"""

from collections.abc import Callable
from typing import TypedDict

import numpy as np

from envloom.server.slots.generators import full_anchor
from envloom.server.slots.rows import Rows
from envloom.shared.faults.episode import DIGEST_PERIOD, Episode, RecordedCall, digest_weights
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.fields import Phase, Total, Values
from envloom.shared.memory.mailbox import Mailboxes

Dot = Callable[..., np.ndarray]
_PROGRESS = (
    "episode_index",
    "episode_seed",
    "decision_id",
    "episode_return",
    "episode_length",
    "phase",
)


class History(TypedDict):
    """All that brings a batched shard to some rows. Reports store it, so its keys are a format."""

    anchors: list[bytes]
    steps: list[int]  # each env's are the last of `actions`; a vector env counts as one env
    actions: list[np.ndarray]
    book: dict[str, np.ndarray]  # the rows' own numbers


class NotJournalled(Exception):
    """The journal does not reach back to the start of the episode. The message says why."""


class Journal:
    def __init__(self, buffers: Buffers, worker: int) -> None:
        layout = buffers.layout
        self.size = layout.journal_size
        self.entries = self.size + 1
        self._envs = len(layout.shards[worker])
        self._is_vector = layout.spec.autoreset is not None
        self.actions: list[Values] = []
        self._digests: list[tuple[int, np.ndarray, np.ndarray]] = []
        if not self.size:
            return
        name = f"journal.{worker}"
        self.anchors: Mailboxes = buffers[f"{name}/anchors"]
        leaves = range(len(layout.spec.action_leaves))
        self.actions = [buffers[f"{name}/actions.{k}"] for k in leaves]
        for k, leaf in enumerate(layout.spec.obs_leaves):
            if not leaf.opaque:
                ring = buffers[f"{name}/digests.{k}"]
                words = buffers[f"0/obs.{k}"][0].nbytes // ring.itemsize
                self._digests.append((k, ring, digest_weights(words, ring.dtype)))

    def recording(
        self, actions: list[Values], obs: list[Values]
    ) -> tuple[list[tuple[Values, Values]], list[tuple[Dot, np.ndarray, np.ndarray]]]:
        """How to write an entry: ``ring[entry] = column`` for each of the first list, and
        ``dot(weights, ring[entry])`` for each of the second.
        """
        rings = [_MailboxRing(x) if isinstance(x, Mailboxes) else x for x in self.actions]
        copies = list(zip(rings, actions, strict=False))  # none if the journal is off
        dots = []
        for (k, ring, weights), (dot, _) in zip(self._digests, self.digesters(obs), strict=True):
            if ring.ndim == 3:
                copies.append((ring, _words(obs[k], ring, weights)))
            else:
                dots.append((dot, weights, ring))
        return copies, dots

    def digesters(self, obs: list[Values]) -> list[tuple[Dot, np.ndarray]]:
        """For each array leaf: ``dot(weights)`` gives the digests of its rows."""
        found = []
        for k, ring, weights in self._digests:
            words = _words(obs[k], ring, weights)
            large = len(weights) >= 8 * DIGEST_PERIOD
            found.append((_folded_dot(words) if large else words.dot, weights))
        return found

    def anchor_of(self, rows: Rows, i: int) -> bytes:
        if not self.size:
            raise NotJournalled("the journal is off (journal_size=0)")
        anchor = self.anchors[2 * i + rows.anchor_side[i]]
        if not anchor:
            raise NotJournalled("the env's state before its reset could not be recorded")
        return full_anchor(anchor)

    def episode(
        self, rows: Rows, i: int, calls: list[RecordedCall], *, in_flight: bool = False
    ) -> Episode:
        """Env ``i``'s episode up to the committed ``rows``, or with the step after them too."""
        return self.stretch(
            rows, self.anchor_of(rows, i), rows.steps_into_episode(i), i, calls, in_flight
        )

    def history(self, rows: Rows) -> History:
        if self._is_vector:
            anchors = [self.anchor_of(rows, 0)]
            steps = [int(rows.totals[Total.STEPS] - rows.totals[Total.ANCHORED_AT])]
        else:
            playing = [phase <= Phase.FRESH for phase in rows.phase]
            anchors = [self.anchor_of(rows, i) for i in range(self._envs) if playing[i]]
            steps = [rows.steps_into_episode(i) * playing[i] for i in range(self._envs)]
        return {
            "anchors": anchors,
            "steps": steps,
            "actions": self.stretch(rows, b"", max(steps), slice(None), [], False).actions,
            "book": {name: rows.fields[name].copy() for name in _PROGRESS},
        }

    def stretch(
        self,
        rows: Rows,
        anchor: bytes,
        steps: int,
        envs: int | slice,
        calls: list[RecordedCall],
        in_flight: bool,
    ) -> Episode:
        if steps > self.size:
            raise NotJournalled(
                f"the episode was longer than the journal ({steps:,} steps; "
                f"journal_size={self.size})"
            )
        now = int(rows.totals[Total.STEPS])
        entries = np.arange(now - steps, now + in_flight) % self.entries
        actions = [
            [ring[int(entry) * self._envs + envs] for entry in entries]
            if isinstance(ring, Mailboxes) and isinstance(envs, int)
            else ring[entries, envs]
            for ring in self.actions
        ]
        digests = [
            ring[entries, envs] if ring.ndim == 2 else ring[entries, envs].dot(weights)
            for _, ring, weights in self._digests
        ]
        return Episode(anchor, len(entries), actions, digests, calls)


class _MailboxRing:
    def __init__(self, cells: Mailboxes) -> None:
        self._cells = cells

    def __setitem__(self, entry: int, column: Mailboxes) -> None:
        for i, data in enumerate(column):
            self._cells[entry * len(column) + i] = data


def _words(column: np.ndarray, ring: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return column.reshape(-1).view(ring.dtype).reshape(len(column), len(weights))[: ring.shape[1]]


def _folded_dot(words: np.ndarray) -> Dot:
    """``words.dot`` for weights that repeat. Adding is several times quicker than multiplying."""
    whole = words.shape[1] // DIGEST_PERIOD * DIGEST_PERIOD
    body, tail = words[:, :whole].reshape(len(words), -1, DIGEST_PERIOD), words[:, whole:]

    def dot(weights: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        folded = np.add.reduce(body, axis=1, dtype=words.dtype)
        folded[:, : tail.shape[1]] += tail
        return folded.dot(weights[:DIGEST_PERIOD], out)

    return dot
