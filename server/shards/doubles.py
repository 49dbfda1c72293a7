"""A shard's double steps the same envs by the same code, into rows that are then compared."""

import dataclasses
import pickle
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from envloom.server.instances.player import diverged
from envloom.server.shards.base import Shard
from envloom.server.slots.rows import Rows
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.fields import Lifetime, Values
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.memory.mailbox import Mailboxes
from envloom.shared.protocol.messages import Fault


def double_of(
    shard: Shard,
    fields: Mapping[str, Values],
    totals: Sequence[float],
    marker: memoryview,
    record_fault: Callable[[Fault], bool],
) -> Shard:
    """Returns one with memory of its own, whose slots both hold these rows."""
    context = dataclasses.replace(
        shard.context, marker=marker, record_fault=record_fault, catches_up=True
    )
    double = type(shard)(context, shard.envs, Buffers.scratch(shard.layout, context.envs))
    double.extras.discover(shard.extras.discovered())
    double.pending = dict(shard.pending)
    for out in double.episodes.slots:
        double.episodes.load(out, slice(None), fields)
        out.totals[:] = np.array(totals).data
        double.episodes.keep(out)
    double.take_stock(double.episodes.committed[0])
    return double


def shown_fields(layout: MemoryLayout, *lifetimes: Lifetime) -> list[str]:
    fields = layout.slot_fields.values()
    return [x.name for x in fields if x.lifetime in lifetimes and x.name != "anchor_side"]


def differences(new: Rows, old: Rows, names: list[str], envs: range) -> dict[int, str]:
    """Says why it is lost, for each env whose rows differ in any bit."""
    found: dict[int, str] = {}
    for name in reversed(names):
        one, other = new.fields[name], old.fields[name]
        if isinstance(one, Mailboxes):
            rows = [i for i in envs if not _same_pickles(one[i], other[i])]
        else:
            part = slice(envs.start, envs.stop)
            rows = (np.flatnonzero(differing(one[part], other[part])) + envs.start).tolist()
        found |= dict.fromkeys(rows, diverged(name))
    return found


def differing(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Tells which entries of the first axis differ. NaN equals itself here."""
    first, second = (
        np.ascontiguousarray(x).reshape(len(x), -1).view(np.uint8) for x in (one, other)
    )
    return (first != second).any(axis=1)


def _same_pickles(one: bytes, other: bytes) -> bool:
    if one == other or not (one and other):
        return one == other
    return data_equivalence(pickle.loads(one), pickle.loads(other), exact=True)
