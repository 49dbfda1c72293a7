"""This is the only code that changes a phase, and it makes the row edits that go with that.

Every shard kind reports events here. ``rows`` is one index, or an array of them for speed.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from envloom.server.slots.reward_vectors import with_vectors
from envloom.server.slots.rows import Index, Rows, bytes_of
from envloom.server.slots.transitions import Event, Shows, transition
from envloom.shared.faults.status import Status
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.fields import Lifetime, Phase, Total
from envloom.shared.memory.mailbox import HEADER, Mailboxes
from envloom.shared.speedups import (
    Arrays,
    Pairs,
    account,
    copy_all,
    copy_row,
    count_episodes,
    find_rows,
)

# Plain values: an enum member costs a lookup at each use.
_STEPS, _COMMANDS, _UNSTARTED = int(Total.STEPS), int(Total.COMMANDS), int(Phase.UNSTARTED)
_FRESH = int(Phase.FRESH)
_HELD = int(Total.HELD)
_CARRIED = ("episode_index", "anchor_side", "checksum", "seat_returns")
_SELDOM_CHANGED = ("episode_seed", "seed_origin", "held")


class Episodes:
    def __init__(self, buffers: Buffers, worker: int) -> None:
        self._layout = layout = buffers.layout
        envs, mode = layout.shards[worker], str(layout.options.autoreset)
        self._phases = [buffers.part(f"{slot}/phase", envs) for slot in (0, 1)]
        self._transition = functools.cache(functools.partial(transition, autoreset=mode))
        self._finished = self._transition(Phase.RUNNING, Event.FINISHED)
        self._finished_phase = int(self._finished.phase)
        self._begun_phase = int(self._transition(Phase.ENDED, Event.BEGUN).phase)
        self._waited_phase = int(self._transition(Phase.ENDED, Event.WAITED).phase)
        self._slots_differ = True  # in a field that is seldom changed
        self.slots = Rows(buffers, 0, worker), Rows(buffers, 1, worker)
        self.committed = Rows(buffers, 0, worker, kept=True), Rows(buffers, 1, worker, kept=True)
        self._actions = {f"actions.{k}": x for k, x in enumerate(buffers.actions(envs))}
        self._pickled_actions = [k for k, x in self._actions.items() if isinstance(x, Mailboxes)]
        self._step_copies = [self._copies_into(slot) for slot in (0, 1)]
        self.kept_copies = [
            [
                (bytes_of(kept.fields[name]), bytes_of(out.fields[name]))
                for name, field in layout.slot_fields.items()
                if field.has_copy and out.fields[name].size
            ]
            for out, kept in zip(self.slots, self.committed, strict=True)
        ]
        # By slot: count a step and its rewards. True if a reward or observation may be no number.
        self.account = [functools.partial(account, *self._counts_of(slot)) for slot in (0, 1)]
        if layout.spec.reward_shape:
            self.account = [
                functools.partial(with_vectors, plain, self.committed[1 - slot], self.slots[slot])
                for slot, plain in enumerate(self.account)
            ]
        self._books = [buffers.part(name, envs) for name in layout.episode_books]
        self._room = np.empty(len(envs), np.intp)
        self._seats, book = layout.spec.seats, self._books[0]
        self._counted = [(x.returns, x.lengths, np.asarray(x.totals), book) for x in self.slots]

    def _counts_of(self, slot: int) -> tuple[Arrays, Arrays, list[np.ndarray]]:
        before, out = self.committed[1 - slot], self.slots[slot]
        floats = [] if self._layout.options.allow_nan else out.float_obs
        return (
            (before.phases, before.returns, before.lengths, before.decision_ids),
            (out.rewards64, out.returns, out.lengths, out.decision_ids, out.rewards32),
            floats,
        )

    def _copies_into(self, slot: int) -> Pairs:
        before, out, count = self.committed[1 - slot], self.slots[slot], len(self._phases[0])
        stepped = bytes([self._transition(Phase.RUNNING, Event.STEPPED).phase])
        carried = out.fields.keys() & _CARRIED
        return [
            (out.totals.cast("B"), before.totals.cast("B")),
            *((bytes_of(out.fields[x]), bytes_of(before.fields[x])) for x in carried),
            (bytes_of(out.fields["step_episode"]), bytes_of(before.fields["episode_index"])),
            *(
                (bytes_of(out.fields[name]), bytes_of(x))
                for name, x in self._actions.items()
                if name not in self._pickled_actions and x.size
            ),
            *(
                (x.cast("B"), memoryview(bytes(count)))
                for x in (out.terminated, out.truncated, out.status)
            ),
            (out.valid.cast("B"), memoryview(b"\1" * count)),
            (self._phases[slot].data, memoryview(stepped * count)),
            *(
                (box.header(0), memoryview(bytes(HEADER)))
                for box in (out.step_infos, out.reset_infos)
            ),
        ]

    def open_step(self, before: Rows, out: Rows) -> None:
        """Makes ``out`` say that every env stepped and goes on. The rest is told by events."""
        copy_all(self._step_copies[out.slot])
        if self._slots_differ:
            self._slots_differ = False
            for name in _SELDOM_CHANGED:
                out.fields[name][...] = before.fields[name]
        for name in self._pickled_actions:
            for i, data in enumerate(self._actions[name]):
                out.fields[name][i] = data
        if self._seats:  # this step's rewards are added as the fields are derived
            anew = find_rows(before.phases, before.phases, _FRESH, self._room)
            copy_row([(out.fields["seat_returns"], None)], anew)
        out.is_step = True
        out.totals[_STEPS] += 1
        out.totals[_COMMANDS] += 1

    def open_reset(self, before: Rows, out: Rows) -> None:
        """Repeats ``before``, but not as transitions: those have been learned from once."""
        self.load(out, slice(None), before.fields)
        out.clear(Lifetime.BATCH, slice(None))
        out.totals[:] = before.totals
        out.totals[_COMMANDS] += 1
        out.is_step = False
        out.step_infos[0] = out.reset_infos[0] = b""

    def hold(self, before: Rows, out: Rows, rows: np.ndarray) -> None:
        """Repeats some rows of a step in the same way, whose envs sit it out."""
        arrays, mailboxes, held = *self._repeats[out.slot], out.held.data
        for i in rows.tolist():
            copy_row(arrays, i)
            for target, source in mailboxes:
                target[i] = source[i] if source else b""
            held[i] += 1
        out.sat_out = rows
        out.totals[_HELD] += len(rows)
        self._slots_differ = True

    @functools.cached_property
    def _repeats(self) -> list[tuple[list[Any], list[Any]]]:
        """Lists by slot the arrays and the mailboxes of a held row, each with any source."""
        found: list[tuple[list[Any], list[Any]]] = [([], []), ([], [])]
        for out, before in zip(self.slots, reversed(self.committed), strict=True):
            for name, field in self._layout.slot_fields.items():
                target = self._phases[out.slot] if name == "phase" else out.fields[name]
                source = None if field.lifetime is Lifetime.BATCH else before.fields[name]
                found[out.slot][isinstance(target, Mailboxes)].append((target, source))
        return found

    def keep(self, out: Rows) -> None:
        """Copies what a learner may write to, for the next command to build on."""
        copy_all(self.kept_copies[out.slot])

    def load(self, out: Rows, rows: int | slice, saved: Mapping[str, np.ndarray]) -> None:
        """Puts back some fields, as they once were."""
        self._slots_differ = True
        for name, values in saved.items():
            target = self._phases[out.slot] if name == "phase" else out.fields[name]
            if isinstance(target, Mailboxes) and isinstance(rows, slice):
                for i, data in enumerate(values):
                    target[i] = data
            else:
                target[rows] = values

    def finish(self, out: Rows, rows: Index) -> bool:
        """Does ``apply`` for the usual end of an episode."""
        counted = self._counted[out.slot]
        if self._seats:  # each has its book, and the totals are the first's
            ending = out.fields["seat_returns"] + out.fields["seat_rewards"]
            for seat, returns in enumerate(ending.T.copy()):
                totals = counted[2].copy() if seat else counted[2]
                count_episodes((returns, out.lengths, totals, self._books[seat]), rows)
        else:
            count_episodes(counted, rows)
        if out.finals:
            out.keep_finals(rows)
        self._phases[out.slot][rows] = self._finished_phase
        return self._finished.resets

    def pass_over(self, out: Rows, rows: Index) -> None:
        """Does ``apply`` for the usual wait under ``next_step``, which a reset follows."""
        out.clear_step(rows)
        self._phases[out.slot][rows] = self._waited_phase

    def number(self, out: Rows, rows: Index) -> None:
        """Numbers the episode whose reset is about to be tried, in case that faults."""
        if isinstance(rows, int):
            out.episode_index[rows] += out.phase[rows] != _UNSTARTED
            out.decision_id[rows] = 0
        else:
            out.fields["episode_index"][rows] += out.phases[rows] != _UNSTARTED
            out.decision_ids[rows] = 0

    def set_seed(self, out: Rows, i: int, seed: int) -> None:
        out.episode_seed[i], self._slots_differ = seed, True

    def begin(self, out: Rows, rows: Index) -> None:
        """Does ``apply`` for a reset that worked."""
        self._phases[out.slot][rows] = self._begun_phase

    def apply_each(
        self,
        before: Rows,
        out: Rows,
        rows: np.ndarray,
        event: Event,
        code: int = 0,
        *,
        retire: bool = False,
    ) -> np.ndarray:
        """Does ``apply`` to rows in any phases. Returns those that are to be reset."""
        phases, due = before.phases[rows], np.zeros(len(rows), bool)
        for phase in set(phases.tolist()):
            same = phases == phase
            due[same] = self.apply(before, out, rows[same], phase, event, code, retire=retire)
        return rows[due]

    def apply(
        self,
        before: Rows,
        out: Rows,
        rows: Index,
        phase: int,
        event: Event,
        code: int = 0,
        *,
        retire: bool = False,
    ) -> bool:
        """Shows an event in rows that were in ``phase``. Returns whether to reset them now."""
        after, shows, resets = self._transition(phase, event, retire=retire)
        status = out.fields["engine_status"]
        if shows is Shows.CUT:
            out.repeat_decision(before, rows)
            self._cut(before, out, rows, phase, paid=event is not Event.LOST)
        elif shows is Shows.SPOILT_STEP:
            out.fields["valid"][rows] = False
            out.fields["truncated"][rows] = ~out.fields["terminated"][rows]
            out.keep_finals(rows)
        elif shows is Shows.UNCHANGED:
            code = status[rows] + (status[rows] == 0) * np.uint8(code)
        else:
            out.clear_step(rows)
            code = Status.RETIRED if shows is Shows.RETIRED else code
        if not resets and shows in (Shows.NO_STEP, Shows.RETIRED, Shows.UNCHANGED):
            out.repeat_decision(before, rows)
        if self._layout.spec.agents and after >= Phase.BROKEN:
            out.fields["needs_action"][rows] = False
        status[rows] = code
        self._phases[out.slot][rows] = after
        return resets

    def _cut(self, before: Rows, out: Rows, rows: Index, phase: int, *, paid: bool) -> None:
        fields, then = out.fields, before.fields
        reward = self._layout.options.fault_reward if paid else 0.0
        out.clear_step(rows)
        for name, given in self._actions.items() if out.is_step else ():
            fields[name][rows] = given[rows]
        actor = fields["last_actor"][rows] = then["actor"][rows]
        if "seat_rewards" in fields:
            fields["seat_rewards"][rows, np.maximum(actor, 0)] = reward
        acted = {"": True}
        if self._layout.spec.agents:
            acted["agent."] = then["needs_action"][rows]
        for prefix, each in acted.items():
            fields[f"{prefix}truncated"][rows] = each
            fields[f"{prefix}rewards"][rows] = fields[f"{prefix}rewards64"][rows] = each * reward
            for total, gain in ("return", each * reward), ("length", each * paid):
                name = f"{prefix}episode_{total}"
                fields[name][rows] = then[name][rows] * (phase == Phase.RUNNING) + gain
        if self._layout.spec.reward_shape:
            fields["vector.rewards"][rows] = fields["vector.rewards64"][rows] = reward
            so_far = then["vector.episode_return"][rows] * (phase == Phase.RUNNING)
            fields["vector.episode_return"][rows] = so_far + reward
        out.keep_finals(rows)
