"""A shard of single envs, stepped one after another. This is the hot path.

A step has two passes. The first steps every env into its row. The second, after the checks,
begins new episodes; by then the step is whole in the slot, and survives a death in ``reset``.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy import add, ndarray, vdot

from envloom.server.finishing import fingerprints_due
from envloom.server.observations import ObsWriter
from envloom.server.recovery import Verdict
from envloom.server.rows import Rows
from envloom.server.shards.base import MAX_REWARD, step_status
from envloom.server.shards.roster import Roster
from envloom.server.traits import AgentTraits, Traits
from envloom.shared.buffers import Buffers
from envloom.shared.control import IDLE_MARK, Stage, Start
from envloom.shared.infos import Infos, decode_infos
from envloom.shared.layout import Phase, Total
from envloom.shared.mailbox import Mailboxes, dumps
from envloom.shared.spaces import assemble
from envloom.shared.status import Status

# Plain integers: an enum member costs a lookup and a conversion at each use.
_STEPS, _EPISODES = int(Total.STEPS), int(Total.EPISODES)
_RETURN, _LENGTH = int(Total.RETURN), int(Total.LENGTH)
_FRESH = int(Phase.FRESH)
_RESET_MARK = Stage.RESET.mark()
_ONWARD = Start()


class SinglesShard(Roster):
    def attach(self, buffers: Buffers) -> None:
        super().attach(buffers)
        spec, options = self.layout.spec, self.options
        self._buffers = buffers
        self._writer = ObsWriter(spec)
        self._indices = range(self.size)
        self._ones = np.ones(self.size, np.uint32)
        self._reseeds = options.seeding == "episode"
        self._checks_nan = not options.allow_nan
        whole = len(spec.action_leaves) == 1 and not spec.action_leaves[0].path
        self._plain_actions = whole and not spec.action_leaves[0].opaque
        self._fresh: list[int] = []  # envs whose totals start again with the next step
        self._resting: list[int] = []  # envs that the next step passes over
        self._failed: dict[int, bool] = {}  # in this command, and whether each must retire
        self.envs_changed(self.slots[0])

    def envs_changed(self, rows: Rows) -> None:
        kind = AgentTraits if self.layout.spec.agents else Traits
        self._traits = kind(self._buffers, filter(None, self.runners))
        self._take_stock(rows)

    def _take_stock(self, rows: Rows) -> None:
        self._fresh = [i for i, phase in enumerate(rows.phase) if phase == Phase.FRESH]
        self._resting = [i for i, phase in enumerate(rows.phase) if phase > Phase.FRESH]

    def step(self, before: Rows, out: Rows) -> None:
        out.open_step(before)
        entry = int(before.totals[_STEPS]) % self.journal.entries
        add(before.decision_ids, self._ones, out.decision_ids)
        self.journal.record_actions(entry, self.actions)
        for dot, weights, ring in self.digest_plans[before]:
            dot(weights, ring[entry])
        # A copy, which the envs may keep or change.
        actions = self.actions[0].copy() if self._plain_actions else self._nested_actions()

        unusual = self._resting or self.verdicts or self.options.check_actions
        stepping: Any = self._choose(before, out, actions) if unusual else self._indices
        if unusual:
            plan: Any = [(i, self.steps[i], actions[i]) for i in stepping]
        else:
            plan = zip(stepping, self.steps, actions, strict=False)
        ended, infos = self._step_envs(before, out, plan)
        self._check_outputs(before, out, stepping, infos)

        out.rewards32[...] = out.rewards64
        add(before.returns, out.rewards64, out.returns)
        add(before.lengths, self._ones, out.lengths)
        for i in self._fresh:
            out.episode_return[i] = out.reward[i]
            out.episode_length[i] = 1
        self._fresh = []
        if ended or unusual or self._failed:
            self._turn_over(before, out, ended)
        else:
            out.reset_infos[0] = b""

    def _step_envs(
        self, before: Rows, out: Rows, plan: Iterable[tuple[int, Any, Any]]
    ) -> tuple[list[int], Infos]:
        # Every name here is a local, and flags are stored only when set: at ten microseconds a
        # step, each attribute lookup shows. The observation is copied at once, since the env
        # may reuse its array.
        marker, rewards, columns = self.marker, out.reward, out.obs
        store, dtype, shape = self._writer.store, self._writer.dtype, self._writer.shape
        column = columns[0] if columns else None
        ended: list[int] = []
        infos: Infos = {}
        for i, step, action in plan:
            marker[0] = i
            try:
                result = step(action)
            except BaseException as error:
                self._fail(before, out, i, step_status(error), error)
                continue
            try:
                obs, rewards[i], terminated, truncated, info = result
                if type(obs) is ndarray and obs.dtype is dtype and obs.shape == shape:
                    column[i] = obs  # type: ignore[index]
                else:
                    store(columns, i, obs)
                if terminated or truncated:
                    out.terminated[i], out.truncated[i] = terminated, truncated
                    ended.append(i)
                if info:
                    infos[i] = dict(info)
            except BaseException as error:
                self._fail(before, out, i, Status.BAD_OUTPUT, _explained(error, result))
        marker[0] = IDLE_MARK
        return ended, infos

    def _nested_actions(self) -> list[Any]:
        columns = [
            list(map(pickle.loads, x)) if isinstance(x, Mailboxes) else x.copy()
            for x in self.actions
        ]
        space = self.layout.spec.action_space
        return [assemble(space, [column[i] for column in columns]) for i in self._indices]

    def _choose(self, before: Rows, out: Rows, actions: Any) -> list[int]:
        """Write the rows of the envs that do not step, and return the others."""
        passed_over = {*self._resting, *self.verdicts}
        for i in passed_over:
            verdict = self.verdicts.get(i)
            if verdict and verdict.row is None and i not in self._resting:
                self._show_fault(before, out, i, verdict.code, retire=verdict.retire)
            else:
                out.sit_out(before, i)
        stepping = [i for i in self._indices if i not in passed_over]
        if self.options.check_actions:
            for i in stepping:
                if self._traits.forbids(before, i, actions[i]):
                    error = ValueError("the mask forbids this action, or it is out of range")
                    self._fail(before, out, i, Status.ACTION_ERROR, error)
            stepping = [i for i in stepping if i not in self._failed]
        return stepping

    def _check_outputs(self, before: Rows, out: Rows, stepped: Iterable[int], infos: Infos) -> None:
        suspect = not vdot(out.rewards64, out.rewards64) < 1e76
        if self._checks_nan:
            for values in out.float_obs:
                total = vdot(values, values)
                suspect = suspect or total != total
        traits = self._traits
        if infos and not traits.active:
            traits.notice(infos.values())
        if traits.active or suspect:
            self._inspect(before, out, stepped, infos, suspect)
        for i in self._failed:
            infos.pop(i, None)
        if not (infos and self.options.infos):
            out.step_infos[0] = b""
        elif problems := self.put_infos(out.step_infos, infos, of_reset=False):
            for i, problem in problems.items():
                self._fail(before, out, i, Status.BAD_OUTPUT, problem)

    def _inspect(
        self, before: Rows, out: Rows, stepped: Iterable[int], infos: Infos, suspect: Any
    ) -> None:
        traits = self._traits
        if self.options.fingerprint_every:
            traits.due = fingerprints_due(self.layout, out)
            out.clear_fingerprints()
        for i in stepped:
            if i in self._failed:
                continue
            self.marker[0] = i
            try:
                if suspect:
                    self._refuse_bad_numbers(out, i)
                if traits.active:
                    traits.after_step(before, out, i, self.runner(i), infos.get(i, {}))
            except BaseException as error:
                self._fail(before, out, i, Status.BAD_OUTPUT, error)
        self.marker[0] = IDLE_MARK

    def _refuse_bad_numbers(self, out: Rows, i: int) -> None:
        if self._checks_nan:
            self._writer.refuse_nan(out.obs, i)
        if not abs(out.reward[i]) <= MAX_REWARD:
            raise ValueError(f"reward: expected a finite float32 but received {out.reward[i]}")

    def _fail(self, before: Rows, out: Rows, i: int, code: Status, error: BaseException) -> None:
        retire = self.report(i, code, Stage.STEP, error)
        self._show_fault(before, out, i, code, retire=retire)

    def _show_fault(self, before: Rows, out: Rows, i: int, code: int, *, retire: bool) -> None:
        out.sit_out(before, i)
        out.status[i] = code
        out.truncated[i] = True
        out.reward[i] = 0.0 if code == Status.COLLATERAL else self.options.fault_reward
        self._traits.after_fault(before, out, i, self.runners[i])
        self._failed[i] = retire
        self.unseeded.add(i)

    def _turn_over(self, before: Rows, out: Rows, ended: list[int]) -> None:
        """The second pass: close the episodes that ended, and begin those that are due."""
        failed, resting, self._failed, self._resting = self._failed, self._resting, {}, []
        totals, same_step = out.totals, self.layout.same_step
        infos: Infos = {}
        if self.verdicts:
            resting = self._resume_resets(before, out, resting, infos)
        if failed:
            ended = sorted({*ended, *failed})
        finals = out.finals if self._traits.active else out.final_obs
        for i in ended:
            for final, current in finals:
                final[i] = current[i]
            if i not in failed:
                totals[_EPISODES] += 1
                totals[_RETURN] += out.episode_return[i]
                totals[_LENGTH] += out.episode_length[i]
            if failed and failed.get(i):
                self._rest(out, i, Phase.RETIRED)
            elif same_step:
                self._begin(before, out, i, out.episode_index[i] + 1, _ONWARD, infos, True)
            else:
                self._rest(out, i, Phase.BROKEN if i in failed else Phase.ENDED)
        for i in resting:
            out.episode_return[i] = out.episode_length[i] = 0
            if before.phase[i] == Phase.RETIRED:
                self._rest(out, i, Phase.RETIRED)
                out.status[i] = Status.RETIRED
            else:
                self._begin(before, out, i, out.episode_index[i] + 1, _ONWARD, infos, False)
        self._put_reset_infos(out, infos)

    def _rest(self, out: Rows, i: int, phase: Phase) -> None:
        out.phase[i] = phase
        self._resting.append(i)
        if phase == Phase.RETIRED and self.layout.spec.agents:
            out.fields["needs_action"][i] = False

    def _resume_resets(
        self, before: Rows, out: Rows, resting: list[int], infos: Infos
    ) -> list[int]:
        """Go on from the resets in which an earlier attempt at this step faulted."""
        verdicts, self.verdicts = self.verdicts, {}
        resumed = {i: verdict for i, verdict in verdicts.items() if verdict.row is not None}
        step_infos = decode_infos(out.step_infos[0]) if resumed else {}
        for i, verdict in resumed.items():
            if info := decode_infos(verdict.step_infos).get(i):
                step_infos[i] = info
        if step_infos:
            self.put_infos(out.step_infos, step_infos, of_reset=False)
        for i, verdict in resumed.items():
            self._resume(before, out, i, verdict, None, infos, self.layout.same_step)
            if out.valid[i]:
                out.totals[_EPISODES] += 1
                out.totals[_RETURN] += out.episode_return[i]
                out.totals[_LENGTH] += out.episode_length[i]
        for i, verdict in verdicts.items():
            if i in resting and i not in resumed and verdict.code != Status.COLLATERAL:
                out.status[i] = verdict.code  # it died in a call, between two episodes
        return [i for i in resting if i not in resumed]

    def _resume(
        self,
        before: Rows,
        out: Rows,
        i: int,
        verdict: Verdict,
        options: bytes | None,
        infos: Infos,
        stepped: bool,
    ) -> None:
        assert verdict.row is not None
        out.load_row(i, verdict.row)
        if self._show_reset_fault(before, out, i, verdict.code, retire=verdict.retire):
            self._begin(
                before, out, i, out.episode_index[i] + 1, Start(options=options), infos, stepped
            )

    def reset(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        self._traits.due = False
        infos: Infos = {}
        for i, start in starts.items():
            verdict = self.verdicts.pop(i, None)
            if verdict and verdict.row is not None:
                self._resume(before, out, i, verdict, start.options, infos, False)
                continue
            out.clear_step(i)
            out.status[i] = out.episode_return[i] = out.episode_length[i] = 0
            retired = before.phase[i] == Phase.RETIRED or (verdict and verdict.retire)
            if retired and self.options.on_fault == "retire":
                out.status[i], out.phase[i] = Status.RETIRED, Phase.RETIRED
                continue
            index = 0 if before.phase[i] == Phase.UNSTARTED else before.episode_index[i] + 1
            if start.base is not None:
                out.fields["seed_origin"][i] = np.array([start.base, index], np.uint64)
            if start.resume:
                _, index, out.episode_seed[i] = start.resume
            self._begin(before, out, i, index, start, infos, False)
        self._put_reset_infos(out, infos)
        self._take_stock(out)

    def _begin(
        self,
        before: Rows,
        out: Rows,
        i: int,
        index: int,
        start: Start,
        infos: Infos,
        stepped: bool,
    ) -> None:
        """Reset env ``i`` until it works or must retire. The row says which episode is tried."""
        while True:
            seed, _, options, resume = start
            if seed is None and (self._reseeds or i in self.unseeded) and not resume:
                seed = self.own_seed(out, i, index)
            if seed is not None:
                out.episode_seed[i] = seed
                self.unseeded.discard(i)
            out.episode_index[i] = index
            out.decision_id[i] = 0
            out.anchor[i] = side = 1 - before.anchor[i]
            code = Status.RESET_ERROR
            self.marker[0] = _RESET_MARK | i
            try:
                result = self._reset_env(out, i, 2 * i + side, seed, options, resume)
                code = Status.BAD_OUTPUT
                self._store_reset(out, i, result, infos, stepped)
            except BaseException as error:
                retire = self.report(i, code, Stage.RESET, error)
                if not self._show_reset_fault(before, out, i, code, retire=retire):
                    return
                index, start = index + 1, Start(options=options)
            else:
                self.marker[0] = IDLE_MARK
                out.phase[i] = _FRESH
                self._fresh.append(i)
                return

    def _reset_env(
        self, out: Rows, i: int, cell: int, seed: int | None, options: bytes | None, resume: Any
    ) -> Any:
        runner = self.runners[i]
        if self.journal.size:
            anchors = self.journal.anchors
            if runner is None or runner.takes_snapshots:
                anchors[cell] = b""  # so that a fault before the new one is not told from the old
            runner = runner or self.runner(i)
            anchors[cell] = resume[0] if resume else runner.anchor(seed, options)
        runner = runner or self.runner(i)
        if resume:
            return runner.reset_from(resume[0], out.episode_seed[i])
        return runner.reset(seed, options)

    def _store_reset(self, out: Rows, i: int, result: Any, infos: Infos, stepped: bool) -> None:
        if type(result) is not tuple or len(result) != 2:
            raise TypeError(f"expected reset to return (obs, info) but received {result!r:.200}")
        obs, info = result
        self._writer.store(out.obs, i, obs)
        if self._checks_nan and out.float_obs:
            self._writer.refuse_nan(out.obs, i)
        traits = self._traits
        if info and not traits.active:
            traits.notice([info])
        if traits.active:
            traits.after_reset(out, i, self.runner(i), info or {}, stepped=stepped)
        if info and self.options.infos:
            dumps(info := dict(info))  # now, while a fault can still be this reset's
            infos[i] = info

    def _show_reset_fault(
        self, before: Rows, out: Rows, i: int, code: int, *, retire: bool
    ) -> bool:
        """Whether to try again."""
        out.status[i] = out.status[i] or code  # a fault in the step before it says more
        self.unseeded.add(i)
        if retire:
            for column, last_good in zip(out.obs, before.obs, strict=True):
                column[i] = last_good[i]
            self._rest(out, i, Phase.RETIRED)
        return not retire

    def _put_reset_infos(self, out: Rows, infos: Infos) -> None:
        if not infos:
            out.reset_infos[0] = b""
        elif problems := self.put_infos(out.reset_infos, infos, of_reset=True):
            for i, problem in problems.items():  # together they pass the limit
                self.report(i, Status.BAD_OUTPUT, Stage.RESET, problem)
                out.status[i] = out.status[i] or Status.BAD_OUTPUT


def _explained(error: BaseException, result: Any) -> BaseException:
    """Python's own words for a failed unpacking or store do not say which value was wrong."""
    if not isinstance(result, (tuple, list)) or len(result) != 5:
        received = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        return TypeError(
            "expected step to return (obs, reward, terminated, truncated, info) but received "
            + received
        )
    if "memoryview" in str(error):
        return TypeError(f"reward: expected a number but received {result[1]!r:.80}")
    return error
