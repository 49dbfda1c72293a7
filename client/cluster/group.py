"""One group of a node's workers: it carries out the learner's commands and packs the rows."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from envloom.client.barrier import Barrier
from envloom.client.cluster.packing import PackedFrame, Packer, Pieces
from envloom.client.connection import Connection
from envloom.client.frames import Frame
from envloom.shared.control import CALL, RESET, STEP
from envloom.shared.layout import Phase
from envloom.shared.status import Status

Entries = list[tuple[int, tuple[Any, ...]]]  # a Start or a Call for some envs of the group

_TOTALS = ("episode_return", "episode_length")


class Group:
    def __init__(self, connection: Connection, workers: range) -> None:
        self._barrier = barrier = Barrier(_share(connection, workers))
        self._layout = barrier.layout
        self._workers = slice(workers.start, workers.stop)
        self._places = [(w, i) for w, shard in enumerate(barrier.shards) for i in range(len(shard))]
        self._packer = Packer(barrier.layout)
        # After `resume`: the rows that the learner saw last, and the envs whose episodes were
        # lost since. As in a local pool, the next step is what shows that.
        self._last: Any = None
        self._lost: list[int] = []

    def carry_out(self, operation: int, request: Any) -> Any:
        """Return the changes to the rows, or a call's replies."""
        if operation == STEP:
            return self._step(request)
        return self._reset(request) if operation == RESET else self._call(request)

    def _step(self, actions: list[Any]) -> Pieces:
        barrier = self._barrier
        columns = [
            np.frombuffer(data, x.dtype).reshape(x.shape) if isinstance(x, np.ndarray) else data
            for x, data in zip(barrier.actions, actions, strict=True)
        ]
        barrier.write_actions(slice(None), columns)
        if self._lost:
            self._step_after_loss()
        else:
            barrier.step_everyone(1 - barrier.slot(0))
        return self.changes()

    def _reset(self, starts: Entries) -> Pieces:
        self._ask(RESET, starts)
        phase = self._rows.column("phase")
        self._lost = [env for env in self._lost if phase[env] == Phase.BROKEN]
        if not self._lost:
            return self.changes()
        phase[self._lost] = self._last.column("phase")[self._lost]
        changes = self.changes()
        phase[self._lost] = Phase.BROKEN
        return changes

    def _call(self, calls: Entries) -> list[Any]:
        return [reply for w in self._ask(CALL, calls) for reply in self._barrier.reply(w)]

    def changes(self) -> Pieces:
        return self._packer.changes(self._rows, self._totals)

    def resume(self, pieces: Pieces, settings: list[Entries]) -> None:
        """Take over from a lost group, whose last rows these are.

        Workers build each command on the rows before it. So with those put back, episodes go on
        counting, and each env's next one gets a seed of its own, as after any other fault.
        """
        for calls in settings:
            self._call(calls)
        rows = self._rows
        self._last = last = PackedFrame(self._layout, rows.found, rows.size, pieces)
        for name in self._layout.slot_fields:
            self._put(name, range(rows.size), last.column(name))
        self._totals[:] = last.totals
        phase = rows.column("phase")
        self._lost = np.flatnonzero(phase <= Phase.FRESH).tolist()
        phase[phase <= Phase.ENDED] = Phase.BROKEN
        self._ask(RESET, [])  # so that the workers look at the phases

    def _step_after_loss(self) -> None:
        """A broken env resets in its next step. Only ``same_step`` wants that of this one."""
        phase, waiting = self._rows.column("phase"), []
        if not self._layout.same_step:
            together = self._layout.spec.autoreset  # a vector env's envs reset all or none
            waiting = np.flatnonzero(phase == Phase.BROKEN).tolist() if together else self._lost
        phase[waiting] = Phase.RETIRED
        self._barrier.step_everyone(1 - self._barrier.slot(0))
        self._rows.column("phase")[waiting] = Phase.BROKEN
        self._rows.column("engine_status")[waiting] = Status.OK
        self._show_loss()

    def _show_loss(self) -> None:
        rows, last, lost, self._lost = self._rows, self._last, self._lost, []
        fields, agents = self._layout.slot_fields, self._layout.spec.agents
        rows.column("truncated")[lost] = True
        rows.column("engine_status")[lost] = Status.COLLATERAL
        self._put("last_actor", lost, last.column("actor"))
        if agents:
            self._put("agent.truncated", lost, last.column("needs_action"))
        running = last.column("phase") == Phase.RUNNING  # a fresh row has the totals before it
        for name in (*_TOTALS, *(f"agent.{name}" for name in _TOTALS if agents)):
            self._put(name, lost, (last.column(name).T * running).T)
        for name in fields:
            if name.startswith("final_"):
                self._put(name, lost, last.column(name.removeprefix("final_")))

    @property
    def _rows(self) -> Frame:
        return self._barrier.whole[self._barrier.slot(0)]

    @property
    def _totals(self) -> np.ndarray:
        return self._barrier.buffers[f"{self._barrier.slot(0)}/totals"][self._workers]

    def _put(self, name: str, envs: Any, source: Any) -> None:
        """Write to the current rows, the fields that are read-only for a learner too."""
        barrier = self._barrier
        column = barrier.buffers[f"{barrier.slot(0)}/{name}"]
        first = barrier.env_ids.start - self._layout.first_env_id
        for env in envs:
            column[first + env] = source[env]

    def _ask(self, operation: int, entries: Entries) -> list[int]:
        barrier = self._barrier
        # Every worker takes part in a reset, so that the group's rows stay in one slot.
        requests: dict[int, Entries] = {w: [] for w in barrier.everyone if operation == RESET}
        for env, entry in entries:
            worker, index = self._places[env]
            requests.setdefault(worker, []).append((index, entry))
        barrier.ask(operation, requests)
        barrier.settle(list(requests))
        return list(requests)


def _share(connection: Connection, workers: range) -> Connection:
    """The connection as if it had leased only these workers. The original owns the descriptors."""
    count = connection.welcome["workers"][1]
    descriptors = connection.welcome["fds"]
    files, go, done = descriptors[: -2 * count], descriptors[-2 * count :], descriptors[-count:]
    part = copy.copy(connection)
    part.welcome = {
        **connection.welcome,
        "workers": [workers.start, workers.stop],
        "fds": [*files, *(go[w] for w in workers), *(done[w] for w in workers)],
    }
    return part
