"""Reads a journal back as recordings: each env's origin, and the steps of the ring since."""

import pickle
from collections.abc import Sequence

import numpy as np

from envloom.server.slots.journal import Journal, Origin
from envloom.server.slots.rows import Rows
from envloom.shared.faults.episode import Episode, NotRecorded, RecordedCall
from envloom.shared.fingerprints import episode_seed
from envloom.shared.memory.fields import Phase
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.own_generators import public_state
from envloom.shared.state.recording import Recording, Reset, Stretch, pack

RAW = b"R"  # begins an anchor that is only a generator's bytes; a pickle begins with 0x80
_PROGRESS = ("episode_index", "episode_seed", "decision_id", "episode_return", "episode_length")


class EnvRecordings:
    """This reads the journal of single envs. Each method may raise ``NotRecorded``."""

    def __init__(self, journal: Journal, layout: MemoryLayout) -> None:
        self._journal, self._layout = journal, layout

    def of(self, rows: Rows, i: int, *, in_flight: bool = False) -> Recording:
        """Returns what leads to env ``i``'s row, or with ``in_flight`` to the step after it."""
        origin, anchor = self._origin(rows, i)
        entries = self._entries(rows, i, origin, in_flight)
        phases = self._journal.phases[entries, i]
        entries, phases = entries[phases <= Phase.FRESH], phases[phases <= Phase.FRESH]
        groups = np.split(entries, np.flatnonzero(phases[1:] == Phase.FRESH) + 1)
        start, episode = origin.recording, rows.episode_index[i]
        groups += [entries[:0]] * (episode - start.episode + 1 - len(groups))
        self._require(len(groups[-1]) - in_flight)
        *stretches, going_on = start.stretches
        stretches.append(going_on.followed_by(self._stretch(groups[0], i)))
        base, first, env_id = rows.fields["seed_origin"][i].tolist()
        reseeds = self._layout.options.seeding == "episode"
        for index, group in enumerate(groups[1:], start.episode + 1):
            if index < episode:
                reset = Reset(episode_seed(base, env_id, index - first) if reseeds else None)
            elif anchor[:1] == RAW:
                reset = Reset(None, None, public_state(anchor[1:]))
            else:
                reset = Reset(*pickle.loads(anchor))
            stretches.append(self._stretch(group, i)._replace(reset=reset))
        return start.but(stretches=stretches, episode=episode)

    def report(self, rows: Rows, i: int, calls: list[RecordedCall], in_flight: bool) -> Episode:
        """Returns the same for a report, which holds the last stretch's steps apart."""
        recording = self.of(rows, i, in_flight=in_flight).but(calls=calls)
        *earlier, last = recording.stretches
        anchor = pack([recording.but(stretches=[*earlier, Stretch(last.reset)], calls=())])
        played = list(last.actions), list(last.digests)
        return Episode(anchor, last.steps, *played, recording.calls_by_stretch())

    def report_of_shard(self, rows: Rows, calls: list[RecordedCall], in_flight: bool) -> Episode:
        """Returns the episode of a batched simulator's fault, which has at most its last step."""
        first, *others = (
            x.but(stretches=[Stretch(*x.stretches[0][:3])]) for x in self.of_shard(rows)
        )
        shown = {name: rows.fields[name].copy() for name in (*_PROGRESS, "phase")}
        if not first.moves:
            shown |= {f"obs.{k}": leaf.copy() for k, leaf in enumerate(rows.obs)}
        entries = np.arange(int(in_flight)) + rows.own_steps(0) % self._journal.entries
        last = self._journal.stretch(entries, slice(None))
        anchor = pack([first.but(shard_rows=shown), *others])
        return Episode(anchor, last.steps, list(last.actions), list(last.digests), calls)

    def of_shard(self, rows: Rows) -> Sequence[Recording]:
        return [self.of(rows, i) for i in range(len(rows.phase))]

    def _origin(self, rows: Rows, i: int) -> tuple[Origin, bytes]:
        self._require(0)
        origin, anchor = self._journal.origin(rows, i)
        if origin is None:
            raise NotRecorded("the env's state before its reset could not be recorded")
        return origin, anchor

    def _entries(self, rows: Rows, i: int, origin: Origin, in_flight: bool) -> np.ndarray:
        now = rows.own_steps(i)
        if origin.owes_a_fault and origin.step == now:
            raise NotRecorded("it had been lost before its state was saved")
        if now - origin.step >= self._journal.entries:
            self._require(rows.steps_into_episode(i))
            raise NotRecorded("its last episode is no longer in the journal")
        return np.arange(origin.step, now + in_flight) % self._journal.entries

    def _stretch(self, entries: np.ndarray, i: int) -> Stretch:
        # An entry has the reward of the step before. A reset may have cleared the last one.
        rewards = [*self._journal.rewards[entries[1:], i].tolist(), np.nan][: len(entries)]
        return self._journal.stretch(entries, i)._replace(rewards=rewards)

    def _require(self, steps: int) -> None:
        if not (size := self._journal.size):
            raise NotRecorded("the journal is off (journal_size=0)")
        if steps > size:
            raise NotRecorded(f"the episode was longer than the journal (journal_size={size})")


class GameRecordings(EnvRecordings):
    """This reads the journal of an engine, whose games follow from their seeds."""

    def _origin(self, rows: Rows, i: int) -> tuple[Origin, bytes]:
        self._require(0)
        if rows.phase[i] <= Phase.FRESH and (loaded := self._journal.origin(rows, i)[0]):
            return loaded, b""
        steps = rows.steps_into_episode(i) if rows.phase[i] <= Phase.FRESH else 0
        start = Recording(None, [Stretch(Reset(rows.episode_seed[i]))], rows.episode_index[i])
        return Origin(rows.own_steps(i) - steps, start), b""


class VectorRecordings(EnvRecordings):
    """This reads the journal of a vector env, which has one stretch for all its rows."""

    def of(self, rows: Rows, i: int, *, in_flight: bool = False) -> Recording:
        journal, (origin, _) = self._journal, self._origin(rows, 0)
        self._require(rows.own_steps(0) - origin.step)
        entries, width = self._entries(rows, 0, origin, False), journal.phases.shape[1]
        rewards = np.vstack([journal.rewards[entries], rows.rewards64[:width]])[1:]
        phases = np.vstack([journal.phases[entries], rows.phases[:width]])
        rewards[(phases[:-1] > Phase.FRESH) | (phases[1:] >= Phase.BROKEN)] = np.nan
        (earlier,) = origin.recording.stretches
        stretch = earlier.followed_by(journal.stretch(entries, slice(None), digests=False))
        unknown = [None] * earlier.steps
        ends = np.isin(phases[1:], (Phase.FRESH, Phase.ENDED))
        stretch = stretch._replace(rewards=[*unknown, *rewards], ends=[*unknown, *ends])  # type: ignore[list-item]
        return origin.recording.but(stretches=[stretch], episode=rows.shard_age())

    def of_shard(self, rows: Rows) -> Sequence[Recording]:
        return [self.of(rows, 0)]


def recordings_of(journal: Journal, layout: MemoryLayout) -> EnvRecordings:
    batched = VectorRecordings if layout.spec.saves_as_one else GameRecordings
    return (batched if layout.is_batched else EnvRecordings)(journal, layout)
