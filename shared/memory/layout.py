"""Where everything of one pool lies in shared memory. Both sides derive it from the envs' spec."""

import dataclasses
import math
from collections.abc import Iterator

import msgspec
import numpy as np

from envloom.shared.errors import Refused
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.memory.fields import Discovered, Field, Total, slot_fields
from envloom.shared.options import Options, ResolvedOptions
from envloom.shared.spaces.leaves import OPAQUE, Leaf
from envloom.shared.spaces.masks import MAX_ID_ACTIONS, MaskShape
from envloom.shared.spaces.spec import Spec

MAX_MASK_WIDTH = 1 << 20
NESTED_ASIDES = 4  # a signal handler may save in the midst of a save
RECENT_EPISODES = 100  # at least so many are behind `recent_return`
_JOURNAL_BYTES = 16 << 20  # for envs with no time limit
_JOURNAL_BYTES_WITH_LIMIT = 256 << 20
_SPARES = (64 << 20, 8192), (8 << 20, 32_768)  # bytes and steps; a small pool steps more often
_VECTOR_ROWS = 64
_PICKLE_CELL = 256  # in the journal, with its header. A longer pickle spills, into whole pages.
_JOURNAL_STEPS = 32_768  # above Atari's 27,000


def digest_dtype(leaf: Leaf, agents: int = 0) -> np.dtype:
    """The widest word into which one env's part of an observation leaf divides."""
    size = leaf.dtype.itemsize * math.prod(leaf.shape) * max(agents, 1)
    return np.dtype(f"u{math.gcd(size, 8)}")


