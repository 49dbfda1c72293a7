"""A shard that is one weiss-sim pool, on one thread.

The engine's own seeds depend on an env's index in its pool, so every episode is given its seed.
Games then do not depend on the sharding, and each can be replayed alone.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import weiss_sim
from gymnasium.spaces import Box, Discrete

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.instances.live_envs import LiveEnvs, apply_calls
from envloom.server.shards.base import FORBIDDEN, ShardContext, event_of, step_status
from envloom.server.shards.batched.base import BatchedShard
from envloom.server.shards.restore import Deadline
from envloom.server.slots.rows import Rows
from envloom.server.slots.transitions import Event
from envloom.shared.errors import Refused
from envloom.shared.faults.status import Status
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import WHOLE_SHARD, Call, Stage, Start
from envloom.shared.memory.fields import Discovered, Phase
from envloom.shared.spaces.spec import Spec
from envloom.shared.state.recording import Recording, Stretch

_CONSTRUCTORS = {"train": "new_rl_train", "eval": "new_rl_eval", "debug": "new_debug"}
_DEFAULT_DECK = "starter_deck_ws02_v1"
_COLUMNS = ("main_move_action", "main_pass_action")
_DECISION = ("actor", "decision_kind", "decision_id")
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
            columns=dict.fromkeys(_COLUMNS, "bool"),
            engine_hash=weiss_sim.SPEC_HASH,
        )

    def __init__(self, context: ShardContext, envs: LiveEnvs, buffers: Buffers) -> None:
        super().__init__(context, envs, buffers)
        self._reset_out = self._step_out = weiss_sim.BatchOutMinimal(self.size)
        kwargs, options = context.builder.kwargs(context.envs.start), self.options
        penalty = json.loads(kwargs.get("reward_json") or "{}").get("no_progress_penalty")
        self._debug = bool(options.layout == "debug" or options.event_capacity or penalty)
        if self._debug:
            ring = kwargs.get("debug_event_ring_capacity", options.event_capacity)
            self._step_out = weiss_sim.BatchOutDebug(self.size, ring)
            buffers["discovered"][Discovered.REWARD_COMPONENTS] = weiss_sim.REWARD_COMPONENT_WIDTH
        buffers["discovered"][Discovered.MASKS] = bool(self.layout.mask_width)

    def advance(self, before: Rows, out: Rows) -> None:
        actions = _engine_actions(self.actions[0])
        resting = (before.phases > np.uint8(Phase.FRESH)).nonzero()[0]
        if self.options.check_actions:
            self._refuse_forbidden(before, actions)
        withheld = [*self.pending, *resting.tolist()]
        if withheld and "masks" in out.fields:
            # The engine steps every game. These are reset before they are seen again.
            actions[withheld] = before.fields["masks"][withheld].argmax(axis=1)
        self.marker[0] = Stage.STEP.mark(WHOLE_SHARD)
        try:
            pool = self.envs[0].env
            (pool.step_debug_into if self._debug else pool.step_into)(actions, self._step_out)
        except BaseException as error:
            raise self.fault(step_status(error), Stage.STEP, error) from None
        self._store_step(before, out)
        self.restart(before, out, dict.fromkeys(self._show_events(before, out, resting), Start()))
        if self.extras.due:
            out.fields["state_fingerprint"][...] = pool.state_fingerprint_batch()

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
        ended = ((fields["terminated"] | fields["truncated"]) & fields["valid"]).nonzero()[0]
        return due + ended.tolist() if len(ended) and episodes.finish(out, ended) else due

    def _store_step(self, before: Rows, out: Rows) -> None:
        fields, engine = out.fields, self._step_out
        out.rewards64[...] = engine.rewards
        self.episodes.account[out.slot]()
        self._store_decision(out, engine, slice(None))
        for name in ("terminated", "truncated", "engine_status"):
            fields[name][...] = getattr(engine, name)
        for name in _COLUMNS:
            fields[f"column.{name}"][...] = getattr(engine, name)
        fields["last_actor"][...] = before.fields["actor"]
        if self._debug or np.count_nonzero(engine.rewards) or np.count_nonzero(engine.truncated):
            self._pay_seats(out)
        else:
            fields["seat_rewards"].fill(0)
        if "reward_components" in fields:
            parts = engine.reward_components
            fields["reward_components"][:, : parts.shape[1]] = parts
        if self.options.event_capacity:
            fields["event_counts"][...] = engine.event_counts
            fields["event_codes"][...] = engine.event_codes
        if self.extras.due:
            fields["events_fingerprint"][...] = self.envs[0].env.events_fingerprint_batch()

    def _pay_seats(self, out: Rows) -> None:
        fields, engine = out.fields, self._step_out
        # At its limits the engine closes the game and pays for it: nobody is left to act.
        fields["terminated"] |= (timed_out := engine.truncated & (engine.engine_status == 0))
        # The engine pays only the seat that acted. A timeout costs both seats, and a move without
        # progress only that one. All else is zero-sum.
        own, is_second = engine.rewards, fields["last_actor"] == 1
        penalty = engine.reward_components[:, _NO_PROGRESS] if self._debug else 0
        other = np.where(timed_out, own, penalty - own)
        fields["seat_rewards"][:, 0] = np.where(is_second, other, own)
        fields["seat_rewards"][:, 1] = np.where(is_second, own, other)

    def _store_decision(
        self, out: Rows, engine: weiss_sim.BatchOutMinimal, rows: slice | list[int]
    ) -> None:
        out.obs[0][rows] = engine.obs[rows]
        if "masks" in out.fields:
            out.fields["masks"][rows] = engine.masks.view(bool)[rows]
        for name in _DECISION:
            out.fields[name][rows] = getattr(engine, name)[rows]

    def note_seeds(self, out: Rows, starts: dict[int, Start]) -> list[int | None]:
        seeds: list[int | None] = []
        for i, start in starts.items():
            seed = start.seed
            if start.resume:
                _, out.episode_index[i], seed = start.resume
            if seed is None:
                seed = self.own_seed(out, i)
            self.episodes.set_seed(out, i, seed)
            seeds.append(seed)
        return seeds

    def begin(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        resumes = any(start.resume for start in starts.values())
        seeds = self.note_seeds(out, starts) if resumes else [out.episode_seed[i] for i in starts]
        for i in starts if self.journal.size else ():  # its seed is all that it depends on
            self.journal.put_anchor(before, out, i, b"")
        if any(start.options for start in starts.values()):
            raise ValueError("weiss-sim takes no reset options")
        rows = list(starts)
        self.envs[0].env.reset_indices_with_episode_seeds_into(rows, seeds, self._reset_out)
        self._store_decision(out, self._reset_out, rows)

    def record(self, rows: Rows, i: int, *, large: bool = True) -> Recording:
        """A game is its seed and its moves."""
        recording = self.recordings.of(rows, i)
        played = Stretch(*recording.stretches[0][:3])
        return recording.but(stretches=[played], calls=self.envs.log.settings(0))

    def replay(self, rows: Rows, recordings: Mapping[int, Recording], deadline: Deadline) -> Any:
        """Each game begins so that all end together. Until then, its env plays any legal move."""
        apply_calls(self.envs[0], recordings[0].calls)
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
        return engine

    def show(self, out: Rows, shown: Any) -> None:
        self._store_decision(out, shown, slice(None))

    def obs_in(self, shown: Any) -> list[np.ndarray]:
        return [shown.obs]

    def answer(self, call: Call) -> list[Any]:
        pool = self.envs[0].env
        if call.kind == "fingerprint":
            return getattr(pool, f"{call.name}_fingerprint_batch")().tolist()
        if call.kind == "query" and call.name == "render":
            return [pool.render_ansi(i, 0) for i in range(self.size)]
        return [self.envs[0].invoke(call)] * self.size


def _engine_actions(actions: np.ndarray) -> np.ndarray:
    """As uint32, without letting a wild number wrap around to a legal action."""
    return np.minimum(actions.view(np.uint64), _NO_ACTION).astype(np.uint32)


def _cards(deck: str | list[int]) -> list[int]:
    if not isinstance(deck, str):
        return list(deck)
    return weiss_sim.cards.resolve_deck(f"preset:{deck}", rules_profile="approx", card_pool="all")
