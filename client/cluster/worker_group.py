"""One group of a node's workers: it carries out the learner's commands and packs the rows."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from envloom.client.cluster.packing import FieldDeltas, PackedFrame, Packer
from envloom.client.core.connection import Connection
from envloom.client.core.frames import Frame
from envloom.client.core.local import LocalTransport
from envloom.client.core.transport import write_actions
from envloom.shared.faults.status import Status
from envloom.shared.memory.control import CALL, RESET, STEP
from envloom.shared.memory.layout import Phase

Entries = dict[int, Any]  # a Start or a Call for some envs of the group

_TOTALS = ("episode_return", "episode_length")


class WorkerGroup:
    def __init__(self, connection: Connection, workers: range) -> None:
        self._transport = transport = LocalTransport(_share(connection, workers))
        self._layout = transport.layout
        self._workers = slice(workers.start, workers.stop)
        self._places = [
            (w, i) for w, shard in enumerate(transport.shards) for i in range(len(shard))
        ]
        self._packer = Packer(transport.layout)
        # After `resume`: the rows that the learner saw last, and the envs whose episodes were
        # lost since. As in a local pool, the next step is what shows that.
        self._last: Any = None
        self._lost: list[int] = []

    def carry_out(self, operation: int, request: Any) -> Any:
        """Return the changes to the rows, or a call's replies."""
        if operation == STEP:
            return self._step(request)
        return self._reset(request) if operation == RESET else self._call(request)

    def _step(self, actions: list[Any]) -> FieldDeltas:
        transport = self._transport
        columns = [
            np.frombuffer(data, x.dtype).reshape(x.shape) if isinstance(x, np.ndarray) else data
            for x, data in zip(transport.actions, actions, strict=True)
        ]
        write_actions(transport, slice(None), columns)
        if self._lost:
            self._step_after_loss()
        else:
            transport.step_everyone(1 - transport.slot(0))
        return self.changes()

    def _reset(self, starts: Entries) -> FieldDeltas:
        self._ask(RESET, starts)
        phase = self._rows.per_env("phase")
        self._lost = [env for env in self._lost if phase[env] == Phase.BROKEN]
        if not self._lost:
            return self.changes()
        phase[self._lost] = self._last.per_env("phase")[self._lost]
        changes = self.changes()
        phase[self._lost] = Phase.BROKEN
        return changes

    def _call(self, calls: Entries) -> list[Any]:
        return [reply for w in self._ask(CALL, calls) for reply in self._transport.reply(w)]

    def changes(self) -> FieldDeltas:
        return self._packer.changes(self._rows, self._totals)

    def resume(self, pieces: FieldDeltas, settings: list[Entries]) -> None:
        """Take over from a lost group, whose last rows these are.

        Workers build each command on the rows before it. So with those put back, episodes go on
        counting, and each env's next one gets a seed of its own, as after any other fault.
        """
        for calls in settings:
            self._call(calls)
        rows = self._rows
        self._last = last = PackedFrame(self._layout, rows.found, rows.size, pieces)
        for name in self._layout.slot_fields:
            self._put(name, range(rows.size), last.per_env(name))
        self._totals[:] = last.totals
        phase = rows.per_env("phase")
        self._lost = np.flatnonzero(phase <= Phase.FRESH).tolist()
        phase[phase <= Phase.ENDED] = Phase.BROKEN
        self._ask(RESET, {})  # so that the workers look at the phases

    def _step_after_loss(self) -> None:
        """A broken env resets in its next step. Only ``same_step`` wants that of this one."""
        phase, waiting = self._rows.per_env("phase"), []
        if not self._layout.same_step:
            together = self._layout.spec.autoreset  # a vector env's envs reset all or none
            waiting = np.flatnonzero(phase == Phase.BROKEN).tolist() if together else self._lost
        phase[waiting] = Phase.RETIRED
        self._transport.step_everyone(1 - self._transport.slot(0))
        self._rows.per_env("phase")[waiting] = Phase.BROKEN
        self._rows.per_env("engine_status")[waiting] = Status.OK
        self._show_loss()

    def _show_loss(self) -> None:
        rows, last, lost, self._lost = self._rows, self._last, self._lost, []
        fields, agents = self._layout.slot_fields, self._layout.spec.agents
        rows.per_env("truncated")[lost] = True
        rows.per_env("engine_status")[lost] = Status.COLLATERAL
        self._put("last_actor", lost, last.per_env("actor"))
        if agents:
            self._put("agent.truncated", lost, last.per_env("needs_action"))
        running = last.per_env("phase") == Phase.RUNNING  # a fresh row has the totals before it
        for name in (*_TOTALS, *(f"agent.{name}" for name in _TOTALS if agents)):
            self._put(name, lost, (last.per_env(name).T * running).T)
        for name in fields:
            if name.startswith("final_"):
                self._put(name, lost, last.per_env(name.removeprefix("final_")))

    @property
    def _rows(self) -> Frame:
        return self._transport.whole[self._transport.slot(0)]

    @property
    def _totals(self) -> np.ndarray:
        return self._transport.buffers[f"{self._transport.slot(0)}/totals"][self._workers]

    def _put(self, name: str, envs: Any, source: Any) -> None:
        """Write to the current rows, the fields that are read-only for a learner too."""
        transport = self._transport
        column = transport.buffers[f"{transport.slot(0)}/{name}"]
        first = transport.env_ids.start - self._layout.first_env_id
        for env in envs:
            column[first + env] = source[env]

    def _ask(self, operation: int, entries: Entries) -> list[int]:
        transport = self._transport
        # Every worker takes part in a reset, so that the group's rows stay in one slot.
        requests: dict[int, Entries] = {w: {} for w in transport.everyone if operation == RESET}
        for env, entry in entries.items():
            worker, index = self._places[env]
            requests.setdefault(worker, {})[index] = entry
        transport.ask(operation, requests)
        transport.wait_idle(list(requests))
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
