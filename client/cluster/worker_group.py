"""One group of a node's workers: it carries out the learner's commands and packs the rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from envloom.client.cluster import rollouts
from envloom.client.cluster.packing import FieldDeltas, PackedFrame, Packer
from envloom.client.core.addressing import Addresses
from envloom.client.core.connection import Connection
from envloom.client.core.local import LocalTransport
from envloom.client.core.rollouts.arrays import Request
from envloom.client.core.transport import write_actions
from envloom.shared.memory.control import (
    ASIDE,
    CALL,
    LOAD,
    RESET,
    RESUME,
    STEP,
    STEP_SOME,
    Call,
    Reply,
    Start,
)
from envloom.shared.memory.fields import Phase, Total
from envloom.shared.memory.mailbox import dumps
from envloom.shared.saving.saved_env import Purpose, Take

ROLL, CHUNK = 0, 1  # a whole rollout or chunk: commands for a group, though not for a worker
Entries = Mapping[int, Start | Call]  # for some envs of the group
_BATCHED_STEPS = 256  # between two states of a batched env, in which episodes begin all the time
Actions = list[Any]  # per leaf: an array's bytes, or a pickle for each env


class Resumption(NamedTuple):
    """What a group that replaces a lost one is told."""

    rows: FieldDeltas  # the last that the learner saw
    calls: list[Entries]  # commands that make the learner's settings again
    wrappers: dict[int, bytes]  # by env, as they were last sent


class WorkerGroup:
    def __init__(self, connection: Connection, workers: range) -> None:
        self._transport = transport = LocalTransport(connection, workers)
        self._workers = slice(workers.start, workers.stop)
        self._envs = Addresses(transport.env_ids, transport.shards, synchronous=True, agents=False)
        self._packer = Packer(transport.layout)
        self._is_wrapped = np.ones(
            len(transport.env_ids), bool
        )  # until it has shown that it is not
        self._sent_at = np.full(len(transport.env_ids), -1)  # the episode of its wrappers' state

    def carry_out(self, operation: int, request: Any) -> FieldDeltas | list[Any]:
        """Return the changes to the rows, or a call's replies."""
        transport = self._transport
        if operation == STEP:
            self._write_actions(request)
            transport.step_everyone(1 - transport.slot(0))
            return self.changes()
        if operation == CHUNK:
            transport.step_chunk(request)
            return self.changes()
        if operation == STEP_SOME:
            self._write_actions(request[0])
            transport.ask(STEP_SOME, self._envs.moving(request[1], whole_shards=False))
            transport.wait_idle(transport.everyone)
            return self.changes()
        # Every worker takes part in a reset, so that the group's rows stay in one slot.
        requests = self._envs.by_worker(request, everyone=operation in (RESET, LOAD))
        if operation == ASIDE:
            return transport.aside(requests)
        transport.ask(operation, requests)
        transport.wait_idle(list(requests))
        if operation != CALL:
            return self.changes()
        return [reply for worker in requests for reply in transport.reply(worker)]

    def roll(self, request: Request) -> tuple[FieldDeltas, Reply | None, rollouts.Packed]:
        try:
            self._transport.start_roll(request)
            arrays, failure = self._transport.finish_roll()
        except MemoryError as error:
            arrays, failure = {}, Reply(False, dumps(error), str(error))
        return self.changes(), failure, rollouts.pack(dict(arrays)) if arrays else {}

    def wrappers(self, operation: int, request: Any) -> dict[int, bytes]:
        """The states that the learner keeps for a lost node, of envs that have begun an episode or
        have been changed by this command.
        """
        transport = self._transport
        if not self._is_wrapped.any():
            return {}
        slot = transport.slot(0)
        field = transport.whole[slot].per_env
        episodes, due = field("episode_index"), np.zeros_like(self._is_wrapped)
        if operation in (RESET, LOAD, CALL):
            due[[env for env, x in request.items() if operation != CALL or x.recorded]] = True
        if transport.layout.is_batched:
            steps = transport.buffers[f"{slot}/totals"][self._workers, Total.STEPS].max()
            episodes = np.full(len(due), steps // _BATCHED_STEPS)
            due[:] = due.any()
        due = (due | (episodes != self._sent_at)) & (field("phase") != Phase.UNSTARTED)
        envs = np.flatnonzero(due & self._is_wrapped).tolist()
        if not envs:
            return {}
        answers = self.carry_out(ASIDE, dict.fromkeys(envs, Take(Purpose.WRAPPERS)))
        self._sent_at[envs], self._is_wrapped[envs] = episodes[envs], [x != b"" for x in answers]
        return {env: x for env, x in zip(envs, answers, strict=True) if isinstance(x, bytes) and x}

    def halt(self) -> None:
        self._transport.halt()

    def _write_actions(self, actions: Actions) -> None:
        leaves = [
            np.frombuffer(data, x.dtype).reshape(x.shape) if isinstance(x, np.ndarray) else data
            for x, data in zip(self._transport.actions, actions, strict=True)
        ]
        write_actions(self._transport, slice(None), leaves)

    def changes(self) -> FieldDeltas:
        slot = self._transport.slot(0)
        totals = self._transport.buffers[f"{slot}/totals"][self._workers]
        return self._packer.changes(self._transport.whole[slot], totals)

    def resume(self, resumption: Resumption) -> None:
        """Workers build each command on the rows before it. With those put back, episodes go on
        counting, and the next step shows the loss as a local pool's would.
        """
        transport = self._transport
        for calls in resumption.calls:
            self.carry_out(CALL, calls)
        discovered, size = transport.buffers["discovered"], len(transport.env_ids)
        last = PackedFrame(transport.layout, discovered, size, resumption.rows)
        fields = {name: last.per_env(name) for name in transport.layout.slot_fields}
        wrappers = self._envs.by_worker(resumption.wrappers, everyone=True)
        requests = {
            worker: {name: x[envs.start : envs.stop] for name, x in fields.items()}
            | {"totals": last.totals[worker], "wrappers": wrappers[worker]}
            for worker, envs in enumerate(transport.shards)
        }
        transport.ask(RESUME, requests)
        transport.wait_idle(transport.everyone)
