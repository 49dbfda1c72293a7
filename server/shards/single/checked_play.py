"""Plays a recording on a single env, and holds all that the env shows to what it showed before."""

import math
from typing import Any

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.instances.player import Deadline, Move, NotRestored, diverged, moves
from envloom.server.shards.base import Shard
from envloom.server.shards.doubles import differences, shown_fields
from envloom.server.slots.reward_vectors import store_vector
from envloom.server.slots.rows import Rows
from envloom.server.slots.saved_rows import row_values
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.fields import Lifetime, Phase
from envloom.shared.memory.mailbox import Mailboxes
from envloom.shared.spaces.casting import one_number
from envloom.shared.state.recording import Recording


class CheckedPlay:
    """This plays a shard's envs one at a time, into rows of its own."""

    def __init__(self, shard: Shard) -> None:
        scratch = Buffers.scratch(shard.layout, shard.context.envs)
        self._shard, self._out = shard, Rows(scratch, 0, shard.context.worker)
        self._extras = type(shard.extras)(scratch, filter(None, shard.envs.handles))
        self._compared = [*shown_fields(shard.layout, Lifetime.DECISION), "checksum"]
        self._compared.remove("decision_id")  # the checksum has it, if the env gives it
        self._total, self._ended = 0.0, False  # of the episode that is being played

    def play(self, rows: Rows, i: int, recording: Recording, deadline: Deadline) -> None:
        """Brings env ``i`` to its row in ``rows``, or raises. It stops short of a fault there."""
        handle, out, checksum = self._shard.envs[i], self._out, recording.checksum
        faulted = rows.phase[i] in (Phase.BROKEN, Phase.RETIRED)
        leaves = [x if isinstance(x, Mailboxes) else x[i : i + 1] for x in out.obs]
        digesters, count = self._shard.journal.digesters(leaves), recording.moves
        self._go_on_from(i, recording.row)
        if not checksum.moves:
            out.checksum[i], handle.latest_events = checksum.value, list(checksum.events)
        for number, move in enumerate(moves(handle, recording, rows.episode_seed[i], deadline), 1):
            if number > 1 and self._ended != (move.step is None):
                raise NotRestored(diverged("phase"))
            for (dot, weights), digests in zip(digesters, move.stretch.digests, strict=False):
                if move.step is not None and dot(weights)[0] != digests[move.step]:
                    raise NotRestored(diverged("obs"))
            if faulted and number == count:
                continue
            if move.step is None:
                self._reset(
                    i, handle, move, adds_events=number == 1 or self._shard.layout.same_step
                )
            else:
                self._step(i, handle, move, move.step)
            if number == checksum.moves:  # that of a loaded state reaches further back than this
                out.checksum[i], handle.latest_events = checksum.value, list(checksum.events)
        if not faulted:
            self._compare(rows, i)

    def _go_on_from(self, i: int, saved: dict[str, bytes] | None) -> None:
        self._total, self._ended = 0.0, False
        if saved:
            row: dict[str, Any] = row_values(self._shard.layout, self._out, saved)
            phase = row.pop("phase")
            for name, value in row.items():
                self._out.fields[name][i] = value
            self._total = self._out.episode_return[i] * (phase != Phase.FRESH)
            self._ended = bool(phase == Phase.ENDED)

    def _reset(self, i: int, handle: EnvHandle, move: Move, *, adds_events: bool) -> None:
        events, (obs, info) = handle.latest_events * adds_events, move.make()
        self._total, self._ended = 0.0, False
        self._shard.writer.store(self._out.obs, i, obs)
        self._extras.after_reset(self._out, i, handle, info or {}, stepped=False)
        handle.latest_events = events + handle.latest_events

    def _step(self, i: int, handle: EnvHandle, move: Move, step: int) -> None:
        out, (obs, given, terminated, truncated, info) = self._out, move.make()
        is_vector = self._shard.layout.spec.reward_shape
        out.reward[i] = store_vector(out, i, given) if is_vector else one_number(given)
        for then in move.stretch.rewards[step : step + 1]:
            if then != out.reward[i] and not math.isnan(then):
                raise NotRestored(diverged("rewards"))
        self._total, self._ended = self._total + out.reward[i], bool(terminated or truncated)
        self._shard.writer.store(out.obs, i, obs)
        self._extras.after_step(out, out, i, handle, info or {})
        if self._ended:
            out.terminated[i], out.truncated[i] = bool(terminated), bool(truncated)
            out.episode_return[i] = self._total
            out.check_ending(i)

    def _compare(self, rows: Rows, i: int) -> None:
        if rows.steps_into_episode(i) and self._total != rows.episode_return[i]:
            raise NotRestored(diverged("rewards"))
        if self._ended != (rows.phase[i] == Phase.ENDED):
            raise NotRestored(diverged("phase"))
        for why in differences(self._out, rows, self._compared, range(i, i + 1)).values():
            raise NotRestored(why)
