"""A shard's journal is in shared memory, where it outlives the worker.

Each step of the shard adds an entry to a ring: every env's action, and the phase, reward and
observation's digest of the row that it answered. An env that is held does not move on in the ring.
Each env also has two anchors, which name one of its two origins. A reset writes those that the
committed rows do not point to, so that publishing a command commits the journal with the rows.

A long pickled action, such as a text, spills into pages of its own. Each env has a budget for
those, past which its oldest are dropped. Captures and standbys are renewed before they need one.
"""

import functools
import mmap
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from envloom.server.slots.rows import Rows, bytes_of
from envloom.shared.faults.episode import NotRecorded, digest_weights
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.fields import Total, Values
from envloom.shared.memory.mailbox import Mailboxes
from envloom.shared.speedups import digest, record, share_out
from envloom.shared.state.recording import Recording, Stretch

_STEPS = int(Total.STEPS)
_SPILL_PER_STEP, _LEAST_SPILL = 2048, 1 << 20  # an env's budget, by `journal_size`
_TRIMS_PER_BUDGET = 8
Dot = Callable[..., np.ndarray]


class Origin(NamedTuple):
    """An origin is the recording from which the ring goes on: a capture, or a state that loaded."""

    step: int  # the env's own, from which the ring has its steps
    recording: Recording
    owes_a_fault: bool = False  # its next row has to show one
    crashed: bool | None = None  # whether a state that was loaded is to get a new core


