"""Putting saved states on trial: a pickle can succeed, and still miss what an env goes on from.

In a fork, the envs themselves are played on with random actions. Then new envs are built, get the
states and the same actions, and must show the same. Whatever lies outside the envs, such as a
module's global, has moved on by then, so an env that depends on it shows that too.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import pickle
import random
import sys
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom.server.instances import global_generators
from envloom.server.instances.sandbox import in_a_fork
from envloom.server.shards.base import Shard
from envloom.server.shards.restore import shown_fields
from envloom.server.shards.scratch import double_of
from envloom.server.slots.rows import Rows
from envloom.server.state.loader import layers_of, plain_pickle
from envloom.shared.memory.control import LOAD, RESET, STEP_SOME, Start
from envloom.shared.memory.fields import Lifetime
from envloom.shared.memory.mailbox import Mailboxes, dumps
from envloom.shared.protocol.messages import Fault
from envloom.shared.saving.saved_env import Put, Shown
from envloom.shared.spaces.leaves import Leaf

_STEPS, _STEPS_AFTER_RESET, _SECONDS = 48, 16, 0.5
_PATIENCE = 10.0  # seconds, for one step or reset
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_DATA = (int, float, str, list, dict, set, np.ndarray, np.generic)


@dataclass
class Verdict:
    """A fork that died or hung has left the rest as it is."""

    shown: list[int] = field(default_factory=list)  # by the envs themselves, a digest for each step
    copied: list[int] = field(default_factory=list)  # the same by the new envs
    failure: str | None = None  # why the states did not load
    made_anew: set[str] | None = None  # the cores' attributes that a reset replaces
    outside: list[str] = field(default_factory=list)  # the globals that changed as the envs played
    cut_short: str | None = "its copy died or hung"

    @property
    def differs(self) -> bool:
        return self.failure is not None or differ(self.shown, self.copied)


def differ(one: list[int], other: list[int]) -> bool:
    return any(x != y for x, y in zip(one, other, strict=False))


class Trial:
    def __init__(self, shard: Shard, rows: Rows, states: dict[int, bytes]) -> None:
        self._shard, self._rows, self._envs = shard, rows, sorted(states)
        self._puts = {i: Put(state, Shown.AS_RESET) for i, state in states.items()}
        self._handles = [0] if shard.batched else self._envs
        self._building = shard.options.start_timeout or math.inf
        self._faults: list[Fault] = []
        self._slot = 0

    def run(self, *, originals: bool = True, copies: bool = True, lend: bool = False) -> Verdict:
        """With ``lend``, the new envs find the global generators as the originals did."""
        verdict = Verdict()
        for name, value in self._in_a_fork(self._work, originals, copies, lend):
            if name in ("shown", "copied"):
                getattr(verdict, name).append(value)
            elif name:
                setattr(verdict, name, value)
        return verdict

    def rehearse(self) -> dict[int, str]:
        """Load the states into the envs themselves. Returns why, for each that failed."""

        def work(shard: Shard) -> Iterator[tuple[float, Any]]:
            self._load(shard)
            yield 0, ("failed", {x.index: x.cause.message for x in self._faults})

        return dict(self._in_a_fork(work)).get("failed", {})

    def _in_a_fork(self, work: Any, *arguments: bool) -> Iterator[Any]:
        beat = self._shard.context.beat
        return in_a_fork(lambda: work(self._double(), *arguments), beat, self._building)

    def _double(self) -> Shard:
        def record_fault(fault: Fault) -> bool:
            self._faults.append(fault)
            return False

        marker = np.zeros(1, np.uint64).data
        return double_of(self._shard, self._rows.fields, self._rows.totals, marker, record_fault)

    def _work(
        self, shard: Shard, originals: bool, copies: bool, lend: bool
    ) -> Iterator[tuple[float, Any]]:
        generators, steps = global_generators.saved(), _STEPS
        yield _PATIENCE, ("", None)
        if originals:
            envs = [shard.envs[i].env for i in self._handles]
            outside, cores = _outside(envs), [layers_of(env)[-1] for env in envs]
            steps, deadline = 0, time.monotonic() + _SECONDS
            for digest in self._play(shard, range(_STEPS)):
                yield _PATIENCE, ("shown", digest)
                steps += 1
                if time.monotonic() > deadline:
                    break
            held = [dict(vars(core)) for core in cores]
            for digest in self._play_anew(shard, steps):
                yield _PATIENCE, ("shown", digest)
            kept = {k for x, old in zip(cores, held, strict=True) for k in _unreplaced(old, x)}
            yield _PATIENCE, ("made_anew", {name for old in held for name in old} - kept)
            changed = [name for name, now in _outside(envs).items() if outside.get(name) != now]
            yield self._building, ("outside", changed)
        if not copies:
            return
        for i in self._handles:
            shard.envs.handles[i], shard.envs.calls[i] = None, []
            shard.envs.log.forget(i)
            shard.envs[i]
        self._faults.clear()
        shard.pending.clear()
        self._load(shard)
        if self._faults:
            yield 0, ("failure", self._faults[0].cause.message)
            return
        if lend or not originals:
            global_generators.put_back(generators)
        for digest in itertools.chain(
            self._play(shard, range(steps)), self._play_anew(shard, steps)
        ):
            yield _PATIENCE, ("copied", digest)
        yield 0, ("cut_short", None)

    def _load(self, shard: Shard) -> None:
        self._command(shard, LOAD, self._puts)

    def _command(self, shard: Shard, operation: int, request: dict[Any, Any]) -> int:
        """Returns a digest of the envs' rows after it."""
        self._slot = 1 - self._slot
        shard.carry_out(operation | self._slot, request)
        rows, digest = shard.episodes.committed[self._slot], 0
        for name in shown_fields(shard.layout, Lifetime.DECISION, Lifetime.STEP):
            if not isinstance(values := rows.fields[name], Mailboxes):
                digest = zlib.crc32(values[self._envs].tobytes(), digest)
        return zlib.crc32(rows.fields["checksum"][self._envs].tobytes(), digest)

    def _play_anew(self, shard: Shard, steps: int) -> Iterator[int]:
        yield self._command(shard, RESET, dict.fromkeys(self._envs, Start()))
        yield from self._play(shard, range(_STEPS, _STEPS + min(steps, _STEPS_AFTER_RESET)))

    def _play(self, shard: Shard, steps: range) -> Iterator[int]:
        leaves = shard.layout.spec.action_leaves
        for step in steps:
            rng = np.random.default_rng(step)
            masks = shard.episodes.committed[self._slot].fields.get("masks")
            for leaf, target in zip(leaves, shard.actions, strict=True):
                _draw(leaf, target, self._envs, masks if len(leaves) == 1 else None, rng)
            yield self._command(shard, STEP_SOME, {"moving": self._envs})


