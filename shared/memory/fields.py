"""The fields of an output slot. To add one, add a line here and a reader to ``Batch``."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from envloom.shared.options import Options
from envloom.shared.spaces.leaves import OPAQUE
from envloom.shared.spaces.spec import Spec

MAX_REWARD_COMPONENTS = 32
Values: TypeAlias = Any  # of one field: an array or pickles, as the user's spaces decide


class Phase(IntEnum):
    """Where an env stands after a command. Reports store these numbers."""

    RUNNING = 0
    FRESH = 1  # reset, and not yet stepped
    ENDED = 2  # waits for its reset
    BROKEN = 3  # ended by a fault, so the next episode needs a seed of its own
    RETIRED = 4
    UNSTARTED = 5


class Total(IntEnum):
    """A shard's running totals. They sit in the slot, so that they commit with it.

    ``count_episodes`` in the speedups relies on the numbers of STEPS to LENGTH.
    """

    COMMANDS = 0  # steps and resets
    STEPS = 1
    EPISODES = 2
    RETURN = 3
    LENGTH = 4
    I16_OVERFLOWS = 5
    EVENT_OVERFLOWS = 6
    ANCHORED_AT = 7  # STEPS when a vector env, which has one anchor for all its envs, got it
    HELD = 8  # how many times an env sat out one of the STEPS
    EARLIER_STEPS = 9  # of the run that a checkpoint came from


class Discovered(IntEnum):
    """What shows only once an env has run, and tells the client which fields are in use."""

    MASKS = 0
    REWARD_COMPONENTS = 1  # how many
    EXTRAS = 2  # anything beyond observations and rewards


class Lifetime(Enum):
    """How long a field's value holds, and so what a row shows when its env does not step."""

    DECISION = auto()  # until the env moves on
    STEP = auto()  # zero in a row with no step, but a reset of other envs repeats it
    BATCH = auto()  # never repeated
    EPISODE = auto()  # changed only as an episode begins, or never
    FINAL = auto()  # set only where an episode ended
    DERIVED = auto()  # worked out from other fields


@dataclass(frozen=True)
class Field:
    """An array, or with an object dtype, mailboxes that hold ``inline`` bytes before they spill."""

    name: str
    dtype: DTypeLike
    shape: tuple[int, ...] = ()
    lifetime: Lifetime = Lifetime.EPISODE
    fill: int = 0
    inline: int = 248
    per_agent: bool = False
    readonly: bool = False  # for the learner

    @property
    def has_copy(self) -> bool:
        """A learner may write to it and the server reads it again, so the server keeps a copy."""
        read_again = self.lifetime in (Lifetime.DECISION, Lifetime.STEP)
        return read_again and not self.readonly and np.dtype(self.dtype) != OPAQUE


def slot_fields(
    spec: Spec, options: Options, columns: Mapping[str, str], mask_width: int
) -> Iterator[Field]:
    """One entry per env in each of the two output slots."""
    decision, step, batch, _, final, derived = (partial(Field, lifetime=x) for x in Lifetime)
    states = [("", decision), ("final_", final)]
    for prefix, state in states[: 1 + (options.autoreset == "same_step")]:
        for k, leaf in enumerate(spec.obs_leaves):
            yield state(f"{prefix}obs.{k}", leaf.dtype, leaf.shape, per_agent=True)
            if options.layout == "minimal_i16" and leaf.dtype.kind in "iu":
                yield derived(f"{prefix}obs_i16.{k}", np.int16, leaf.shape, per_agent=True)
        if mask_width:
            yield state(f"{prefix}masks", bool, (mask_width,), fill=1, per_agent=True)
        yield state(f"{prefix}actor", np.int8, readonly=True)
    if mask_width and options.mask_format == "bits":
        yield derived("mask_bits", np.uint64, (-(-mask_width // 64),), per_agent=True)
    for prefix in ("", "agent.") if spec.agents else ("",):
        each = bool(prefix)
        yield step(f"{prefix}rewards", np.float32, per_agent=each)
        yield step(f"{prefix}rewards64", np.float64, per_agent=each, readonly=True)
        yield step(f"{prefix}terminated", bool, per_agent=each)
        yield step(f"{prefix}truncated", bool, per_agent=each)
        yield batch(f"{prefix}valid", bool, per_agent=each)
        yield step(f"{prefix}episode_return", np.float64, per_agent=each, readonly=True)
        yield step(f"{prefix}episode_length", np.uint32, per_agent=each, readonly=True)
    if shape := spec.reward_shape:  # batches show these, and the fields above hold their sums
        yield step("vector.rewards", np.float32, shape)
        yield step("vector.rewards64", np.float64, shape, readonly=True)
        yield step("vector.episode_return", np.float64, shape, readonly=True)
    for k, leaf in enumerate(spec.action_leaves):
        yield step(f"actions.{k}", leaf.dtype, leaf.shape, per_agent=True, readonly=True)
    yield step("engine_status", np.uint8)
    yield step("last_actor", np.int8, readonly=True)
    yield decision("decision_kind", np.int8, fill=-1, readonly=True)
    yield decision("decision_id", np.uint32, readonly=True)
    yield Field("episode_index", np.uint32, readonly=True)
    yield batch("step_episode", np.uint32, readonly=True)  # that index before any autoreset
    yield Field("episode_seed", np.uint64, readonly=True)
    yield Field("env_id", np.uint32, readonly=True)
    yield Field("spec_hash", np.uint64, readonly=True)
    yield Field("phase", np.uint8, fill=Phase.UNSTARTED, readonly=True)
    yield Field("anchor_side", np.uint8)  # which of the env's two anchors is its episode's
    yield Field("checksum", np.uint32)  # of what the env has shown that the journal does not hold
    yield Field("seed_origin", np.uint64, (3,))  # the last seed given, in which episode, to whom
    yield Field("held", np.int64)  # how many of its shard's steps the env has sat out
    for key, name in columns.items():
        dtype = np.dtype(name)
        yield step(f"column.{key}", dtype.base, dtype.shape, per_agent=True)
    if spec.seats:
        yield step("seat_rewards", np.float32, (spec.seats,))
        yield step("seat_returns", np.float64, (spec.seats,), readonly=True)  # for stats
    if spec.agents:
        yield Field("agent_id", np.uint32, per_agent=True, readonly=True)
        yield decision("needs_action", bool, per_agent=True, readonly=True)
    debug = options.layout == "debug"
    if debug:
        yield step("reward_components", np.float32, (MAX_REWARD_COMPONENTS,), per_agent=True)
    if debug or options.fingerprint_every:
        for kind in ("state", "events", "mask"):
            yield batch(f"{kind}_fingerprint", np.uint64, per_agent=kind == "mask")
    if debug or options.event_capacity:
        yield batch("event_counts", np.uint16, per_agent=True)
        yield batch("event_codes", np.uint32, (options.event_capacity,), per_agent=True)
    if options.event_capacity:
        yield batch("events", OPAQUE, inline=1016)
