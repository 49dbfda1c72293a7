"""Ending and beginning the episodes of single envs: autoresets, resets, and their retries."""

from __future__ import annotations

from typing import Any

import numpy as np

from envloom.server.coordinator.blame import PendingFault
from envloom.server.shards.base import Shard
from envloom.server.shards.single.envs import Roster
from envloom.server.slots.rows import Rows
from envloom.shared.faults.status import Status
from envloom.shared.memory.control import IDLE_MARK, Stage, Start
from envloom.shared.memory.info_codec import Infos, decode_infos
from envloom.shared.memory.layout import Phase, Total
from envloom.shared.memory.mailbox import dumps

# Plain integers: an enum member costs a lookup and a conversion at each use.
_EPISODES, _RETURN, _LENGTH = int(Total.EPISODES), int(Total.RETURN), int(Total.LENGTH)
_FRESH, _RESET_ERROR, _BAD_OUTPUT = (
    int(Phase.FRESH),
    int(Status.RESET_ERROR),
    int(Status.BAD_OUTPUT),
)
_RESET_MARK = Stage.RESET.mark()
_ONWARD = Start()


class Turnover:
    def __init__(self, shard: Shard, roster: Roster) -> None:
        self._shard, self._roster, self._marker = shard, roster, shard.marker
        self._options, self._same_step = shard.options, shard.layout.same_step
        self._reseeds = shard.options.seeding == "episode"
        self._checks_nan = not shard.options.allow_nan and bool(shard.slots[0].float_obs)
        self._anchors = shard.journal.anchors if shard.journal.size else None
        self._infos: Infos = {}  # of this command's resets

    def after_step(self, before: Rows, out: Rows, ended: list[int]) -> None:
        """Close episodes that came to their end, and under ``same_step`` begin the next."""
        finals = out.finals if self._roster.traits.active else out.final_obs
        for i in ended:
            _count(out, i)
            if self._same_step:
                for final, current in finals:
                    final[i] = current[i]
                self._begin(before, out, i, out.episode_index[i] + 1, _ONWARD, True)
            else:
                self._rest(out, i, Phase.ENDED)
        if self._infos:
            self._put_infos(out)

    def after_unusual_step(
        self, before: Rows, out: Rows, ended: list[int], failed: dict[int, bool]
    ) -> None:
        """The same, where some envs faulted or did not step."""
        roster = self._roster
        resting, roster.resting = roster.resting, []
        if roster.verdicts:
            resting = self._resume_resets(before, out, resting)
        for i, retire in sorted(failed.items()):
            for final, current in out.finals:
                final[i] = current[i]
            if retire or not self._same_step:
                self._rest(out, i, Phase.RETIRED if retire else Phase.BROKEN)
            else:
                self._begin(before, out, i, out.episode_index[i] + 1, _ONWARD, True)
        for i in resting:
            out.episode_return[i] = out.episode_length[i] = 0
            if before.phase[i] == Phase.RETIRED:
                self._rest(out, i, Phase.RETIRED)
                out.status[i] = Status.RETIRED
            else:
                self._begin(before, out, i, out.episode_index[i] + 1, _ONWARD, False)
        self.after_step(before, out, [i for i in ended if i not in failed])

    def reset(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        roster = self._roster
        roster.traits.due = False
        for i, start in starts.items():
            verdict = roster.verdicts.pop(i, None)
            if verdict and verdict.row is not None:
                self._resume(before, out, i, verdict, start.options, False)
                continue
            out.clear_step(i)
            out.status[i] = out.episode_return[i] = out.episode_length[i] = 0
            retired = before.phase[i] == Phase.RETIRED or (verdict and verdict.retire)
            if retired and self._options.on_fault == "retire":
                out.status[i], out.phase[i] = Status.RETIRED, Phase.RETIRED
                continue
            index = 0 if before.phase[i] == Phase.UNSTARTED else before.episode_index[i] + 1
            if start.base is not None:
                out.fields["seed_origin"][i] = np.array([start.base, index], np.uint64)
            if start.resume:
                _, index, out.episode_seed[i] = start.resume
            self._begin(before, out, i, index, start, False)
        self._put_infos(out)
        roster.take_stock(out)

    def _rest(self, out: Rows, i: int, phase: Phase) -> None:
        out.phase[i] = phase
        self._roster.resting.append(i)
        if phase == Phase.RETIRED and "needs_action" in out.fields:
            out.fields["needs_action"][i] = False

    def _resume_resets(self, before: Rows, out: Rows, resting: list[int]) -> list[int]:
        """Go on from the resets in which an earlier attempt at this step faulted."""
        verdicts, self._roster.verdicts = self._roster.verdicts, {}
        resumed = {i: verdict for i, verdict in verdicts.items() if verdict.row is not None}
        step_infos = decode_infos(out.step_infos[0]) if resumed else {}
        for i, verdict in resumed.items():
            if info := decode_infos(verdict.step_infos).get(i):
                step_infos[i] = info
        if step_infos:
            self._shard.put_infos(out.step_infos, step_infos, of_reset=False)
        for i, verdict in resumed.items():
            self._resume(before, out, i, verdict, None, self._same_step)
            if out.valid[i]:
                _count(out, i)
        for i, verdict in verdicts.items():
            if i in resting and i not in resumed and verdict.code != Status.COLLATERAL:
                out.status[i] = verdict.code  # it died in a call, between two episodes
        return [i for i in resting if i not in resumed]

    def _resume(
        self, before: Rows, out: Rows, i: int, verdict: PendingFault, options: Any, stepped: bool
    ) -> None:
        assert verdict.row is not None
        out.load_row(i, verdict.row)
        if self._show_fault(before, out, i, verdict.code, retire=verdict.retire):
            self._begin(before, out, i, out.episode_index[i] + 1, Start(options=options), stepped)

    def _begin(
        self, before: Rows, out: Rows, i: int, index: int, start: Start, stepped: bool
    ) -> None:
        """Reset env ``i`` until it works or must retire. The row says which episode is tried.

        With ``stepped``, the row also holds the step that ended the episode before.
        """
        roster, anchors, marker = self._roster, self._anchors, self._marker
        seed, _, options, resume = start
        side = 1 - before.anchor[i]
        while True:
            if seed is None and (self._reseeds or i in roster.unseeded) and not resume:
                seed = self._shard.own_seed(out, i, index)
            if seed is not None:
                out.set_seed(i, seed)
                roster.unseeded.discard(i)
            out.episode_index[i], out.decision_id[i], out.anchor[i] = index, 0, side
            code = _RESET_ERROR
            marker[0] = _RESET_MARK | i
            try:
                handle = roster.handles[i]
                if handle is None or handle.takes_snapshots:
                    if anchors is not None:  # so that a fault here is not told by an old anchor
                        anchors[2 * i + side] = b""
                    handle = roster.handle(i)
                if anchors is not None:
                    anchors[2 * i + side] = resume[0] if resume else handle.anchor(seed, options)
                if resume:
                    result = handle.reset_from(resume[0], out.episode_seed[i])
                else:
                    result = handle.reset(seed, options)
                code = _BAD_OUTPUT
                self._store(out, i, result, stepped)
            except BaseException as error:
                retire = self._shard.report(i, Status(code), Stage.RESET, error)
                if not self._show_fault(before, out, i, code, retire=retire):
                    return
                index, seed, resume = index + 1, None, None
            else:
                marker[0] = IDLE_MARK
                out.phase[i] = _FRESH
                roster.fresh.append(i)
                return

    def _store(self, out: Rows, i: int, result: Any, stepped: bool) -> None:
        if type(result) is not tuple or len(result) != 2:
            raise TypeError(f"expected reset to return (obs, info) but received {result!r:.200}")
        obs, info = result
        roster = self._roster
        roster.writer.store_checked(out, i, obs, self._checks_nan)
        traits = roster.traits
        if info and not traits.active:
            traits.notice([info])
        if traits.active:
            traits.after_reset(out, i, roster.handle(i), info or {}, stepped=stepped)
        if info and self._options.infos:
            dumps(info := dict(info))  # now, while a fault can still be this reset's
            self._infos[i] = info

    def _show_fault(self, before: Rows, out: Rows, i: int, code: int, *, retire: bool) -> bool:
        """Whether to try again."""
        out.status[i] = out.status[i] or code  # a fault in the step before it says more
        self._roster.unseeded.add(i)
        if retire:
            for column, last_good in zip(out.obs, before.obs, strict=True):
                column[i] = last_good[i]
            self._rest(out, i, Phase.RETIRED)
        return not retire

    def _put_infos(self, out: Rows) -> None:
        infos, self._infos = self._infos, {}
        for i, problem in self._shard.put_infos(out.reset_infos, infos, of_reset=True).items():
            self._shard.report(i, Status.BAD_OUTPUT, Stage.RESET, problem)  # too large together
            out.status[i] = out.status[i] or Status.BAD_OUTPUT


def _count(out: Rows, i: int) -> None:
    totals = out.totals
    totals[_EPISODES] += 1
    totals[_RETURN] += out.episode_return[i]
    totals[_LENGTH] += out.episode_length[i]
