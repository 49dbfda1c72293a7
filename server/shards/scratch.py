"""A shard's double: the same envs, stepped by the same code, into memory of its own."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from envloom.server.shards.base import Shard
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.fields import Values
from envloom.shared.protocol.messages import Fault


def double_of(
    shard: Shard,
    fields: Mapping[str, Values],
    totals: Sequence[float],
    marker: memoryview,
    record_fault: Callable[[Fault], bool],
) -> Shard:
    """Both its slots hold these rows."""
    context = dataclasses.replace(
        shard.context, marker=marker, record_fault=record_fault, catches_up=True
    )
    double = type(shard)(context, shard.envs, Buffers.scratch(shard.layout, context.envs))
    double.extras.follow(shard.extras)
    double.pending = dict(shard.pending)
    for out in double.episodes.slots:
        double.episodes.load(out, slice(None), fields)
        out.totals[:] = np.array(totals).data
        double.episodes.keep(out)
    double.take_stock(double.episodes.committed[0])
    return double
