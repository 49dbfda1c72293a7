"""Without a standby: bringing a new env to a dead one's point, from its captured state."""

import contextlib
from collections import Counter
from typing import Any

from envloom.server.instances.env_handle import EnvHandle, Midway
from envloom.server.instances.live_envs import apply_calls
from envloom.server.shards.base import Shard
from envloom.server.shards.restore import (
    STARTED_ANEW,
    Deadline,
    NotRestored,
    differences,
    diverged,
    shown_fields,
)
from envloom.server.slots.journal import NotJournalled, Origin, Played
from envloom.server.slots.reward_vectors import store_vector
from envloom.server.slots.rows import Rows
from envloom.server.slots.saved_rows import row_values
from envloom.shared.env_state import EnvState, OmissionKind
from envloom.shared.faults.call_log import MAX_REPEATS
from envloom.shared.faults.episode import Anchor, Episode, RecordedCall, Reset
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.fields import Lifetime, Phase
from envloom.shared.memory.mailbox import Mailboxes
from envloom.shared.spaces.casting import one_number


class Workbench:
    """What the restoring of one shard's envs shares."""

    def __init__(self, shard: Shard, rows: Rows) -> None:
        self.shard, self.rows = shard, rows
        self.deadline = Deadline(shard.options.restore_timeout, shard.context.beat)
        scratch = Buffers.scratch(shard.layout)
        self.out = Rows(scratch, 0, shard.context.worker)
        self.extras = type(shard.extras)(scratch, filter(None, shard.envs.handles))
        self.compared = [*shown_fields(shard.layout, Lifetime.DECISION), "checksum"]
        self.compared.remove("decision_id")  # the checksum has it, if the env gives it
        self.remarks: set[str] = set()


