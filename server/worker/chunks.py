"""A worker's part in a chunk: it gives itself each step after the first."""

import pickle

from envloom.server.shards.base import Shard
from envloom.server.slots.rows import Rows, bytes_of
from envloom.shared.memory.chunk import MOVING, STOPPED_INVALID, STOPPED_VALID, ChunkTables
from envloom.shared.memory.control import (
    CALL,
    CHUNK_END,
    GOES_ON,
    NEXT_COMMAND,
    RESET,
    STEP,
    STEP_SOME,
    Control,
)
from envloom.shared.memory.info_codec import Infos, decode_infos
from envloom.shared.memory.mailbox import dumps
from envloom.shared.memory.rollout import RolloutMemory
from envloom.shared.speedups import all_zero, copy_all


class Chunks:
    """It keeps nothing of a chunk itself, so a worker that replaces another can go on with one."""

    def __init__(self, shard: Shard, words: Control, memory: RolloutMemory) -> None:
        self._index, self._buffers, self._memory = shard.context.worker, shard.buffers, memory
        self._commands, self._notices = words.commands.data, words.notices[self._index].data
        self._committed, self._orders = shard.episodes.committed, shard.buffers["orders"]
        self._order = b""

    def go_on(self, last: int) -> None:
        """Gives the command that follows ``last``."""
        if self._orders[self._index] != self._order:
            self._read_order()
        rows, end = self._committed[last & 1], self._notices[CHUNK_END]
        sequence = last - last % NEXT_COMMAND + NEXT_COMMAND
        left = (end - sequence) // NEXT_COMMAND + 1  # steps
        step, slot = len(self._tables.rewards) - left, 1 - rows.slot
        self._tables.rewards[step - 1] = rows.fields[self._rewards]
        copy_all(self._action_copies[step])
        word = sequence | STEP | slot | GOES_ON * (left > 1)
        if 0 in rows.valid or not all_zero([rows.terminated, rows.truncated]):
            if moving := self._stop_some(rows, step - 1):
                word, request = word ^ STEP | STEP_SOME, {"moving": moving}
            else:  # it must still end in the same slot as the other workers
                word, request = end | (RESET | slot if left & 1 else CALL | rows.slot), {}
            self._buffers["requests"][self._index] = pickle.dumps(request)
        self._commands[self._index] = word

    def _stop_some(self, rows: Rows, step: int) -> list[int]:
        """Keep what a held row will no longer show. Returns the envs that go on."""
        stops, envs = self._tables.stops, range(len(rows.valid))
        moving = [i for i in envs if rows.valid[i] and not (rows.terminated[i] | rows.truncated[i])]
        for i in set(envs).difference(moving):
            self._tables.rewards[step, i] = 0
        if new := {i for i in envs if stops[i] == MOVING}.difference(moving):
            self._keep_infos(rows, new)
        for i in new:
            stops[i] = STOPPED_VALID if rows.valid[i] else STOPPED_INVALID
        return moving

    def _keep_infos(self, rows: Rows, envs: set[int]) -> None:
        blobs, outcomes = (rows.step_infos[0], rows.reset_infos[0]), self._buffers["outcomes"]
        if any(blobs):
            earlier = outcomes[self._index]
            kept: tuple[Infos, Infos] = pickle.loads(earlier) if earlier else ({}, {})
            for infos, blob in zip(kept, blobs, strict=True):
                infos.update({i: x for i, x in decode_infos(blob).items() if i in envs})
            outcomes[self._index] = dumps(kept)

    def _read_order(self) -> None:
        layout, order = self._buffers.layout, self._orders[self._index]
        envs = layout.shards[self._index]
        self._tables = ChunkTables(layout, self._memory, pickle.loads(order), envs)
        self._rewards = "vector.rewards64" if layout.spec.reward_shape else "rewards64"
        leaves = list(zip(self._buffers.actions(envs), self._tables.actions, strict=True))
        self._action_copies = [
            [(bytes_of(target), bytes_of(table[step])) for target, table in leaves if target.size]
            for step in range(len(self._tables.rewards))
        ]
        self._order = order
