"""One shard's journal in shared memory, where it outlives the worker.

Each step of the shard adds an entry to a ring: every env's action, and the phase, reward and
observation's digest of the row that it answered. An env that is held does not move on in the ring.
Each env also has two anchors, which name one of its two origins. A reset writes those that the
committed rows do not point to, so that publishing a command commits the journal with the rows.
"""

import dataclasses
import functools
import pickle
from collections.abc import Callable
from typing import NamedTuple, TypedDict

import numpy as np

from envloom.server.slots.generators import full_anchor
from envloom.server.slots.rows import Rows, bytes_of
from envloom.shared.events import Event
from envloom.shared.faults.episode import (
    DIGEST_PERIOD,
    Anchor,
    EarlierEpisode,
    Episode,
    RecordedCall,
    digest_weights,
)
from envloom.shared.fingerprints import episode_seed
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.fields import Phase, Total, Values
from envloom.shared.memory.mailbox import Mailboxes
from envloom.shared.speedups import digest, record

Dot = Callable[..., np.ndarray]
Played = tuple[Episode, list[float | None]]  # with each step's reward, where that is known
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


class Loaded(NamedTuple):
    """Of an env that was given a saved state, and has begun no episode since."""

    played: Episode  # from its origin's anchor up to that state
    skipped: int  # the episode's steps before that anchor
    owes_a_fault: bool


class Origin(NamedTuple):
    """An env's last captured state, and the reset that it was captured before."""

    step: int  # the env's own, from which the ring has its steps
    episode: int
    anchor: bytes
    state: bytes | None
    checksum: int
    events: list[Event]  # that the row showed along with the reset's
    loaded: Loaded | None = None  # then the step, the checksum and the events are that state's


class NotJournalled(Exception):
    """The journal does not reach back to the start of the episode. The message says why."""


