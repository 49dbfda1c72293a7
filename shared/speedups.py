"""The loops of a step. Where ``_speedups.c`` could be compiled, its twins take their place.

In Python they cost as much as a small env's step. ``ENVLOOM_PORTABLE=1`` keeps them even so.
"""

import contextlib
import importlib
import select
import struct
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from os import read, sched_yield
from time import perf_counter_ns
from typing import Any, NamedTuple

import numpy as np

from envloom.shared import system

Pairs = list[tuple[memoryview, memoryview]]  # of bytes: a target, and its source
Arrays = tuple[np.ndarray, ...]
Infos = dict[int, dict[Any, Any]]  # by index within the shard; empty dicts are left out


class Stepper(NamedTuple):
    step: Callable[[Any], Any]
    # Where the outermost wrapper is Gymnasium's TimeLimit: what it calls, and its attributes.
    inner_step: Callable[[Any], Any] | None = None
    time_limit: dict[str, Any] | None = None


class InfoTable(NamedTuple):
    """The plain numbers with which a shard's infos begin."""

    keys: tuple[str, ...]
    types: tuple[type, ...]
    codes: str  # struct's
    head: bytes  # which tells a reader the keys and the types


fence = system.memory_fence


def publish(words: memoryview, word: int, flags: memoryview, /) -> bool:
    """Set all the words in one store, between the fences of ``doorbell``. True if a flag is set."""
    if not system.ORDERS_MEMORY:
        fence()
    words.cast("B")[:] = word.to_bytes(8, sys.byteorder) * len(words)
    fence()
    return any(flags)


def poll_word(words: Iterable[int], past: int, patience_ns: int, /) -> bool:
    """Yield the core until all the unsigned words are above ``past``. False if not in time."""
    deadline = perf_counter_ns() + patience_ns
    while True:
        sched_yield()
        if perf_counter_ns() > deadline:
            return False
        if min(words) > past:
            return True


def sleep_on_word(word: memoryview, past: int, flag: memoryview, bell: int, ms: int, /) -> bool:
    """Sleep at a doorbell until the word rises above ``past``, with the flag set meanwhile.

    False if the bell has not rung for so long, or has no writer, or a signal has come.
    """
    poller, flag[0] = select.poll(), 1
    poller.register(bell, select.POLLIN)
    fence()
    with contextlib.suppress(BlockingIOError):  # a signal handler has waited here meanwhile
        while word[0] <= past and poller.poll(ms) and read(bell, 256):
            pass
    flag[0] = 0
    return word[0] > past


def read_field(frame_of: Callable[[Any], Any], name: str, batch: object, /) -> Any:
    """Return a batch's field. The twin looks in its frame's ``rows`` and ``copiers`` by itself."""
    return frame_of(batch).per_row(name)


def all_zero(views: list[memoryview], /) -> bool:
    return not b"".join(views).strip(b"\0")


def copy_all(pairs: Pairs, /) -> None:
    for target, source in pairs:
        target[:] = source


def record(rings: Pairs, entry: int, /) -> None:
    """Copy each source into that entry of its ring."""
    for ring, source in rings:
        start = entry * len(source)
        ring[start : start + len(source)] = source


def copy_step(pairs: list[tuple[np.ndarray, np.ndarray]], step: int, /) -> None:
    """Copy each source, which is not empty, to that step of its target."""
    for target, source in pairs:
        target[step] = source


def copy_row(pairs: list[tuple[Any, Any]], rows: int | np.ndarray, /) -> None:
    """Copy a row, or an array of rows, from each source to its target. None gives zeros."""
    for target, source in pairs:
        target[rows] = 0 if source is None else source[rows]


def store_array(target: np.ndarray, values: Any, /) -> bool:
    """True if ``values`` is now in ``target``, which is for an array that fits with no checks.

    The compiled twin also takes float32 for float64. It is quick with a narrow table in Fortran's
    order, as NumPy simulators give, and declines other orders.
    """
    fits = type(values) is np.ndarray and values.shape == target.shape
    if fits := fits and values.dtype == target.dtype:
        target[...] = values
    return fits


def find_rows(one: np.ndarray, other: np.ndarray, least: int, room: np.ndarray, /) -> np.ndarray:
    """The rows in which two arrays of bytes, or'ed, reach ``least``. They may lie in ``room``."""
    return np.flatnonzero(one | other >= least)


def share_out(rings: list[np.ndarray], held: np.ndarray, steps: int, /) -> None:
    """Move each env's part of a ring's last entry to that env's own step, going round the rest."""
    for ring in rings:
        ring[(steps - held) % (len(ring) - 1), np.arange(len(held))] = ring[-1]


def digest(words: np.ndarray, weights: np.ndarray, out: np.ndarray, /) -> None:
    """The wrapping dot product of each row of unsigned words with the weights."""
    words.dot(weights, out)


def store_clean(row: np.ndarray | None, obs: Any, /) -> bool:
    """True if ``obs`` is now in ``row``, and is known to be exact and free of NaN."""
    if row is None or type(obs) is not np.ndarray or obs.dtype != row.dtype:
        return False
    if obs.shape != row.shape or (obs.dtype.kind == "f" and np.isnan(obs).any()):
        return False
    row[...] = obs
    return True