class MemoryLayout:
    """The fields of one pool, with the options that depend on the envs resolved."""

    def __init__(self, spec: Spec, options: ResolvedOptions, first_env_id: int = 0) -> None:
        self.spec = spec
        self.first_env_id = first_env_id
        self.is_batched = spec.batched
        self.agent_shape = (len(spec.agents),) if spec.agents else ()
        self.columns = {**spec.columns, **(options.columns or {})}
        width = MaskShape(spec.action_space).width
        wanted = options.layout != "minimal_nomask" or options.check_actions
        self.mask_width = width if wanted and width <= MAX_MASK_WIDTH else 0
        _refuse_misfits(spec, options, width)
        if options.journal_size is None:
            options = dataclasses.replace(options, journal_size=self._journal_size(options))
        autoreset = options.autoreset or spec.autoreset or "same_step"
        self.options = dataclasses.replace(options, autoreset=autoreset)
        self.journal_size = self.options.journal_size or 0
        # Room for the steps since a standby's fork, and for episodes since a captured state.
        shown = 0 if spec.saves_as_one else 9 + 8 * len(spec.obs_leaves)
        step = max((self._action_bytes() + shown) * options.num_envs, 1)
        self.journal_spare = max(16, *(min(steps, size // step) for size, steps in _SPARES))
        self.same_step = autoreset == "same_step"
        fields = slot_fields(spec, self.options, self.columns, self.mask_width)
        self.slot_fields = {field.name: field for field in fields}
        only = spec.obs_leaves[0] if len(spec.obs_leaves) == 1 else None
        narrowed = options.layout == "minimal_i16"
        self.plain_obs = bool(only and not (only.path or only.opaque or narrowed))
        shape = [options.layout, options.mask_format, sorted(self.columns.items())]
        self.episode_books = [f"episode_book.{seat}" for seat in range(spec.seats or 1)]
        self.spec_hash = hash_bytes(msgspec.msgpack.encode([spec.identity(), shape], enc_hook=str))

    @property
    def shards(self) -> list[range]:
        return self.options.shards()

    def shown(self, name: str) -> Field | None:
        """The field that a batch shows under this name."""
        fields = self.slot_fields
        return fields.get(f"agent.{name}") or fields.get(f"vector.{name}") or fields.get(name)

    def _action_bytes(self) -> int:
        leaves = self.spec.action_leaves
        row = sum(
            _PICKLE_CELL if x.opaque else x.dtype.itemsize * math.prod(x.shape) for x in leaves
        )
        return row * math.prod(self.agent_shape)

    def _journal_size(self, options: Options) -> int:
        spec, row = self.spec, self._action_bytes()
        if spec.saves_as_one:  # a vector env is checkpointed, so a short ring does
            return max(16, min(1000, 2 * _JOURNAL_BYTES // max(row * options.num_envs, 1)))
        step = (row + 8 * len(spec.obs_leaves)) * options.num_envs
        most = min(1 << 20, _JOURNAL_BYTES_WITH_LIMIT // max(step, 1))
        if spec.time_limit and not spec.some_unlimited:
            return max(1, min(spec.time_limit, most))
        floor = min(max(1000, spec.time_limit or 0), most)
        return max(1, floor, min(_JOURNAL_STEPS, _JOURNAL_BYTES // max(step, 1)))

    def regions(self) -> Iterator[Field]:
        """What the learner and the server share, with full shapes."""
        num_envs, workers = self.options.num_envs, len(self.shards)
        yield from (self._in_both_slots("slots", field) for field in self.slot_fields.values())
        for k, leaf in enumerate(self.spec.action_leaves):
            yield Field(f"actions.{k}", leaf.dtype, (num_envs, *self.agent_shape, *leaf.shape))
        info_bytes = min(4088 + 128 * len(self.shards[0]), 65_528)
        for slot in (0, 1):
            yield Field(f"{slot}/totals", np.float64, (workers, len(Total)))
            yield Field(f"{slot}/step_infos", OPAQUE, (workers,), inline=info_bytes)
            yield Field(f"{slot}/reset_infos", OPAQUE, (workers,), inline=4088)
        yield Field("requests", OPAQUE, (workers,), inline=4088)
        yield Field("replies", OPAQUE, (workers,), inline=4088)
        yield Field("asides", OPAQUE, (2 * NESTED_ASIDES * workers,), inline=1016)
        yield Field("orders", OPAQUE, (workers,), inline=504)
        yield Field("outcomes", OPAQUE, (workers,), inline=504)
        yield Field("discovered", np.uint32, (len(Discovered),))

    def server_regions(self) -> Iterator[Field]:
        """What no batch shows: the server's own copies of fields, and its episode books."""
        yield from (self._in_both_slots("kept", x) for x in self.slot_fields.values() if x.has_copy)
        recent = -(-RECENT_EPISODES // min(map(len, self.shards)))  # a lease may be of one shard
        for name in self.episode_books:
            yield Field(name, np.float64, (self.options.num_envs, 4 + 2 * recent))

    def _in_both_slots(self, folder: str, field: Field) -> Field:
        """One slot after the other, so that one index can gather rows from both."""
        agents = self.agent_shape if field.per_agent else ()
        shape = (2 * self.options.num_envs, *agents, *field.shape)
        return dataclasses.replace(field, name=f"{folder}/{field.name}", shape=shape)

    def journal_regions(self, envs: int) -> Iterator[Field]:
        """The journal of one shard of so many envs."""
        if not self.journal_size:
            return
        # Two entries more than is promised: the step in flight overwrites the oldest, and the
        # last is where an entry waits to be shared out among envs that stand at different steps.
        ring = (self.journal_size + self.journal_spare + 2, envs)
        yield Field("anchors", OPAQUE, (2 if self.spec.saves_as_one else 2 * envs,), inline=184)
        yield Field("origins", OPAQUE, (2 * envs,), inline=8)
        yield Field("kept", OPAQUE, (2 if self.spec.batched else 2 * envs,), inline=8)
        for k, leaf in enumerate(self.spec.action_leaves):
            shape = (*ring, *self.agent_shape, *leaf.shape)
            yield Field(f"actions.{k}", leaf.dtype, shape, inline=_PICKLE_CELL - 8)
        if self.spec.saves_as_one:  # a digest of every row would cost as much as the step
            ring = (ring[0], min(envs, _VECTOR_ROWS))
        yield Field("rewards", np.float64, ring)
        yield Field("phase", np.uint8, ring)
        for k, leaf in enumerate(self.spec.obs_leaves):
            if not leaf.opaque:
                dtype = digest_dtype(leaf, len(self.spec.agents))
                words = (
                    leaf.dtype.itemsize
                    * math.prod((*self.agent_shape, *leaf.shape))
                    // dtype.itemsize
                )
                # A few words are quicker copied than digested, so that waits until they are read.
                few = words <= 4 and words * ring[1] <= 256
                yield Field(f"digests.{k}", dtype, (*ring, words) if few else ring)


def _refuse_misfits(spec: Spec, options: Options, mask_width: int) -> None:
    try:
        leaves = spec.obs_leaves + spec.action_leaves
    except ValueError as error:
        raise Refused(str(error)) from None
    if options.layout == "minimal_i16":
        for leaf in spec.obs_leaves:
            if leaf.dtype.kind == "f":
                raise Refused(
                    f"layout='minimal_i16': expected integer observations but received "
                    f"{leaf.dtype} for {leaf.label('obs')}"
                )
    if options.mask_format == "ids" and mask_width > MAX_ID_ACTIONS:
        raise Refused(
            f"mask_format='ids': expected at most {MAX_ID_ACTIONS:,} actions but received "
            f"{mask_width:,}. Use 'bits' or 'dense'."
        )
    if spec.agents and any(leaf.opaque for leaf in leaves):
        raise Refused(f"simultaneous agents need spaces of fixed size but have {spec.summary()}")
    if not 0 <= spec.seats <= 127:
        raise Refused(f"num_seats: expected at most 127 but received {spec.seats}")
    if spec.autoreset and options.autoreset not in (None, spec.autoreset):
        raise Refused(
            f"this batched env resets itself: expected autoreset={spec.autoreset!r} but received "
            f"{options.autoreset!r}"
        )