class Journal:
    def __init__(self, buffers: Buffers, worker: int) -> None:
        layout = buffers.layout
        self.size, self.spare = layout.journal_size, layout.journal_spare
        self.entries = self.size + self.spare + 1
        self._reseeds = layout.options.seeding == "episode"
        self.shown: list[tuple[str, np.ndarray]] = []  # the rings of what the envs showed
        self._envs = len(layout.shards[worker])
        self._is_vector = layout.spec.autoreset is not None
        self.actions: list[Values] = []
        self._digests: list[tuple[int, np.ndarray, np.ndarray]] = []
        if not self.size:
            return
        name = f"journal.{worker}"
        self.anchors: Mailboxes = buffers[f"{name}/anchors"]
        self._origins: Mailboxes = buffers[f"{name}/origins"]
        self._rewards, self._phases = buffers[f"{name}/rewards"], buffers[f"{name}/phase"]
        self.shown = [("rewards", self._rewards), ("phase", self._phases)]
        leaves = range(len(layout.spec.action_leaves))
        self.actions = [buffers[f"{name}/actions.{k}"] for k in leaves]
        for k, leaf in enumerate(layout.spec.obs_leaves):
            if not leaf.opaque:
                ring = buffers[f"{name}/digests.{k}"]
                words = buffers[f"0/obs.{k}"][0].nbytes // ring.itemsize
                self._digests.append((k, ring, digest_weights(words, ring.dtype)))
                self.shown.append(("obs", ring))

    def recorder(self, actions: list[Values], rows: Rows) -> Callable[[int], None]:
        """What writes an entry, for a step that takes these actions and answers these rows."""
        if not self.size:
            return functools.partial(record, [])
        width, slower = self._phases.shape[1], list[Callable[[int], object]]()
        copies = [(self._rewards, rows.rewards64[:width]), (self._phases, rows.phases[:width])]
        for ring, leaf in zip(self.actions, actions, strict=True):
            if isinstance(ring, Mailboxes):
                slower.append(functools.partial(_record_pickles, ring, leaf))
            else:
                copies.append((ring, leaf))
        for (k, ring, weights), (dot, _) in zip(
            self._digests, self.digesters(rows.obs), strict=True
        ):
            if ring.ndim == 3:
                copies.append((ring, _words(rows.obs[k], ring, weights)))
            else:
                small = functools.partial(digest, _words(rows.obs[k], ring, weights))
                fill = dot if _is_large(weights) else small
                slower.append(functools.partial(_record_digests, ring, fill, weights))
        pairs = [(bytes_of(ring), bytes_of(source)) for ring, source in copies if source.size]

        def record_all(entry: int) -> None:
            record(pairs, entry)
            for each in slower:
                each(entry)

        return record_all if slower else functools.partial(record, pairs)

    def share_out(self, rows: Rows) -> None:
        """Move the entry that was recorded past the ring's end to each env's own place."""
        places, envs = self._places(rows), np.arange(self._envs)
        for ring in (*self.actions, *(ring for _, ring in self.shown)):
            if isinstance(ring, Mailboxes):
                for i, place in enumerate(places.tolist()):
                    ring[place * self._envs + i] = ring[self.entries * self._envs + i]
            else:
                ring[places, envs] = ring[self.entries]

    def _places(self, rows: Rows) -> np.ndarray:
        return (int(rows.totals[Total.STEPS]) - rows.held) % self.entries

    def digesters(self, obs: list[Values]) -> list[tuple[Dot, np.ndarray]]:
        """For each array leaf: ``dot(weights)`` gives the digests of its rows."""
        found = []
        for k, ring, weights in self._digests:
            words = _words(obs[k], ring, weights)
            found.append((_folded_dot(words) if _is_large(weights) else words.dot, weights))
        return found

    def copy_actions(self, rows: Rows, targets: list[Values]) -> None:
        """Those of the step that followed these rows."""
        places = self._places(rows)
        for ring, target in zip(self.actions, targets, strict=True):
            if isinstance(ring, Mailboxes):
                for i, place in enumerate(places.tolist()):
                    target[i] = ring[place * self._envs + i]
            else:
                target[...] = ring[places, np.arange(self._envs)]

    def outcomes(self, rows: Rows, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """The journalled envs' rewards and phases before each of the last steps, and now."""
        now, width = int(rows.totals[Total.STEPS]), self._phases.shape[1]
        entries = np.arange(now - steps, now) % self.entries
        rewards = np.vstack([self._rewards[entries], rows.rewards64[:width]])
        return rewards, np.vstack([self._phases[entries], rows.phases[:width]])

    def put_origin(self, cell: int, origin: Origin) -> None:
        self._origins[cell] = pickle.dumps(origin, 5)

    def _anchor(self, rows: Rows, i: int) -> bytes:
        if not self.size:
            raise NotJournalled("the journal is off (journal_size=0)")
        anchor = self.anchors[2 * i + rows.anchor_side[i]]
        if not anchor:
            raise NotJournalled("the env's state before its reset could not be recorded")
        return anchor

    def origin(self, rows: Rows, i: int) -> Origin | None:
        """None for a batched env, whose anchor stands alone."""
        side = self._anchor(rows, i)[0]
        return pickle.loads(self._origins[2 * i + side]) if side < 2 else None

    def anchor_of(self, rows: Rows, i: int, *, steps: int | None = None) -> bytes:
        """All that leads to the reset of env ``i``'s episode, which has had so many steps."""
        if (origin := self.origin(rows, i)) is None:
            return self._anchor(rows, i)
        if origin.loaded:
            return Anchor.unpack(origin.anchor)._replace(state=origin.state).pack()
        *earlier, _ = self._episodes(
            rows, i, origin, rows.steps_into_episode(i) if steps is None else steps
        )
        lead_in = (
            EarlierEpisode(*Anchor.unpack(x.anchor)[:2], x.steps, x.actions) for x, _ in earlier
        )
        anchor = Anchor.unpack(full_anchor(self._anchor(rows, i)[1:]))
        return anchor._replace(state=origin.state, lead_in=tuple(lead_in)).pack()

    def episode(self, rows: Rows, i: int, calls: list[RecordedCall], *, in_flight: bool) -> Episode:
        """Env ``i``'s episode up to the committed ``rows``, or with the step after them too."""
        if (origin := self.origin(rows, i)) and origin.loaded:
            return self._since_loaded(rows, i, origin, calls, in_flight)[0]
        steps = rows.steps_into_episode(i)
        return self.stretch(rows, self.anchor_of(rows, i), steps, i, calls, in_flight)

    def episodes(
        self, rows: Rows, i: int, calls: list[RecordedCall]
    ) -> tuple[Origin, list[Played]]:
        """The episodes since env ``i``'s state was captured. The first one's anchor has it."""
        origin = self.origin(rows, i)
        assert origin is not None
        if origin.loaded:
            return origin, [self._since_loaded(rows, i, origin, calls, False)]
        played = self._episodes(rows, i, origin, rows.steps_into_episode(i))
        played[-1] = dataclasses.replace(played[-1][0], calls=calls), played[-1][1]
        return origin, played

    def _since_loaded(
        self, rows: Rows, i: int, origin: Origin, calls: list[RecordedCall], in_flight: bool
    ) -> Played:
        assert origin.loaded is not None
        first, entries = origin.loaded.played, self._entries_since(rows, i, origin, in_flight)
        anchor = Anchor.unpack(origin.anchor)._replace(state=origin.state).pack()
        later = self._read(entries, anchor, i, shifted(calls, origin.loaded.skipped))
        rewards = [*[None] * first.steps, *self._rewards[entries[1:], i].tolist(), None]
        return (_joined(first, later) if first.steps else later), rewards

    def _entries_since(self, rows: Rows, i: int, origin: Origin, in_flight: bool) -> np.ndarray:
        """Those in which the env stepped."""
        now = rows.own_steps(i)
        if now - origin.step >= self.entries:
            raise NotJournalled("its last episode is no longer in the journal")
        entries = np.arange(origin.step, now + in_flight) % self.entries
        return entries[self._phases[entries, i] <= Phase.FRESH]

    def _episodes(self, rows: Rows, i: int, origin: Origin, steps: int) -> list[Played]:
        self._require(steps)
        entries = self._entries_since(rows, i, origin, False)
        groups = np.split(entries, np.flatnonzero(self._phases[entries, i] == Phase.FRESH))[1:]
        groups += [entries[:0]] * (rows.episode_index[i] - origin.episode + 1 - len(groups))
        base, first, env_id = rows.fields["seed_origin"][i].tolist()
        played = []
        for index, group in enumerate(groups, origin.episode):
            if index == origin.episode:
                anchor = Anchor.unpack(full_anchor(origin.anchor))._replace(state=origin.state)
            else:
                seed = episode_seed(base, env_id, index - first)
                anchor = Anchor(seed if self._reseeds else None, None)
            # An entry has the reward of the step before. A reset may have cleared the last one.
            rewards = [*self._rewards[group[1:], i].tolist(), None]
            played.append((self._read(group, anchor.pack(), i, []), rewards))
        return played

    def history(self, rows: Rows) -> History:
        if self._is_vector:
            anchors = [self.anchor_of(rows, 0)]
            steps = [int(rows.totals[Total.STEPS] - rows.totals[Total.ANCHORED_AT])]
        else:
            playing = [phase <= Phase.FRESH for phase in rows.phase]
            anchors = [self.anchor_of(rows, i) for i in range(self._envs) if playing[i]]
            steps = [rows.steps_into_episode(i) * playing[i] for i in range(self._envs)]
        actions = self.stretch(rows, b"", max(steps), slice(None), [], False).actions
        for i in () if self._is_vector else np.flatnonzero(steps).tolist():
            # An engine's game that was loaded had its first moves elsewhere.
            for earlier in Anchor.unpack(self._anchor(rows, i)).lead_in:
                start = max(steps) - steps[i]
                actions[0][start : start + earlier.steps, i] = earlier.actions[0]
        return {
            "anchors": anchors,
            "steps": steps,
            "actions": actions,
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
        self._require(steps)
        now = rows.own_steps(envs if isinstance(envs, int) else 0)  # a batched shard holds none
        entries = np.arange(now - steps, now + in_flight) % self.entries
        return self._read(entries, anchor, envs, calls)

    def _require(self, steps: int) -> None:
        if steps > self.size:
            raise NotJournalled(
                f"the episode was longer than the journal ({steps:,} steps; "
                f"journal_size={self.size})"
            )

    def _read(
        self, entries: np.ndarray, anchor: bytes, envs: int | slice, calls: list[RecordedCall]
    ) -> Episode:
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


def shifted(calls: list[RecordedCall], skipped: int) -> list[RecordedCall]:
    """For an episode that is played from midway."""
    return [call._replace(step=max(call.step - skipped, 0)) for call in calls]


def _joined(first: Episode, later: Episode) -> Episode:
    def both(one: Values, other: Values) -> Values:
        return one + other if isinstance(one, list) else np.concatenate([one, other])

    actions = list(map(both, first.actions, later.actions))
    digests = list(map(both, first.digests, later.digests))
    return Episode(later.anchor, first.steps + later.steps, actions, digests, later.calls)


def _record_pickles(ring: Mailboxes, leaf: Mailboxes, entry: int) -> None:
    for i, data in enumerate(leaf):
        ring[entry * len(leaf) + i] = data


def _is_large(weights: np.ndarray) -> bool:
    return len(weights) >= 8 * DIGEST_PERIOD


def _record_digests(
    ring: np.ndarray, dot: Callable[..., object], weights: np.ndarray, entry: int
) -> None:
    dot(weights, ring[entry])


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
