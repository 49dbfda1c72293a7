"""The learner's side of a chunk: checking its actions, and its tables in shared memory."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from envloom.client.core.rollouts.outputs import without_tensors
from envloom.client.frames import INFO_KINDS
from envloom.shared.errors import UsageError
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.chunk import MAX_HORIZON, MOVING, STOPPED_VALID, ChunkOrder, ChunkTables
from envloom.shared.memory.info_codec import InfoEncoder, decode_infos
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.memory.rollout import RolloutMemory
from envloom.shared.spaces.casting import exact_array


def chunk_columns(layout: MemoryLayout, rows: int, actions: Any) -> list[np.ndarray]:
    """Check a chunk's actions, and return each leaf's as ``[rows, horizon, ...]``."""
    spec = layout.spec
    if layout.is_batched:
        raise UsageError("step_chunk must hold an env whose episode ends, and a batched env cannot")
    if spec.agents or spec.seats:
        raise UsageError("step_chunk is for one player: in a game, the others act in between")
    if layout.options.event_capacity:
        raise UsageError("step_chunk would lose the events of all but its last step")
    given, columns = without_tensors(actions), list[np.ndarray]()
    for leaf in spec.action_leaves:
        what, values = leaf.label("actions"), leaf.pick(given, "actions")
        if leaf.opaque:
            raise ValueError(f"step_chunk needs actions of fixed size but has {spec.summary()}")
        shape = np.shape(columns[0] if columns else values)
        if len(shape) < 2 or not 1 <= shape[1] <= MAX_HORIZON:
            raise ValueError(
                f"{what}: expected the shape [rows, horizon, ...], with a horizon of 1 to "
                f"{MAX_HORIZON:,}, but received {shape}"
            )
        columns.append(exact_array(values, leaf.dtype, (rows, shape[1], *leaf.shape), what))
    return columns


class ChunkOrders:
    """Places a lease's chunks, and completes the rows that each one leaves."""

    def __init__(self, buffers: Buffers, lease: range, memory: RolloutMemory) -> None:
        self._buffers, self._lease, self._memory = buffers, lease, memory
        self._shards = buffers.layout.shards[lease.start : lease.stop]
        self._envs = range(self._shards[0].start, self._shards[-1].stop)
        self._orders, self._outcomes = (buffers.part(x, lease) for x in ("orders", "outcomes"))
        self._actions, self._horizon, self._order = buffers.actions(self._envs), 0, b""

    def place(self, columns: Sequence[np.ndarray]) -> None:
        """Write all that the workers will read, and the first step's actions."""
        horizon = columns[0].shape[1]
        if horizon != self._horizon or self._orders[0] != self._order:  # a rollout's may be there
            self._horizon = 0
            order = ChunkOrder(self._memory.stretches(self._lease).chunk, horizon, self._envs)
            self._tables = ChunkTables(self._buffers.layout, self._memory, order, self._envs)
            self._order = pickle.dumps(order)
            for worker in range(len(self._lease)):
                self._orders[worker] = self._order
            self._horizon = horizon
        for worker in range(len(self._lease)) if any(self._outcomes.sizes) else ():
            self._outcomes[worker] = b""
        self._tables.results.fill(0)
        for column, table, first in zip(columns, self._tables.actions, self._actions, strict=True):
            table.swapaxes(0, 1)[...] = column
            first[...] = table[0]

    def complete(self, field: Callable[[str], Any], slot: int, workers: range) -> None:
        """Give some workers' rows the sum of their rewards, and held rows what they lost."""
        first, tables = self._envs.start, self._tables
        own = slice(self._shards[workers[0]].start - first, self._shards[workers[-1]].stop - first)
        prefix = "vector." if self._buffers.layout.spec.reward_shape else ""
        rewards, stops = tables.rewards[:, own], tables.stops[own]
        rewards[-1] = field(f"{prefix}rewards64")
        field(f"{prefix}rewards")[...] = np.add.reduce(rewards)
        if stops.tobytes().count(MOVING) < len(stops):
            valid = field("valid")
            valid |= stops == STOPPED_VALID
        for worker in workers:
            if self._outcomes.sizes[worker]:
                for kind, infos in zip(
                    INFO_KINDS, pickle.loads(self._outcomes[worker]), strict=True
                ):
                    box, cell = self._buffers[f"{slot}/{kind}"], self._lease[worker]
                    box[cell] = InfoEncoder().encode(decode_infos(box[cell]) | infos)
