"""A shard that is one weiss-sim pool, on one thread.

The engine's own seeds depend on an env's index in its pool, so every episode is given its seed.
Games then do not depend on the sharding, and each can be replayed alone.
"""

import ctypes
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import weiss_sim
from gymnasium.spaces import Box, Discrete

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.instances.live_envs import LiveEnvs
from envloom.server.instances.player import Deadline
from envloom.server.shards.base import FORBIDDEN, ShardContext, event_of
from envloom.server.shards.batched.base import STEP_MARK, BatchedShard, Seeds
from envloom.server.slots.rows import Rows
from envloom.server.slots.transitions import Event
from envloom.shared.errors import Refused
from envloom.shared.faults.status import Status
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import Call, Stage, Start
from envloom.shared.memory.fields import Discovered, Phase
from envloom.shared.spaces.spec import Spec
from envloom.shared.state.recording import Recording, Stretch

_CONSTRUCTORS = {"train": "new_rl_train", "eval": "new_rl_eval", "debug": "new_debug"}
_DEFAULT_DECK = "starter_deck_ws02_v1"
_COLUMNS = ("main_move_action", "main_pass_action")
# The fields that are the engine's own arrays, and its names for those.
_OF_BOTH = {"obs.0": "obs"} | {x: x for x in ("masks", "actor", "decision_kind")}
_OF_RESET = _OF_BOTH | {"decision_id": "decision_id"}
_OF_STEP = _OF_BOTH | {x: x for x in ("terminated", "truncated", "engine_status")}
_OF_STEP |= {f"column.{x}": x for x in _COLUMNS}
_OF_EVENTS = {x: x for x in ("event_counts", "event_codes")}
_NO_PROGRESS = 4  # among the reward's components
_NO_ACTION = 0xFFFF_FFFF


class EngineFault(Exception):
    """weiss-sim has reported a fault in one game."""


