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
from envloom.shared.memory.mailbox import dumps

ROLL, CHUNK = 0, 1  # a whole rollout or chunk: commands for a group, though not for a worker
Entries = Mapping[int, Start | Call]  # for some envs of the group
Actions = list[Any]  # per leaf: an array's bytes, or a pickle for each env


class Resumption(NamedTuple):
    """What a group that replaces a lost one is told."""

    rows: FieldDeltas  # the last that the learner saw
    calls: list[Entries]  # commands that make the learner's settings again


class WorkerGroup:
    def __init__(self, connection: Connection, workers: range) -> None:
        self._transport = transport = LocalTransport(connection, workers)
        self._workers = slice(workers.start, workers.stop)
        self._envs = Addresses(transport.env_ids, transport.shards, synchronous=True, agents=False)
        self._packer = Packer(transport.layout)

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
        requests = {
            worker: {name: x[envs.start : envs.stop] for name, x in fields.items()}
            | {"totals": last.totals[worker]}
            for worker, envs in enumerate(transport.shards)
        }
        transport.ask(RESUME, requests)
        transport.wait_idle(transport.everyone)
