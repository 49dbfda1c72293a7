"""How a learner and its workers meet for a chunk: several steps for one command.

The learner leaves all the actions in a table, and gives the first step with ``GOES_ON`` set. A
worker that has committed such a command gives itself the next, until one lacks that bit. Each is an
ordinary command, so faults, the journal and standbys know nothing of chunks.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from envloom.shared.memory.buffers import Regions
from envloom.shared.memory.fields import Field
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.memory.rollout import RolloutMemory

MAX_HORIZON = 4096
MOVING, STOPPED_VALID, STOPPED_INVALID = 0, 1, 2


class ChunkOrder(NamedTuple):
    """Where a chunk's tables are. It serves chunk after chunk of one horizon."""

    stretch: range
    horizon: int
    envs: range  # of the lease, within the server


class ChunkTables:
    """Some envs' part of a chunk's tables."""

    def __init__(
        self, layout: MemoryLayout, memory: RolloutMemory, order: ChunkOrder, envs: range
    ) -> None:
        size, spec = (order.horizon, len(order.envs)), layout.spec
        fields = [Field("", x.dtype, (*size, *x.shape)) for x in spec.action_leaves]
        fields += [
            Field("", np.float64, (*size, *spec.reward_shape)),
            Field("", np.uint8, size[1:]),
        ]
        regions = Regions(fields)
        whole = memory.take(order.stretch, regions.size)
        *actions, rewards, stops = (
            whole[start : start + length].view(field.dtype).reshape(field.shape)
            for field, start, length in regions.places
        )
        own = slice(envs.start - order.envs.start, envs.stop - order.envs.start)
        self.actions = [x[:, own] for x in actions]  # for each leaf, [step, env, ...]
        self.rewards = rewards[:, own]  # of every step but an env's last, which is in its row
        self.stops = stops[own]  # a held row is not valid, so this keeps whether it was
        self.results = whole[regions.places[-2][1] :]  # both, for the learner to clear