class Restorer:
    """Of env ``i``, which has been built with the settings of its earlier episodes."""

    def __init__(
        self, bench: Workbench, i: int, handle: EnvHandle, calls: list[RecordedCall]
    ) -> None:
        self._bench, self._i, self._handle = bench, i, handle
        self._shard, self._rows, self._out = bench.shard, bench.rows, bench.out
        self._all_calls = calls
        self._calls = [x for x in calls if x.episode >= self._rows.episode_index[i]]
        self._applied: int | None = None  # how many of those; None before the state is loaded
        self._total, self._ended = 0.0, False  # of the episode that is being played
        self._digesters = self._shard.journal.digesters(
            [x if isinstance(x, Mailboxes) else x[i : i + 1] for x in self._out.obs]
        )

    def is_as_good_as_new(self) -> bool:
        """Whether, after a crash, a new env with the recorded settings has all that is kept."""
        repeats = Counter(call.name for call in self._all_calls if call.persistent)
        has_all_calls = max(repeats.values(), default=0) < MAX_REPEATS
        return self._handle.is_bare and not self._handle.takes_snapshots and has_all_calls

    def replay(self, earliest_step: float | None, *, leaks: bool) -> None:
        """Load the state, and play the episodes since, checking all that they showed.

        With ``leaks``, an attribute that was too large to capture is what had to go.
        ``earliest_step`` is given where the caller has a later state to fall back on.
        """
        rows, i = self._rows, self._i
        origin, episodes = self._shard.journal.episodes(rows, i, self._calls)
        is_uncaptured = origin.state is None and not self._handle.is_bare
        if earliest_step is not None and (
            is_uncaptured or origin.step + rows.held[i] < earliest_step
        ):
            raise NotJournalled
        if origin.loaded and origin.loaded.owes_a_fault and origin.step == rows.own_steps(i):
            raise NotRestored("it had been lost before its state was saved")
        self._judge(origin.state, leaks=leaks)
        self._out.checksum[i], self._applied = origin.checksum, 0
        faulted = rows.phase[i] in (Phase.BROKEN, Phase.RETIRED)
        for number, played in enumerate(episodes, 1):
            stops = faulted and number == len(episodes)
            self._play(played, origin if number == 1 else None, stops_at_fault=stops)
        if faulted:
            return
        if rows.steps_into_episode(i) and self._total != rows.episode_return[i]:
            raise NotRestored(diverged("rewards"))
        if self._ended != (rows.phase[i] == Phase.ENDED):
            raise NotRestored(diverged("phase"))
        for why in differences(self._out, rows, self._bench.compared, range(i, i + 1)).values():
            raise NotRestored(why)

    def _play(self, played: Played, origin: Origin | None, *, stops_at_fault: bool) -> None:
        """With ``stops_at_fault``, it leaves out the step or reset that would fault again."""
        episode, rewards = played
        space, index = self._shard.layout.spec.action_space, self._rows.episode_index[self._i]
        for item in episode.script(space, index):
            self._bench.deadline.check()
            if isinstance(item, RecordedCall):
                apply_calls(self._handle, [item])
                self._applied = (self._applied or 0) + 1
            elif stops_at_fault and not episode.steps:
                if origin and origin.state:
                    self._handle.load(origin.state)
            elif isinstance(item, Reset):
                self._reset(item.anchor, origin)
                self._pass_load(origin, 0)
            else:
                self._check_before_step(episode, item.number)
                if not (stops_at_fault and item.number == episode.steps - 1):
                    self._step(item.action, rewards[item.number])
                self._pass_load(origin, item.number + 1)

    def _pass_load(self, origin: Origin | None, steps: int) -> None:
        """The checksum of a state that was loaded reaches further back than this replay."""
        if origin and origin.loaded and steps == origin.loaded.played.steps:
            self._out.checksum[self._i], self._handle.latest_events = origin.checksum, origin.events

    def _reset(self, anchor: bytes, origin: Origin | None) -> None:
        handle, out, i = self._handle, self._out, self._i
        if origin:
            events = origin.events
            result = handle.reset_from(anchor, self._rows.episode_seed[i])
            if isinstance(result, Midway):
                self._go_on_from(row_values(self._shard.layout, out, result.row))
                return
            obs, info = result
        elif self._ended:
            events = handle.latest_events * self._shard.layout.same_step
            obs, info = handle.reset(*Anchor.unpack(anchor)[:2])
        else:
            raise NotRestored(diverged("phase"))
        self._total, self._ended = 0.0, False
        self._shard.writer.store(out.obs, i, obs)
        self._bench.extras.after_reset(out, i, handle, info or {}, stepped=False)
        handle.latest_events = events + handle.latest_events

    def _go_on_from(self, row: dict[str, Any]) -> None:
        phase = row.pop("phase")
        for name, value in row.items():
            self._out.fields[name][self._i] = value
        self._total = self._out.episode_return[self._i] * (phase != Phase.FRESH)
        self._ended = bool(phase == Phase.ENDED)

    def _check_before_step(self, episode: Episode, number: int) -> None:
        if self._ended:
            raise NotRestored(diverged("phase"))
        for (dot, weights), digests in zip(self._digesters, episode.digests, strict=True):
            if dot(weights)[0] != digests[number]:
                raise NotRestored(diverged("obs"))

    def _step(self, action: Any, reward: float | None) -> None:
        out, i = self._out, self._i
        obs, given, terminated, truncated, info = self._handle.env.step(action)
        is_vector = self._shard.layout.spec.reward_shape
        out.reward[i] = store_vector(out, i, given) if is_vector else one_number(given)
        if reward not in (None, out.reward[i]):
            raise NotRestored(diverged("rewards"))
        self._total, self._ended = self._total + out.reward[i], bool(terminated or truncated)
        self._shard.writer.store(out.obs, i, obs)
        self._bench.extras.after_step(out, out, i, self._handle, info or {})
        if self._ended:
            out.terminated[i], out.truncated[i] = bool(terminated), bool(truncated)
            out.episode_return[i] = self._total
            out.check_ending(i)

    def load(self, state: bytes) -> None:
        """A state of this very moment, which needs no replay and allows no check."""
        self._judge(state, leaks=True)
        self._handle.reset(self._rows.episode_seed[self._i], None)
        apply_calls(self._handle, [call for call in self._calls if call.persistent])
        self._handle.load(state)

    def salvage(self) -> None:
        """For an env that begins anew: its wrappers' last captured state, and its settings."""
        if self._applied is None:
            with contextlib.suppress(Exception):
                if (origin := self._shard.journal.origin(self._rows, self._i)) and origin.state:
                    self._handle.load(origin.state, core=False)
        apply_calls(self._handle, [x for x in self._calls[self._applied :] if x.persistent])

    def _judge(self, packed: bytes | None, *, leaks: bool) -> None:
        """A reset makes a core's parts anew, and a replay shows it. Not so a wrapper's."""
        if packed is None:
            if not self._handle.is_bare:
                raise NotRestored("its wrappers' state could not be captured")
            return
        layers = EnvState.unpack(packed).layers
        for layer in layers:
            for omission in (x for x in layer.left_out if x.is_loss):
                what = f"{layer.name}.{omission.attribute} {omission.reason}"
                if omission.kind is OmissionKind.TOO_LARGE:
                    is_spared = leaks
                else:
                    is_spared = layer is layers[-1] or omission.reason in STARTED_ANEW
                if not is_spared:
                    raise NotRestored(f"its state was not captured whole: {what}")
                self._bench.remarks.add(f"an env was restored in part: {what}")