class WeissShard(BatchedShard):
    """This is a shard of weiss-sim games."""

    @classmethod
    def build(cls, context: ShardContext, i: int) -> EnvHandle:
        options, builder = context.launch.options, context.builder
        kwargs = builder.kwargs(context.envs.start)
        mode = kwargs.pop("mode", "train")
        if mode not in _CONSTRUCTORS:
            raise Refused(f"mode: expected one of {', '.join(_CONSTRUCTORS)} but received {mode!r}")
        if builder.wrappers:
            raise Refused("weiss-sim is not a Gymnasium env, so it takes no wrappers")
        decks = kwargs.get("deck_lists", [_DEFAULT_DECK] * 2)
        kwargs["deck_lists"] = [_cards(deck) for deck in decks]
        kwargs.setdefault("num_threads", 1)
        ring = kwargs.setdefault("debug_event_ring_capacity", options.event_capacity)
        if options.event_capacity not in (0, ring):
            raise Refused("debug_event_ring_capacity: leave it out, since event_capacity sets it")
        # Restoring a shard needs the engine's masks, whatever the layout.
        if not kwargs.pop("output_masks", True) and options.layout != "minimal_nomask":
            raise Refused("output_masks=False: pass layout='minimal_nomask' for batches without")
        kwargs.setdefault("error_policy", "raise")  # its default ignores an illegal action silently
        pool = getattr(weiss_sim.EnvPool, _CONSTRUCTORS[mode])(len(context.envs), **kwargs)
        return EnvHandle(pool)

    @classmethod
    def describe(cls, context: ShardContext, handle: EnvHandle) -> Spec:
        pool, limits = handle.env, np.iinfo(np.int32)
        return Spec(
            Box(limits.min, limits.max, (pool.obs_len,), np.int32),
            Discrete(pool.action_space),
            time_limit=context.builder.kwargs(context.envs.start).get("max_decisions", 2000),
            seats=2,
            batched=True,
            columns=dict.fromkeys(_COLUMNS, "bool"),
            engine_hash=weiss_sim.SPEC_HASH,
        )

    def __init__(self, context: ShardContext, envs: LiveEnvs, buffers: Buffers) -> None:
        super().__init__(context, envs, buffers)
        kwargs, options = context.builder.kwargs(context.envs.start), self.options
        penalty = json.loads(kwargs.get("reward_json") or "{}").get("no_progress_penalty")
        self._debug = bool(options.layout == "debug" or options.event_capacity or penalty)
        self.seeds_every_episode, self._reset_out = True, weiss_sim.BatchOutMinimal(self.size)
        new_out: Any = functools.partial(weiss_sim.BatchOutMinimal, self.size)
        if self._debug:
            ring = kwargs.get("debug_event_ring_capacity", options.event_capacity)
            new_out = functools.partial(weiss_sim.BatchOutDebug, self.size, ring)
            buffers["discovered"][Discovered.REWARD_COMPONENTS] = weiss_sim.REWARD_COMPONENT_WIDTH
        buffers["discovered"][Discovered.MASKS] = bool(self.layout.mask_width)
        slots, self._step_outs = self.episodes.slots, [new_out(), new_out()]
        self._reset_pairs = [_pairs(out, self._reset_out, _OF_RESET) for out in slots]
        of_step = _OF_STEP | (_OF_EVENTS if options.event_capacity else {})
        self._step_pairs = [
            [pair for pair in _pairs(out, engine, of_step) if not _share(*pair)]
            for out, engine in zip(slots, self._step_outs, strict=True)
        ]

    def simulate(self, before: Rows, out: Rows) -> np.ndarray:
        """Returns the envs whose games are stepped only because the engine steps all."""
        actions, resting = _engine_actions(self.actions[0]), self.resting(before)
        if self.options.check_actions:
            self._refuse_forbidden(before, actions)
        if (withheld := [*self.pending, *resting.tolist()]) and "masks" in out.fields:
            actions[withheld] = before.fields["masks"][withheld].argmax(axis=1)
        self.marker[0], pool = STEP_MARK, self.envs[0].env
        (pool.step_debug_into if self._debug else pool.step_into)(
            actions, self._step_outs[out.slot]
        )
        return resting

    def _refuse_forbidden(self, before: Rows, actions: np.ndarray) -> None:
        masks = before.fields["masks"]
        last = masks.shape[1] - 1
        legal = (actions <= last) & masks[self.all, np.minimum(actions, last)]
        for i in np.flatnonzero(~legal & (before.phases <= Phase.FRESH)).tolist():
            if i not in self.pending:
                error = ValueError(FORBIDDEN)
                self.pending[i] = self.record_fault(i, Status.ACTION_ERROR, Stage.STEP, error)

    def _show_events(self, before: Rows, out: Rows, resting: np.ndarray) -> list[int]:
        """Returns the envs that are to be reset."""
        fields, episodes, due = out.fields, self.episodes, []
        if len(resting):
            due = episodes.apply_each(before, out, resting, Event.WAITED).tolist()
        faults = {i: (event_of(fault), fault) for i, fault in self.pending.items()}
        self.pending = {}
        for i in fields["engine_status"].nonzero()[0].tolist():
            if out.valid[i] and i not in faults:
                code = Status(out.status[i])
                error = EngineFault(f"weiss-sim says {code.name}")
                faults[i] = Event.FLAGGED, self.record_fault(i, code, Stage.STEP, error)
                fields["seat_rewards"][i, 1 - fields["last_actor"][i]] = 0
        for i, (event, fault) in faults.items():
            phase = before.phase[i]
            if episodes.apply(before, out, i, phase, event, fault.code, retire=fault.retire):
                due.append(i)
        if len(ended := self.ended(out)) and len(ended := ended[fields["valid"][ended]]):
            due += ended.tolist() * episodes.finish(out, ended)
        return due

    def store_step(self, before: Rows, out: Rows, result: np.ndarray) -> list[int]:
        fields, engine = out.fields, self._step_outs[out.slot]
        out.rewards64[...] = engine.rewards
        self.episodes.account[out.slot]()
        out.decision_ids[...] = engine.decision_id  # in place of the count
        for target, source in self._step_pairs[out.slot]:
            target[...] = source
        fields["last_actor"][...] = before.fields["actor"]
        if self._debug or np.count_nonzero(engine.rewards) or np.count_nonzero(engine.truncated):
            self._pay_seats(out)
        else:
            fields["seat_rewards"].fill(0)
        if "reward_components" in fields:
            parts = engine.reward_components
            fields["reward_components"][:, : parts.shape[1]] = parts
        if self.extras.due:
            fields["events_fingerprint"][...] = self.envs[0].env.events_fingerprint_batch()
        self._fingerprint_states(out)
        return self._show_events(before, out, result)

    def _fingerprint_states(self, out: Rows) -> None:
        if self.extras.due:
            out.fields["state_fingerprint"][...] = self.envs[0].env.state_fingerprint_batch()

    def _pay_seats(self, out: Rows) -> None:
        fields, engine = out.fields, self._step_outs[out.slot]
        # At its limits the engine closes the game and pays for it: nobody is left to act.
        fields["terminated"] |= (timed_out := engine.truncated & (engine.engine_status == 0))
        # The engine pays only the seat that acted. A timeout costs both seats, and a move without
        # progress only that one. All else is zero-sum.
        own, is_second = engine.rewards, fields["last_actor"] == 1
        penalty = engine.reward_components[:, _NO_PROGRESS] if self._debug else 0
        other = np.where(timed_out, own, penalty - own)
        fields["seat_rewards"][:, 0] = np.where(is_second, other, own)
        fields["seat_rewards"][:, 1] = np.where(is_second, own, other)

    def seeds(self, out: Rows, starts: dict[int, Start]) -> Seeds:
        seeds = {}
        for i, (seed, _, _, resume, *_) in starts.items():
            if resume:
                _, out.episode_index[i], seed = resume
            seeds[i] = self.own_seed(out, i) if seed is None else seed
        return seeds

    def begin(self, before: Rows, out: Rows, rows: np.ndarray, seeds: Seeds, options: Any) -> None:
        for i in seeds if self.journal.size else ():  # its seed is all that it depends on
            self.journal.put_anchor(before, out, i, b"")
        if options:
            raise ValueError("weiss-sim takes no reset options")
        pool = self.envs[0].env
        pool.reset_indices_with_episode_seeds_into([*seeds], [*seeds.values()], self._reset_out)

    def store_reset(self, before: Rows, out: Rows, rows: np.ndarray, result: None) -> None:
        for target, source in self._reset_pairs[out.slot]:
            target[rows] = source[rows]
        self._fingerprint_states(out)

    def show(self, out: Rows, obs: Any) -> None:
        self.store_reset(out, out, self.all, None)

    def record(self, rows: Rows, i: int, *, large: bool = True) -> Recording:
        """A game is its seed and its moves."""
        recording = self.recordings.of(rows, i)
        played = Stretch(*recording.stretches[0][:3])
        return recording.but(stretches=[played], calls=self.envs.log.settings(0))

    def replay(self, rows: Rows, recordings: Mapping[int, Recording], deadline: Deadline) -> Any:
        """Each game begins so that all end together. Until then, its env plays any legal move."""
        self.envs[0].repeat(recordings[0].calls)
        pool, engine = self.envs[0].env, self._reset_out
        games = [recordings[i].stretches[0] for i in range(self.size)]
        steps = np.array([game.steps for game in games])
        moves = np.zeros((steps.max(), self.size), np.int64)
        for i in np.flatnonzero(steps).tolist():
            moves[-steps[i] :, i] = games[i].actions[0]
        pool.reset_into(engine)
        for left in range(len(moves), -1, -1):
            deadline.check()
            if due := np.flatnonzero(steps == left).tolist():
                seeds = [rows.episode_seed[i] for i in due]
                pool.reset_indices_with_episode_seeds_into(due, seeds, engine)
            if left:
                actions = np.where(steps >= left, moves[-left], engine.masks.argmax(axis=1))
                pool.step_into(_engine_actions(actions), engine)
        return engine.obs

    def answer(self, i: int, call: Call) -> list[Any]:
        pool = self.envs[0].env
        if call.kind == "fingerprint":
            return getattr(pool, f"{call.name}_fingerprint_batch")().tolist()
        if call.kind == "query" and call.name == "render":
            return [pool.render_ansi(game, 0) for game in range(self.size)]
        return [self.envs[0].invoke(call)] * self.size