def account(before: Arrays, out: Arrays, floats: list[np.ndarray], /) -> bool:
    """Bring each row's counts up to date with its reward.

    True if a reward may not fit a float32, or one of ``floats`` holds NaN.
    """
    phases, old_returns, old_lengths, old_ids = before
    rewards, returns, lengths, ids, rounded = out
    fresh = (phases == 1).nonzero()[0]
    with np.errstate(all="ignore"):  # an env may have turned NumPy's errors on
        np.add(old_returns, rewards, returns)
        np.add(old_lengths, 1, lengths)
        np.add(old_ids, 1, ids)
        returns[fresh], lengths[fresh], rounded[...] = rewards[fresh], 1, rewards
        # A sum of squares is NaN only if a term is, and is far quicker than `isnan().any()`.
        return not rewards.dot(rewards) < 1e76 or any(np.isnan(x.dot(x)) for x in floats)


def count_episodes(arrays: Arrays, rows: int | np.ndarray, /) -> None:
    """Add the episodes that ended in these rows to the totals, and to the rows of the book.

    Such a row has a count, the step of the last entry, and the sums of returns and lengths. Then
    comes a ring of the latest returns and lengths. A step that is taken again is entered once.
    """
    returns, lengths, totals, book = arrays
    for i in [rows] if isinstance(rows, int) else rows.tolist():
        row, figures = book[i], (returns[i], lengths[i])
        totals[2:5] += (1, *figures)
        if row[1] != totals[1]:
            place = 4 + int(2 * row[0]) % (len(row) - 4)
            row[1], row[place : place + 2] = totals[1], figures
            row[:4] += (1, 0, *figures)


def step_envs(
    indices: list[int],
    steppers: list[Stepper],
    actions: Sequence[Any] | np.ndarray,
    marker: memoryview,
    out: tuple[list[np.ndarray | None], np.ndarray, np.ndarray, np.ndarray],
    ended: list[int],
    infos: Infos,
    take: Callable[[int, Any], None],
    fail: Callable[[int, BaseException], None],
    /,
) -> None:
    """Step these envs, with the marker on each in turn, and have each result taken.

    The compiled twin does for results of the usual types what ``take`` does: it stores them in
    ``out`` (observations, rewards and the two flags), and adds to ``ended`` and ``infos``.
    """
    for i in indices:
        marker[0] = i
        try:
            result = steppers[i].step(actions[i])
        except BaseException as error:
            fail(i, error)
        else:
            take(i, result)


def call_with(
    own: list[Any], of_random: dict[str, Any], function: Callable[..., Any], /, *args: Any
) -> Any:
    """Calls the function with an env's own global generators, and keeps what it does to them.

    ``own`` has the live places, the env's bytes for them, and its ``gauss_next``. The compiled twin
    looks only at a place's first and last 32 bytes, where any use of a generator shows.
    """
    (places, saved, of_random["gauss_next"]), start = own, 0
    for live in places:
        live[:] = saved[start : (start := start + len(live))]
    try:
        return function(*args)
    finally:
        own[1:] = bytearray().join(places), of_random["gauss_next"]


def pack_rows(infos: Infos, table: InfoTable, /) -> tuple[bytes, list[tuple[int, int]]]:
    """A row for each dict that begins as the table does: its index, then those values.

    Also, for each dict that has more, its index and how many of its items the table has.
    """
    keys, types, codes, _ = table
    rows, others, pack, width = [], [], struct.Struct(f"=I{codes}").pack, len(keys)
    for i, info in infos.items():
        values, taken = tuple(islice(info.values(), width)), 0
        if tuple(islice(info, width)) == keys and tuple(map(type, values)) == types:
            with contextlib.suppress(struct.error):  # an integer past 64 bits
                rows.append(pack(i, *values))
                taken = width
        if taken < len(info):
            others.append((i, taken))
    return b"".join(rows), others


def put_table(infos: Infos, table: InfoTable, cell: memoryview, /) -> bool:
    """Make these infos a mailbox cell's message, if the table has all of them and surely fits."""
    rows, others = pack_rows(infos, table)
    size = 8 + len(table.head)
    if others or 8 + size + len(infos) * (4 + 8 * len(table.keys)) > len(cell):
        return False
    data = struct.pack("=QII", size + len(rows), len(table.head), len(rows)) + table.head + rows
    cell[: len(data)] = data
    return True


_TWINS = (
    *("fence", "publish", "poll_word", "all_zero", "copy_all", "record", "digest", "copy_row"),
    *("store_clean", "account", "count_episodes", "step_envs", "pack_rows", "copy_step"),
    *(
        "call_with",
        "share_out",
        "store_array",
        "find_rows",
        "put_table",
        "read_field",
        "sleep_on_word",
    ),
)
IN_PYTHON = {name: globals()[name] for name in _TWINS}
COMPILED = False
with contextlib.suppress(ModuleNotFoundError):
    if not system.PORTABLE:
        _compiled = importlib.import_module("envloom.shared._speedups")
        globals().update({name: getattr(_compiled, name) for name in _TWINS}, COMPILED=True)