def _draw(
    leaf: Leaf, target: Any, envs: list[int], masks: np.ndarray | None, rng: np.random.Generator
) -> None:
    if isinstance(leaf.space, spaces.Discrete):
        legal = True if masks is None else masks[envs]
        shape = (*target[envs].shape, min(int(leaf.space.n), 1 << 20))
        target[envs] = ((1 + rng.random(shape)) * legal).argmax(axis=-1) + leaf.space.start
        return
    space = copy.copy(leaf.space)
    space.seed(int(rng.integers(1 << 31)))
    for i in envs:
        target[i] = dumps(space.sample()) if leaf.opaque else space.sample()


def _unreplaced(old: dict[str, Any], core: Any) -> set[str]:
    return {name for name, value in old.items() if vars(core).get(name) is value}


def _outside(envs: list[Any]) -> dict[str, object]:
    """The data in the classes of the envs' layers, and in those classes' modules."""
    found: dict[str, object] = {}
    classes = {kind for env in envs for layer in layers_of(env) for kind in type(layer).__mro__}
    for kind in classes:
        holders = {kind.__name__: kind, kind.__module__: sys.modules.get(kind.__module__)}
        for title, holder in holders.items():
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                label = f"{title}.{name}"
                if isinstance(value, _DATA) and not name.startswith("__"):
                    found[label] = plain_pickle(value)
                elif isinstance(value, _GENERATORS):
                    with contextlib.suppress(NotImplementedError):  # of a SystemRandom
                        found[label] = pickle.dumps(value)
    return found