def _pairs(out: Rows, engine: Any, names: dict[str, str]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Pairs each field that this layout has with the engine's array."""
    return [(out.fields[x], getattr(engine, name)) for x, name in names.items() if x in out.fields]


def _share(field: np.ndarray, own: np.ndarray) -> bool:
    """Has the engine write into the field, if that is laid out as its own array is.

    It takes no arrays of ours, so its own gets the field's address. Its masks are bytes of 0 or 1.
    """
    address = ctypes.c_void_p.from_address(id(own) + object.__basicsize__)
    is_alike = own.dtype == field.dtype or (own.dtype, field.dtype) == (np.uint8, bool)
    is_alike &= (own.shape, own.strides) == (field.shape, field.strides)
    if fits := is_alike and not own.flags.owndata and address.value == own.ctypes.data:
        address.value = field.ctypes.data
    return fits


def _engine_actions(actions: np.ndarray) -> np.ndarray:
    """As uint32, without letting a wild number wrap around to a legal action."""
    return np.minimum(actions.view(np.uint64), _NO_ACTION).astype(np.uint32)


def _cards(deck: str | list[int]) -> list[int]:
    if not isinstance(deck, str):
        return list(deck)
    return weiss_sim.cards.resolve_deck(f"preset:{deck}", rules_profile="approx", card_pool="all")
