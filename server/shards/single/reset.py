"""Begins the episodes of single envs, in autoresets, resets and their retries."""

from typing import Any

from envloom.server.instances.player import Deadline, Move, lead_up
from envloom.server.shards.base import saved_row
from envloom.server.shards.single.envs import SingleEnvs
from envloom.server.slots.rows import Rows
from envloom.server.slots.saved_rows import row_values
from envloom.shared.faults.status import Status
from envloom.shared.memory.control import Stage, Start, idle_after
from envloom.shared.memory.fields import Lifetime, Phase
from envloom.shared.memory.info_codec import NUMBERS, Infos
from envloom.shared.memory.mailbox import dumps
from envloom.shared.protocol.messages import PendingFault
from envloom.shared.spaces.padding import BadOutput
from envloom.shared.speedups import store_clean
from envloom.shared.state.recording import unpack

ONWARD = Start()
_RESET_MARK = Stage.RESET.mark()
_AFTER_RESET = idle_after(_RESET_MARK)
_UNSEEDED = int(Phase.BROKEN), int(Phase.RETIRED)  # their random streams are not gone on from


class Resets:
    def __init__(self, shard: SingleEnvs) -> None:
        self._shard, self._episodes = shard, shard.episodes
        self._reseeds = shard.options.seeding == "episode"
        self._checks_nan = not shard.options.allow_nan and bool(shard.episodes.slots[0].float_obs)
        self.infos: Infos = {}  # of this command's resets, until `send_infos`

    def go_on(self, before: Rows, out: Rows, i: int, start: Start, stepped: bool) -> None:
        """Goes on from the reset in which an earlier attempt at this command faulted."""
        fault = self._shard.pending.pop(i)
        self._episodes.load(out, i, row := saved_row(fault))
        if out.valid[i]:
            self._episodes.finish(out, i)
            self._episodes.load(out, i, row)  # that took the failed reset's outputs for the finals
        if self._failed(before, out, i, fault):
            self.begin(before, out, i, Start(options=start.options), stepped)

    def begin(self, before: Rows, out: Rows, i: int, start: Start, stepped: bool) -> None:
        """Resets env ``i`` until it works or must retire.

        With ``stepped``, the row also holds the step that ended the episode before.
        """
        shard, episodes, anchors = self._shard, self._episodes, self._shard.anchors
        seed, _, options, resume, _, _ = start
        out.anchor_side[i] = 1 - before.anchor_side[i]
        while True:
            episodes.number(out, i)
            if resume:
                out.episode_index[i], seed = resume[1:]
            elif seed is None and (self._reseeds or out.phase[i] in _UNSEEDED):
                seed = shard.own_seed(out, i)
            if seed is not None:
                episodes.set_seed(out, i, seed)
            handle, returned = shard.envs.handles[i], False
            shard.marker[0] = _RESET_MARK | i
            try:
                if handle is None or shard.envs.cores[i].has_crashed:
                    if anchors:  # so that a fault here is not told by an old anchor
                        shard.journal.anchors[2 * i + out.anchor_side[i]] = b""
                    handle = shard.envs.for_reset(i)
                    shard.steppers[i] = handle.stepper()
                if out.phase[i] in _UNSEEDED:
                    handle.forget_events()
                    handle.generators.seed(shard.own_seed(out, i))  # or it would fault again
                if seed is not None and start.is_default and shard.keeps_own_seed(handle):
                    episodes.set_seed(out, i, handle.ensure_generator(seed))
                    seed = None
                if anchors:
                    anchors.write(before, out, i, handle, start, seed)
                if not resume:
                    result = handle.reset(seed, options)
                elif move := self._lead_up(out, i, resume[0]):
                    result = move.make()
                else:
                    return
                returned = True
                self._store(out, i, result, stepped)
            except BaseException as error:
                returned = returned or isinstance(error, BadOutput)
                code = Status.BAD_OUTPUT if returned else Status.RESET_ERROR
                if not self._failed(
                    before, out, i, shard.record_fault(i, code, Stage.RESET, error)
                ):
                    return
                seed, resume, start = None, None, Start(options=options)
            else:
                shard.marker[0] = _AFTER_RESET | i
                episodes.begin(out, i)
                return

    def _lead_up(self, out: Rows, i: int, packed: bytes) -> Move | None:
        """Plays a report's anchor up to its reset. One from within an episode has a row instead."""
        shard, (recording,) = self._shard, unpack(packed)
        move = lead_up(shard.envs[i], recording, out.episode_seed[i], Deadline(shard.context.beat))
        if recording.row and not move:
            self._episodes.load(out, i, row_values(shard.layout, out, recording.row))
            out.clear(Lifetime.BATCH, i)
        return move

    def _store(self, out: Rows, i: int, result: Any, stepped: bool) -> None:
        if type(result) is not tuple or len(result) != 2:
            raise TypeError(f"expected reset to return (obs, info) but received {result!r:.200}")
        obs, info = result
        shard, extras = self._shard, self._shard.extras
        if not store_clean(out.obs_rows[i], obs):
            shard.writer.store(out.obs, i, obs)
            if self._checks_nan:
                shard.writer.refuse_nan(out.obs, i)
        if info and not extras.active:
            extras.notice([info])
        if extras.active:
            extras.after_reset(out, i, shard.envs[i], info or {}, stepped=stepped)
        if info and shard.options.infos:
            info = dict(info)
            if not NUMBERS.keys() >= set(map(type, info.values())):
                dumps(info)  # now, while a fault can still be this reset's
            self.infos[i] = info

    def _failed(self, before: Rows, out: Rows, i: int, fault: PendingFault) -> bool:
        """Shows a failed reset in its row. Returns whether to try again."""
        event = self._shard.reset_failure(before, out, i)
        again = self._episodes.apply(
            before, out, i, out.phase[i], event, fault.code, retire=fault.retire
        )
        if not again:
            self._shard.resting.append(i)
        return again

    def send_infos(self, out: Rows) -> None:
        infos, self.infos = self.infos, {}
        for i, problem in self._shard.put_infos(out.reset_infos, infos, of_reset=True).items():
            # Each could be pickled, so they are too large together.
            self._shard.record_fault(i, Status.BAD_OUTPUT, Stage.RESET, problem)
            out.status[i] = out.status[i] or Status.BAD_OUTPUT
