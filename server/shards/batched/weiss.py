"""A shard that is one weiss-sim pool, on one thread.

The engine's own seeds depend on an env's index in its pool, so every episode is given its seed.
Games then do not depend on the sharding, and each can be replayed alone.
"""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np
import weiss_sim
from gymnasium.spaces import Box, Discrete

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.shards.base import FORBIDDEN, step_status
from envloom.server.shards.batched.base import BatchedShard
from envloom.server.slots.derived_fields import fingerprints_due
from envloom.server.slots.rows import Rows
from envloom.shared.errors import Refused
from envloom.shared.faults.status import Status
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import WHOLE_SHARD, Call, Stage, Start
from envloom.shared.memory.layout import Discovered, Phase
from envloom.shared.spaces.spec import Spec

_CONSTRUCTORS = {"train": "new_rl_train", "eval": "new_rl_eval", "debug": "new_debug"}
_DEFAULT_DECK = "starter_deck_ws02_v1"
_COLUMNS = ("main_move_action", "main_pass_action")
_DECISION = ("actor", "decision_kind", "decision_id")
_NO_ACTION = 0xFFFF_FFFF


class EngineFault(Exception):
    """weiss-sim has reported a fault in one game."""


class WeissShard(BatchedShard):
    def build(self) -> EnvHandle:
        options, builder = self.job.options, self.job.builder
        kwargs = builder.kwargs(self.job.envs.start)
        mode = kwargs.pop("mode", "train")
        if mode not in _CONSTRUCTORS:
            raise Refused(f"mode: expected one of {', '.join(_CONSTRUCTORS)} but received {mode!r}")
        if builder.wrappers:
            raise Refused("weiss-sim is not a Gymnasium env, so it takes no wrappers")
        decks = kwargs.get("deck_lists", [_DEFAULT_DECK] * 2)
        kwargs["deck_lists"] = [_cards(deck) for deck in decks]
        self._time_limit = kwargs.get("max_decisions", 2000)
        kwargs.setdefault("num_threads", 1)
        kwargs.setdefault("debug_event_ring_capacity", options.event_capacity)
        kwargs.setdefault("error_policy", "raise")  # its default ignores an illegal action silently
        pool = getattr(weiss_sim.EnvPool, _CONSTRUCTORS[mode])(self.size, **kwargs)
        return EnvHandle(pool)

    def describe(self) -> Spec:
        pool, limits = self.handle.env, np.iinfo(np.int32)
        return Spec(
            Box(limits.min, limits.max, (pool.obs_len,), np.int32),
            Discrete(pool.action_space),
            time_limit=self._time_limit,
            seats=2,
            columns=dict.fromkeys(_COLUMNS, "bool"),
            engine_hash=weiss_sim.SPEC_HASH,
        )

    def attach(self, buffers: Buffers) -> None:
        super().attach(buffers)
        self._reset_out = self._step_out = weiss_sim.BatchOutMinimal(self.size)
        self._debug = self.options.layout == "debug" or bool(self.options.event_capacity)
        if self._debug:
            self._step_out = weiss_sim.BatchOutDebug(self.size, self.options.event_capacity)
            self.found[Discovered.REWARD_COMPONENTS] = weiss_sim.REWARD_COMPONENT_WIDTH
        self.found[Discovered.MASKS] = bool(self.layout.mask_width)

    def advance(self, before: Rows, out: Rows) -> None:
        fields, actions = out.fields, _engine_actions(self.actions[0])
        resting = np.flatnonzero(before.fields["phase"] > np.uint8(Phase.FRESH))
        faults = {i: (verdict.code, verdict.retire) for i, verdict in self.pending.items()}
        self.pending.clear()
        if self.options.check_actions:
            faults.update(self._forbidden(before, actions, {*faults, *resting.tolist()}))
        withheld = [*faults, *resting.tolist()]
        if withheld and "masks" in fields:
            # The engine steps every game. These are reset before they are seen again.
            actions[withheld] = before.fields["masks"][withheld].argmax(axis=1)
        self.marker[0] = Stage.STEP.mark(WHOLE_SHARD)
        try:
            pool = self.handle.env
            (pool.step_debug_into if self._debug else pool.step_into)(actions, self._step_out)
        except BaseException as error:
            raise self.fault(step_status(error), Stage.STEP, error) from None
        self._store_step(before, out)
        for i, (code, _) in faults.items():
            self.cut_short(before, out, i, code)
            out.reward[i] = self.options.fault_reward
        if len(resting):
            out.sit_out(before, resting)
            fields["engine_status"][resting] = 0
        for i in set(np.flatnonzero(fields["engine_status"]).tolist()) - faults.keys():
            faults[i] = self._engine_fault(out, i)
        self._turn_over(before, out, resting, faults)

    def _forbidden(self, before: Rows, actions: Any, exempt: set[int]) -> dict[int, Any]:
        masks = before.fields["masks"]
        legal = (actions < masks.shape[1]) & masks[
            self.all, np.minimum(actions, masks.shape[1] - 1)
        ]
        error = ValueError(FORBIDDEN)
        code = Status.ACTION_ERROR
        illegal = [i for i in np.flatnonzero(~legal).tolist() if i not in exempt]
        return {i: (code, self.report(i, code, Stage.STEP, error)) for i in illegal}

    def _engine_fault(self, out: Rows, i: int) -> tuple[Status, bool]:
        code = Status(out.status[i])
        out.valid[i] = False
        out.truncated[i] = not out.terminated[i]
        out.fields["seat_rewards"][i, 1 - out.fields["last_actor"][i]] = 0
        return code, self.report(i, code, Stage.STEP, EngineFault(f"weiss-sim says {code.name}"))

    def _store_step(self, before: Rows, out: Rows) -> None:
        fields, engine = out.fields, self._step_out
        self._store_decision(out, engine, slice(None))
        out.rewards64[...] = engine.rewards
        for name in ("terminated", "truncated", "engine_status"):
            fields[name][...] = getattr(engine, name)
        for name in _COLUMNS:
            fields[f"column.{name}"][...] = getattr(engine, name)
        actor = fields["last_actor"][...] = before.fields["actor"]
        # The engine pays only the seat that acted. The game is zero-sum.
        first = fields["seat_rewards"][:, 0] = np.where(actor == 1, -engine.rewards, engine.rewards)
        fields["seat_rewards"][:, 1] = -first
        if "reward_components" in fields:
            parts = engine.reward_components
            fields["reward_components"][:, : parts.shape[1]] = parts
        if self.options.event_capacity:
            fields["event_counts"][...] = engine.event_counts
            fields["event_codes"][...] = engine.event_codes
        if fingerprints_due(self.layout, out):
            fields["events_fingerprint"][...] = self.handle.env.events_fingerprint_batch()

    def _store_decision(self, out: Rows, engine: Any, rows: Any) -> None:
        out.obs[0][rows] = engine.obs[rows]
        if "masks" in out.fields:
            out.fields["masks"][rows] = engine.masks.view(bool)[rows]
        for name in _DECISION:
            out.fields[name][rows] = getattr(engine, name)[rows]

    def _turn_over(self, before: Rows, out: Rows, resting: np.ndarray, faults: Any) -> None:
        phase = out.fields["phase"]
        ended = self.account(before, out)
        due: list[int] = []
        if len(ended):
            self.keep_finals(out, ended)
            phase[ended] = Phase.ENDED
            for i, (_, retire) in faults.items():
                phase[i] = Phase.RETIRED if retire else Phase.BROKEN
            due = [i for i in ended.tolist() if self.layout.same_step and phase[i] != Phase.RETIRED]
        for i in resting.tolist():
            out.episode_return[i] = out.episode_length[i] = 0
            phase[i] = before.phase[i]
            if phase[i] == Phase.RETIRED:
                out.status[i] = Status.RETIRED
            else:
                out.fields["last_actor"][i] = -1
                due.append(i)
        if due:
            self.restart(before, out, dict.fromkeys(due, Start()))
        if fingerprints_due(self.layout, out):
            out.fields["state_fingerprint"][...] = self.handle.env.state_fingerprint_batch()

    def begin(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        seeds = []
        for i, start in starts.items():
            seed = start.seed
            if start.resume:
                _, out.episode_index[i], seed = start.resume
            if seed is None:
                seed = self.own_seed(out, i, out.episode_index[i])
            out.set_seed(i, seed)
            seeds.append(seed)
            if self.journal.size:
                out.anchor[i] = side = 1 - before.anchor[i]
                self.journal.anchors[2 * i + side] = pickle.dumps((seed, None, None, None))
        if any(start.options for start in starts.values()):
            raise ValueError("weiss-sim takes no reset options")
        rows = list(starts)
        self.handle.env.reset_indices_with_episode_seeds_into(rows, seeds, self._reset_out)
        self._store_decision(out, self._reset_out, rows)

    def replay(self, history: dict[str, Any], out: Rows | None) -> list[np.ndarray]:
        """Each game begins so that all end together. Until then, its env plays any legal move."""
        pool, engine = self.handle.env, self._reset_out
        steps, (journalled,) = np.array(history["steps"]), history["actions"]
        seeds = history["book"]["episode_seed"]
        pool.reset_into(engine)
        for step in range(len(journalled) + 1):
            self.beat()
            left = len(journalled) - step
            if rows := np.flatnonzero(steps == left).tolist():
                pool.reset_indices_with_episode_seeds_into(rows, seeds[rows].tolist(), engine)
            if left:
                idle = engine.masks.argmax(axis=1)
                actions = _engine_actions(np.where(steps >= left, journalled[step], idle))
                pool.step_into(actions, engine)
        if out:
            self._store_decision(out, engine, slice(None))
        return [engine.obs]

    def answer(self, call: Call) -> list[Any]:
        pool = self.handle.env
        if call.kind == "fingerprint":
            return getattr(pool, f"{call.name}_fingerprint_batch")().tolist()
        if call.kind == "query" and call.name == "render":
            return [pool.render_ansi(i, 0) for i in range(self.size)]
        return [self.handle.invoke(call)] * self.size


def _engine_actions(actions: np.ndarray) -> np.ndarray:
    """As uint32, without letting a wild number wrap around to a legal action."""
    return np.minimum(actions.view(np.uint64), _NO_ACTION).astype(np.uint32)


def _cards(deck: Any) -> list[int]:
    if isinstance(deck, str):
        return weiss_sim.cards.resolve_deck(
            f"preset:{deck}", rules_profile="approx", card_pool="all"
        )
    return list(deck)