class Journal:
    """This writes one shard's journal. ``recordings.py`` reads it back."""

    def __init__(self, buffers: Buffers, worker: int) -> None:
        layout = buffers.layout
        self.size, self.spare = layout.journal_size, layout.journal_spare
        self.entries = self.size + self.spare + 1
        self._budget = max(self.size * _SPILL_PER_STEP, _LEAST_SPILL)
        self.budgets_spent = 0.0  # by this object, and at most, for any one env
        self._next_trim = 0.0
        self.shown: list[tuple[str, np.ndarray]] = []  # the rings of what the envs showed
        self._envs = len(layout.shards[worker])
        self.actions: list[Values] = []
        self._digests: list[tuple[int, np.ndarray, np.ndarray]] = []
        if not self.size:
            return
        name = f"journal.{worker}"
        self.anchors: Mailboxes = buffers[f"{name}/anchors"]
        self._origins: Mailboxes = buffers[f"{name}/origins"]
        self.kept: Mailboxes = buffers[f"{name}/kept"]  # for `recovery/lost_envs.py`
        self.rewards, self.phases = buffers[f"{name}/rewards"], buffers[f"{name}/phase"]
        self.shown = [("rewards", self.rewards), ("phase", self.phases)]
        leaves = range(len(layout.spec.action_leaves))
        self.actions = [buffers[f"{name}/actions.{k}"] for k in leaves]
        for k, leaf in enumerate(layout.spec.obs_leaves):
            if not leaf.opaque:
                ring = buffers[f"{name}/digests.{k}"]
                words = buffers[f"0/obs.{k}"][0].nbytes // ring.itemsize
                self._digests.append((k, ring, digest_weights(words, ring.dtype)))
                self.shown.append(("obs", ring))

    def recorder(self, actions: list[Values], rows: Rows) -> Callable[[int], None]:
        """Returns what writes the entry of a step that takes these actions after these rows."""
        if not self.size:
            return functools.partial(record, [])
        width, slower = self.phases.shape[1], list[Callable[[int], object]]()
        copies = [(self.rewards, rows.rewards64[:width]), (self.phases, rows.phases[:width])]
        for ring, leaf in zip(self.actions, actions, strict=True):
            if not isinstance(ring, Mailboxes):
                copies.append((ring, leaf))
        if leaves := [leaf for leaf in actions if isinstance(leaf, Mailboxes)]:
            slower.append(functools.partial(self._record_pickles, leaves, rows))
        for k, ring, weights in self._digests:
            words = _words(rows.obs[k], ring, weights)
            if ring.ndim == 3:
                copies.append((ring, words))
            else:
                slower.append(functools.partial(_record_digests, ring, words, weights))
        pairs = [(bytes_of(ring), bytes_of(source)) for ring, source in copies if source.size]

        def record_all(entry: int) -> None:
            record(pairs, entry)
            for each in slower:
                each(entry)

        return record_all if slower else functools.partial(record, pairs)

    def _record_pickles(self, leaves: list[Mailboxes], rows: Rows, entry: int) -> None:
        if self.budgets_spent > self._next_trim:
            self._trim(rows)
        for ring, leaf in zip(self.pickle_rings, leaves, strict=True):
            for cell, data in enumerate(leaf, entry * len(leaf)):
                ring.discard(cell)
                ring[cell] = data
            if (longest := max(leaf.sizes)) > ring.inline:
                self.budgets_spent += _in_pages(longest) / self._budget

    def _trim(self, rows: Rows) -> None:
        """Drops what is past each env's budget, which its latest action does not count against."""
        self._next_trim = self.budgets_spent + 1 / _TRIMS_PER_BUDGET
        entries = (self._places(rows) - np.arange(2, self.entries)[:, None]) % self.entries
        cells = entries * self._envs + np.arange(self._envs)  # the newest first
        sizes = [np.asarray(ring.sizes)[cells].astype(np.int64) for ring in self.pickle_rings]
        pairs = zip(self.pickle_rings, sizes, strict=True)
        spilled = sum(_in_pages(size) * (size > ring.inline) for ring, size in pairs)
        for cell in cells[(np.cumsum(spilled, axis=0) > self._budget) & (spilled > 0)].tolist():
            for ring in self.pickle_rings:
                ring.discard(cell)

    def share_out(self, rows: Rows) -> None:
        """Moves the entry that was recorded past the ring's end to each env's own place."""
        share_out(self._array_rings, rows.held, int(rows.totals[_STEPS]))
        for ring in self.pickle_rings:
            for i, place in enumerate(self._places(rows).tolist()):
                ring.discard(place * self._envs + i)
                ring[place * self._envs + i] = ring[self.entries * self._envs + i]

    @functools.cached_property
    def _array_rings(self) -> list[np.ndarray]:
        rings = *self.actions, *(ring for _, ring in self.shown)
        return [x for x in rings if isinstance(x, np.ndarray) and x.size]

    @functools.cached_property
    def pickle_rings(self) -> list[Mailboxes]:
        return [x for x in self.actions if isinstance(x, Mailboxes)]

    def _places(self, rows: Rows) -> np.ndarray:
        return (int(rows.totals[Total.STEPS]) - rows.held) % self.entries

    def digesters(self, obs: list[Values]) -> list[tuple[Dot, np.ndarray]]:
        """Returns a pair for each array leaf, whose ``dot(weights)`` digests its rows."""
        return [(_words(obs[k], ring, weights).dot, weights) for k, ring, weights in self._digests]

    def copy_actions(self, rows: Rows, targets: list[Values]) -> None:
        """Copies out the actions of the step that followed these rows."""
        places = self._places(rows)
        for ring, target in zip(self.actions, targets, strict=True):
            if isinstance(ring, Mailboxes):
                for i, place in enumerate(places.tolist()):
                    target[i] = ring[place * self._envs + i]
            else:
                target[...] = ring[places, np.arange(self._envs)]

    def put_origin(self, before: Rows, out: Rows, i: int, origin: Origin) -> bytes:
        """Gives env ``i`` a new origin. Returns the byte by which an anchor names that."""
        name = bytes([self.anchors[2 * i + before.anchor_side[i]][:1] == b"\0"])
        self._origins[2 * i + name[0]] = pickle.dumps(origin, 5)
        self.put_anchor(before, out, i, name)
        return name

    def put_anchor(self, before: Rows, out: Rows, i: int, anchor: bytes) -> None:
        """Gives env ``i`` a new anchor. An empty one says that it has no origin."""
        out.anchor_side[i] = side = 1 - before.anchor_side[i]
        self.anchors[2 * i + side] = anchor

    def origin(self, rows: Rows, i: int) -> tuple[Origin | None, bytes]:
        """Returns env ``i``'s origin, and what its anchor says of its latest reset."""
        anchor = self.anchors[2 * i + rows.anchor_side[i]] if self.size else b""
        return pickle.loads(self._origins[2 * i + anchor[0]]) if anchor else None, anchor[1:]

    def stretch(self, entries: np.ndarray, envs: int | slice, *, digests: bool = True) -> Stretch:
        """Reads these entries, of one env or of all."""
        actions = [
            [ring[int(entry) * self._envs + envs] for entry in entries]
            if isinstance(ring, Mailboxes) and isinstance(envs, int)
            else ring[entries, envs]
            for ring in self.actions
        ]
        if any(isinstance(pickles, list) and b"" in pickles for pickles in actions):
            raise NotRecorded(
                f"its actions took more than the journal's {self._budget:,} bytes for an env: "
                "raise journal_size"
            )
        found = [
            ring[entries, envs] if ring.ndim == 2 else ring[entries, envs].dot(weights)
            for _, ring, weights in (self._digests if digests else ())
        ]
        return Stretch(None, len(entries), actions, found)


def _in_pages(size: Any) -> Any:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def _record_digests(ring: np.ndarray, words: np.ndarray, weights: np.ndarray, entry: int) -> None:
    digest(words, weights, ring[entry])


def _words(column: np.ndarray, ring: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return column.reshape(-1).view(ring.dtype).reshape(len(column), len(weights))[: ring.shape[1]]
