"""What shards of one natively batched simulator share.

Their book-keeping is done on whole fields. One call steps every env, so a fault in it cannot be
pinned on one: it costs the whole shard its episodes, and is one panic, of the shard's first env.
"""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from envloom.server.instances.live_envs import LiveEnvs
from envloom.server.instances.player import Deadline, NotRestored, diverged
from envloom.server.shards.base import LOSS, Shard, ShardContext, event_of, saved_row, step_status
from envloom.server.slots.rows import Rows
from envloom.server.slots.transitions import Event
from envloom.shared.faults.status import Status
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import IDLE_MARK, WHOLE_SHARD, Stage, Start, idle_after
from envloom.shared.memory.fields import Phase, Total
from envloom.shared.protocol.messages import PendingFault
from envloom.shared.speedups import find_rows
from envloom.shared.state.recording import Recording, unpack

STEP_MARK = Stage.STEP.mark(WHOLE_SHARD)
_ENDED = int(Phase.ENDED)
Seeds = dict[int, int]  # of the envs that get one


class Failure(NamedTuple):
    """The simulator as a whole has failed, and the coordinator has been told."""

    fault: PendingFault
    culprits: np.ndarray | None = None  # a mask, if only some rows are to blame


class BatchedShard(Shard):
    """A kind calls its simulator, and stores the result. What is raised in either is its fault."""

    batched = True

    def __init__(self, context: ShardContext, envs: LiveEnvs, buffers: Buffers) -> None:
        super().__init__(context, envs, buffers)
        self.all = np.arange(self.size)
        self._rooms = np.empty_like(self.all), np.empty_like(self.all)

    def mates(self, i: int) -> range:
        return range(self.size)

    def blamed(self, i: int) -> int:
        return WHOLE_SHARD

    def place(self, rows: Rows, i: int) -> tuple[int, int]:
        return rows.shard_age(), int(rows.totals[Total.STEPS])

    def journalled(self, rows: Rows, i: int) -> dict[int, Recording]:
        calls = self.envs.log.to_replay(0, rows.shard_age())
        return {k: x.but(calls=calls) for k, x in enumerate(self.recordings.of_shard(rows))}

    @abc.abstractmethod
    def simulate(self, before: Rows, out: Rows) -> Any:
        """Steps the simulator, under ``STEP_MARK``."""

    @abc.abstractmethod
    def store_step(self, before: Rows, out: Rows, result: Any) -> list[int]:
        """Stores what ``simulate`` returned. Returns the envs that are to be reset."""

    @abc.abstractmethod
    def seeds(self, out: Rows, starts: dict[int, Start]) -> Seeds:
        """Chooses the seeds of a reset. Its rows already number the new episodes."""

    @abc.abstractmethod
    def begin(self, before: Rows, out: Rows, rows: np.ndarray, seeds: Seeds, options: Any) -> Any:
        """Resets these envs, with pickled options."""

    @abc.abstractmethod
    def store_reset(self, before: Rows, out: Rows, rows: np.ndarray, result: Any) -> None:
        """Stores what ``begin`` returned."""

    @abc.abstractmethod
    def replay(self, rows: Rows, recordings: Mapping[int, Recording], deadline: Deadline) -> Any:
        """Plays the simulator through these. Returns its observations, if it has shown any."""

    @abc.abstractmethod
    def show(self, out: Rows, obs: Any) -> None:
        """Stores what ``replay`` came to."""

    def play(self, rows: Rows, recordings: Mapping[int, Recording], deadline: Deadline) -> None:
        if (obs := self.replay(rows, recordings, deadline)) is not None:
            playing = np.flatnonzero(rows.phases <= Phase.FRESH)
            for leaf, old in zip(self.layout.spec.obs_leaves, rows.obs, strict=True):
                new = np.asarray(leaf.pick(obs, "obs"), old.dtype)
                if new[playing].tobytes() != old[playing].tobytes():
                    raise NotRestored(diverged("obs"))

    def resting(self, rows: Rows) -> np.ndarray:
        """Lists the envs with no episode to step, until the next call."""
        return find_rows(rows.phases, rows.phases, _ENDED, self._rooms[0])

    def ended(self, out: Rows) -> np.ndarray:
        """Lists the envs whose rows end an episode, until the next call."""
        return find_rows(out.fields["terminated"], out.fields["truncated"], 1, self._rooms[1])

    def _failure(self, code: Status, stage: Stage, error: BaseException) -> Failure:
        fault = self.record_fault(WHOLE_SHARD, code, stage, error)
        return Failure(fault, getattr(error, "bad_rows", None))

    def step(self, before: Rows, out: Rows) -> None:
        self.open_step(before, out)
        if failure := self._advance(before, out):
            self._lose_all(before, out, *failure)
        self._go_idle()

    def _go_idle(self) -> None:
        if (mark := self.marker[0]) < IDLE_MARK:
            self.marker[0] = idle_after(mark)

    def _advance(self, before: Rows, out: Rows) -> Failure | None:
        fault, code = self.pending.get(WHOLE_SHARD), None
        if fault and fault.row is None:
            return Failure(fault)
        if fault and before.phase[0] != Phase.BROKEN:
            # It died in an autoreset. The saved row has the codes of the fault before, if any.
            codes = saved_row(fault)["statuses"]
            guilty = codes != Status.COLLATERAL
            code = Status(codes[guilty.argmax()]) if codes.all() else fault.code
            return Failure(PendingFault(code, Stage.STEP), guilty)
        try:
            result, code = self.simulate(before, out), Status.BAD_OUTPUT
            due = self.store_step(before, out, result)
        except BaseException as error:
            return self._failure(code or step_status(error), Stage.STEP, error)
        if due:
            self.restart(before, out, dict.fromkeys(due, Start()))
        return None

    def _lose_all(
        self, before: Rows, out: Rows, fault: PendingFault, culprits: np.ndarray | None
    ) -> None:
        self.open_step(before, out)  # again, to undo a half-made step
        self.pending = {i: x for i, x in self.pending.items() if x.row}  # for `_attempt`
        out.repeat_decision(before, self.all)
        guilty = np.ones(self.size, bool) if culprits is None else culprits
        due = [
            self.episodes.apply_each(
                before, out, self.all[rows], event_of(shown), shown.code, retire=fault.retire
            )
            for rows, shown in ((guilty, fault), (~guilty, LOSS))
        ]
        # A failed simulator is reset as a whole, so all its envs wait for the last of them.
        alive = np.flatnonzero(out.phases != Phase.RETIRED).tolist()
        if sum(map(len, due)) == len(alive):
            self.restart(before, out, dict.fromkeys(alive, Start()))

    def restart(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        """After a fault in a reset, every env is reset."""
        first = min(starts, default=0)  # which is in every attempt
        while starts:
            rows = np.array(list(starts))
            self.episodes.number(out, rows)
            if not (failure := self._attempt(before, out, rows, starts)):
                break
            fault, culprits = failure
            if culprits is not None:
                self.episodes.apply_each(
                    before, out, rows[~culprits[rows]], Event.RESET_FAILED, Status.COLLATERAL
                )
            playing = np.setdiff1d(np.flatnonzero(out.phases <= Phase.FRESH), rows)
            self.episodes.apply_each(before, out, playing, Event.LOST, fault.code)
            alive = np.union1d(np.flatnonzero(out.phases != Phase.RETIRED), rows)
            failed = self.reset_failure(before, out, first), fault.code
            again = self.episodes.apply_each(before, out, alive, *failed, retire=fault.retire)
            if fault.row:  # a row shows its first fault in a command
                codes = saved_row(fault)["statuses"]
                np.copyto(out.fields["engine_status"], codes, where=codes != Status.OK)
            starts = dict.fromkeys(again.tolist(), Start(options=starts[rows[0]].options))
        self._go_idle()

    def _attempt(
        self, before: Rows, out: Rows, rows: np.ndarray, starts: dict[int, Start]
    ) -> Failure | None:
        if fault := self.pending.pop(WHOLE_SHARD, None):
            if fault.row is not None:  # the worker before died in this very reset
                attempts = int(saved_row(fault)["episode_index"]) - out.episode_index[0]
                out.fields["episode_index"] += np.uint32(max(attempts, 0))
                self.episodes.load(out, slice(None), {"episode_seed": saved_row(fault)["seeds"]})
            if fault.row is not None or len(rows) < self.size:
                return Failure(fault)
            if before.phase[0] != Phase.UNSTARTED:  # its random streams are not to be gone on from
                self.episodes.apply(before, out, rows, Phase.BROKEN, Event.RESET_ASKED, fault.code)
        resume, options = starts[rows[0]].resume, starts[rows[0]].options
        recordings = dict(enumerate(unpack(resume[0]))) if resume else {}
        shown, code = recordings[0].shard_rows if resume else None, Status.RESET_ERROR
        seeds = {} if shown else self.seeds(out, starts)
        for i, seed in seeds.items():  # now, since a fault of the reset is reported with them
            self.episodes.set_seed(out, i, seed)
        self.marker[0] = Stage.RESET.mark(WHOLE_SHARD)
        try:
            self.envs.for_reset(0)
            if shown:  # a report's, which goes on from within episodes
                self.episodes.load(out, slice(None), shown)
                obs = self.replay(out, recordings, Deadline(self.context.beat))
                if obs is not None:
                    code = Status.BAD_OUTPUT
                    self.show(out, obs)
            else:
                result, code = self.begin(before, out, rows, seeds, options), Status.BAD_OUTPUT
                self.store_reset(before, out, rows, result)
                self.episodes.begin(out, rows)
        except BaseException as error:
            return self._failure(code, Stage.RESET, error)
        return None
