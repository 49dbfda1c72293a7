"""A shard that is one Gymnasium vector env, which resets its envs by itself."""

import pickle
from typing import Any, cast

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envloom.server.instances.attributes import get_attribute, set_attribute
from envloom.server.instances.env_handle import EnvHandle, Seed
from envloom.server.instances.live_envs import LiveEnvs, apply_calls
from envloom.server.shards.base import CURE, MAX_REWARD, ShardContext, Way, step_status
from envloom.server.shards.batched.base import BatchedShard
from envloom.server.shards.extras import Info, split_infos
from envloom.server.slots.generators import full_anchor
from envloom.server.slots.journal import History, NotJournalled
from envloom.server.slots.obs_writer import has_nan
from envloom.server.slots.reward_vectors import store_vectors
from envloom.server.slots.rows import Rows
from envloom.server.slots.transitions import Event
from envloom.shared.errors import Refused, StateError
from envloom.shared.faults.call_log import as_settings
from envloom.shared.faults.episode import Anchor
from envloom.shared.faults.status import Status
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import WHOLE_SHARD, Call, Stage, Start
from envloom.shared.memory.fields import Phase, Total, Values
from envloom.shared.memory.info_codec import Infos
from envloom.shared.memory.mailbox import dumps
from envloom.shared.options import Autoreset
from envloom.shared.saving.saved_env import SavedEnv
from envloom.shared.spaces.casting import exact_array
from envloom.shared.spaces.leaves import assemble, leaves_of
from envloom.shared.spaces.spec import Spec

_ENDED, _BOOL = np.uint8(Phase.ENDED), np.dtype(bool)


class VectorHandle(EnvHandle):
    def _invoke(self, call: Call) -> Any:
        """A vector env that holds single envs passes on what it does not have itself."""
        if not self.passes_on(call):
            return super()._invoke(call)
        if call.kind == "get" and "." in call.name and hasattr(self.core, "envs"):
            return [get_attribute(env, call.name) for env in self.core.envs]
        if call.kind == "get":
            return self.core.get_attr(call.name)
        payload = pickle.loads(call.payload)
        if call.kind == "call":
            return self.core.call(call.name, *payload[0], **payload[1])
        if not hasattr(self.core, "envs"):  # they are in other processes
            return self.core.set_attr(call.name, [payload] * self.core.num_envs)
        return [set_attribute(x, call.name, payload, outermost=False) for x in self.core.envs]

    @property
    def is_ale(self) -> bool:
        return hasattr(self.core, "ale")

    def seed_argument(self, seeds: list[int | None], rows: np.ndarray) -> Seed:
        """The seeds of some envs, in the form that this vector env takes."""
        if all(seed is None for seed in seeds):
            return None
        if self.is_ale:  # int32, for just the envs that are reset; -1 is no seed
            return np.array([-1 if (x := seeds[i]) is None else x % 2**31 for i in rows], np.int32)
        first = seeds[0]
        if first is not None and seeds == list(range(first, first + len(seeds))):
            return first  # which is all that some vector envs take
        return seeds

    def passes_on(self, call: Call) -> bool:
        named = call.kind in ("get", "call", "set", "set_outer")
        first = call.name.partition(".")[0]
        return named and hasattr(self.core, "call") and self.find(first, self) is self


class VectorShard(BatchedShard):
    @classmethod
    def build(cls, context: ShardContext, i: int) -> EnvHandle:
        env, size = context.builder.build_batched(context.envs), len(context.envs)
        if not isinstance(env, VectorEnv) or env.num_envs != size:
            raise Refused(
                f"batched=True: expected a Gymnasium vector env of {size} envs but received "
                f"{env!r:.100}"
            )
        return VectorHandle(env)

    @classmethod
    def describe(cls, context: ShardContext, handle: EnvHandle) -> Spec:
        env, options = handle.env, context.launch.options
        spaces = env.single_observation_space, env.single_action_space
        misfits = {
            "seeding='episode'": options.seeding == "episode",
            "check_actions": options.check_actions,
            "event_capacity": options.event_capacity,
            "spaces of no fixed size": any(x.opaque for space in spaces for x in leaves_of(space)),
        }
        for name in filter(misfits.get, misfits):
            raise Refused(f"batched=True does not go with {name}: that needs single envs")
        mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        seats = int(handle.find("num_seats") or 0)
        return Spec(
            *spaces,
            dict(env.metadata),
            env.render_mode,
            seats=seats,
            autoreset=cast(Autoreset, mode.name.lower()),
        )

    def __init__(self, context: ShardContext, envs: LiveEnvs, buffers: Buffers) -> None:
        super().__init__(context, envs, buffers)
        self._checkpoints = self.writes_anchors
        self._changed = True  # in a way that the anchor and the actions do not capture

    @property
    def _handle(self) -> VectorHandle:
        return cast(VectorHandle, self.envs[0])

    def step(self, before: Rows, out: Rows) -> None:
        super().step(before, out)
        self._anchor_if_broken(before, out)

    def _anchor_if_broken(self, before: Rows, out: Rows) -> None:
        """Replaying the journal would run into the fault again."""
        if out.phase[0] == Phase.BROKEN and self.envs.handles[0] and (state := self._checkpoint()):
            self._set_anchor(before, out, dumps((None, None, state)))

    def advance(self, before: Rows, out: Rows) -> None:
        if before.phase[0] in (Phase.BROKEN, Phase.RETIRED):  # these are only ever all or none
            due = self.episodes.apply_each(before, out, self.all, Event.WAITED)
            self.restart(before, out, dict.fromkeys(due.tolist(), Start()))
            return
        actions = assemble(self.layout.spec.action_space, [x.copy() for x in self.actions])
        self.marker[0] = Stage.STEP.mark(WHOLE_SHARD)
        try:
            self._renew_anchor(before, out)
            result = self.envs[0].env.step(actions)
        except BaseException as error:
            raise self.fault(step_status(error), Stage.STEP, error) from None
        try:
            self._store_step(before, out, *result)
        except BaseException as error:
            raise self.fault(Status.BAD_OUTPUT, Stage.STEP, error) from None

    def _store_step(
        self, before: Rows, out: Rows, obs: Any, rewards: Any, ended: Any, cut: Any, info: Info
    ) -> None:
        """The env has reset some rows already. They go through the same events as any others."""
        fields, shape, episodes, extras = out.fields, (self.size,), self.episodes, self.extras
        if self.layout.spec.reward_shape:
            rewards = store_vectors(out, rewards)
        out.rewards64[...] = exact_array(rewards, out.rewards64.dtype, shape, "rewards")
        fields["terminated"][...] = exact_array(ended, _BOOL, shape, "terminated")
        fields["truncated"][...] = exact_array(cut, _BOOL, shape, "truncated")
        self._store_obs(out.obs, obs, checked=False)
        if episodes.account[out.slot]():
            _refuse(~(np.abs(out.rewards64) <= MAX_REWARD), "rewards: expected finite float32s")
            self._store_obs(out.obs, obs)
        begun = (before.phases == _ENDED).nonzero()[0]
        if len(begun):
            episodes.apply(before, out, begun, Phase.ENDED, Event.WAITED)
        done = (fields["terminated"] | fields["truncated"]).nonzero()[0]
        last = info.get("final_info", {}) if self.layout.same_step else info
        if info and not extras.active:
            extras.notice([info, last])
        if extras.active:
            extras.read_step(before, out, fields["valid"].nonzero()[0], info)
            extras.read_reset(out, begun, info)
        if self.layout.same_step:
            self._store_last_steps(before, out, done, info)
        if episodes.finish(out, done):
            begun = done
            for leaf, target in zip(self.layout.spec.obs_leaves, out.obs, strict=True):
                target[done] = np.asarray(leaf.pick(obs, "obs"))[done]
        episodes.number(out, begun)
        episodes.begin(out, begun)
        if extras.active:
            extras.read_decision(out, self.all, info, self.envs[0].action_masks)
        if info and self.options.infos:
            infos, of_last = split_infos(info), split_infos(last) if last is not info else {}
            self._send_infos(out, {i: infos.pop(i) for i in begun.tolist() if i in infos}, True)
            self._send_infos(out, infos | of_last, False)
        if extras.due:
            fields["state_fingerprint"][:] = [
                hash_bytes(out.obs_bytes(i)) for i in range(self.size)
            ]

    def _store_last_steps(self, before: Rows, out: Rows, done: np.ndarray, info: Info) -> None:
        """Under ``same_step``, what those rows held before the env reset them."""
        for i in done.tolist():
            self.writer.store(out.obs, i, info["final_obs"][i])
            if not self.options.allow_nan:
                self.writer.refuse_nan(out.obs, i)
        if self.extras.active:
            self.extras.read_step(before, out, done, info.get("final_info", {}))
            self.extras.read_decision(out, done, info.get("final_info", {}))

    def _send_infos(self, out: Rows, infos: Infos, of_reset: bool) -> None:
        box = out.reset_infos if of_reset else out.step_infos
        for problem in self.put_infos(box, infos, of_reset=of_reset).values():
            raise problem

    def _store_obs(self, leaves: list[Values], obs: Any, *, checked: bool = True) -> None:
        for leaf, target in zip(self.layout.spec.obs_leaves, leaves, strict=True):
            label = leaf.label("obs")
            values = exact_array(leaf.pick(obs, "obs"), leaf.dtype, target.shape, label)
            if values.ndim == 2 and values.shape[1] <= 8 and not values.flags.c_contiguous:
                for k in range(values.shape[1]):  # NumPy would loop over the short axis innermost
                    target[:, k] = values[:, k]
            else:
                target[...] = values
            if (
                checked
                and leaf.dtype.kind == "f"
                and not self.options.allow_nan
                and has_nan(target)
            ):
                rows = np.isnan(target).reshape(self.size, -1).any(axis=1)
                _refuse(rows, f"{label} holds NaN; allow_nan=True lets it through")

    def restart(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        """A failed simulator is reset as a whole, except by hand under ``disabled``."""
        waits = self.options.autoreset == "disabled" and Phase.RETIRED not in out.phase
        others = np.setdiff1d(np.flatnonzero(out.phases >= Phase.BROKEN), list(starts))
        if starts and not waits:
            due = self.episodes.apply_each(before, out, others, Event.RESET_ASKED)
            starts = starts | dict.fromkeys(due.tolist(), Start())
        super().restart(before, out, starts)
        if starts:  # else its age is the same, and the latest calls would be made twice
            self._anchor_if_broken(before, out)

    def note_seeds(self, out: Rows, starts: dict[int, Start]) -> list[int | None]:
        seeds, first = (
            [starts[i].seed if i in starts else None for i in range(self.size)],
            min(starts),
        )
        if out.phase[first] in (Phase.BROKEN, Phase.RETIRED) and all(x is None for x in seeds):
            base = self.own_seed(out, first)
            if self.envs.handles[0] and self._handle.is_ale:
                base %= 2**31 - self.size
            seeds = [base + i if i in starts else None for i in range(self.size)]
        for i, given in enumerate(seeds):
            if given is not None:
                self.episodes.set_seed(out, i, given)
        return seeds

    def begin(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        handle, rows, partial = self._handle, np.array(sorted(starts)), len(starts) < self.size
        seeds = self.note_seeds(out, starts)  # again, now that there is an env to ask
        if partial and min(out.phase) >= Phase.BROKEN:  # it may be new, and take no mask yet
            handle.reset(self.own_seed(out, 0), None)
        seed, options = handle.seed_argument(seeds, rows), starts[rows[0]].options
        if partial:
            mask = np.isin(self.all, rows)
            options = dumps({**(pickle.loads(options) if options else {}), "reset_mask": mask})
        self._set_anchor(before, out, b"")
        if self.writes_anchors and ((state := self._checkpoint()) or not partial):
            anchor = full_anchor(handle.anchor(seed, options))
            self._set_anchor(before, out, dumps((anchor, None, state, partial)))
        result = handle.reset(seed, options)
        try:
            self._store_reset(before, out, rows, *result)
        except BaseException as error:
            raise self.fault(Status.BAD_OUTPUT, Stage.RESET, error) from None
        self._changed = False

    def _store_reset(self, before: Rows, out: Rows, rows: np.ndarray, obs: Any, info: Info) -> None:
        self._store_obs(out.obs, obs)
        others = np.setdiff1d(self.all, rows)
        out.repeat_decision(before, others[out.phases[others] >= Phase.BROKEN])
        if any(before.obs_bytes(i) != out.obs_bytes(i) for i in others.tolist()):
            # Some vector envs ignore `reset_mask`, and their other envs lose their episodes.
            self.episodes.apply_each(before, out, others, Event.LOST, Status.COLLATERAL)
            self._store_obs(out.obs, obs)
            self.episodes.number(out, others)
            self.episodes.begin(out, others)
            rows = self.all
        self.extras.notice([info])
        if self.extras.active:
            self.extras.read_reset(out, rows[~out.fields["truncated"][rows]], info)
            self.extras.read_decision(out, rows, info, self.envs[0].action_masks)
        if info and self.options.infos:
            begun = set(rows.tolist())
            self._send_infos(out, {i: x for i, x in split_infos(info).items() if i in begun}, True)

    def _set_anchor(self, before: Rows, out: Rows, anchor: bytes) -> None:
        if self.journal.size:
            out.anchor_side[0] = side = 1 - before.anchor_side[0]
            self.journal.anchors[side] = anchor
            out.totals[Total.ANCHORED_AT] = out.totals[Total.STEPS]

    def _checkpoint(self) -> bytes | None:
        """The env's whole state, if it can be captured."""
        mark, self.marker[0] = self.marker[0], Stage.CAPTURE.mark()
        state = self.envs[0].capture(whole=True) if self._checkpoints else None
        self._checkpoints, self.marker[0] = bool(state), mark
        return state

    def _renew_anchor(self, before: Rows, out: Rows) -> None:
        """The env never begins again as a whole, so it is captured before the journal runs out.

        That is done before a step, whose observations then show whether the state was whole.
        """
        age = before.totals[Total.STEPS] - before.totals[Total.ANCHORED_AT]
        if (self._changed or age >= self.journal.size) and (checkpoint := self._checkpoint()):
            self._set_anchor(before, out, dumps((None, None, checkpoint)))
            out.totals[Total.ANCHORED_AT] -= 1
        self._changed = False

    def restore(self, history: History, out: Rows | None) -> list[np.ndarray]:
        # Version 1 of reports has the first two, and its checkpoint is a pickle of the env.
        stored = pickle.loads(history["anchors"][0])
        anchor, pickled, state, partial, loaded = stored + (None,) * (5 - len(stored))
        handle, seed = self.envs[0], int(history["book"]["episode_seed"][0])
        if loaded:
            obs = self._restore_loaded(state, loaded, seed)
        elif pickled:
            self.envs.discard(0)
            handle = self.envs.handles[0] = VectorHandle(pickle.loads(pickled))
            apply_calls(handle, [x for x in self.envs.calls.get(0, []) if x.kind != "call"])
        elif state and not anchor and not history["steps"][0] and out is None:
            handle.load(state)  # of a broken env, which shows nothing until it is reset
            return self.episodes.slots[0].obs
        elif state:
            if partial or not anchor:
                handle.reset(seed, None)
            handle.load(state)
        if anchor and (state or pickled):
            obs, _ = handle.reset(*Anchor.unpack(anchor)[:2])
        elif anchor:
            obs, _ = handle.reset_from(anchor, seed)
        for step in range(history["steps"][0]):
            self.beat()
            leaves = [ring[step].copy() for ring in history["actions"]]
            actions = assemble(self.layout.spec.action_space, leaves)
            obs, rewards, terminated, truncated, _ = self.envs[0].env.step(actions)
            self.check_step(step, rewards, np.logical_or(terminated, truncated))
        leaves = out.obs if out else [np.empty_like(x) for x in self.episodes.slots[0].obs]
        try:
            self._store_obs(leaves, obs)
        except Exception as error:
            if out is None:
                raise
            raise self.fault(Status.BAD_OUTPUT, Stage.RESET, error) from None
        return leaves

    def _restore_loaded(
        self, state: bytes | None, loaded: tuple[History | None, list[np.ndarray]], seed: int
    ) -> Any:
        """A saved state is a capture with its observations, or else a history."""
        earlier, leaves = loaded
        if earlier:
            outcomes, self._outcomes = self._outcomes, None
            leaves, self._outcomes = self.restore(earlier, None), outcomes
        elif state:
            if not self.envs[0].was_reset:
                self.envs[0].reset(seed, None)
            self.envs[0].load(state)
        return assemble(self.layout.spec.observation_space, leaves)

    def way_to(self, rows: Rows, i: int, *, by_replay: bool) -> Way:
        """The first env's state has it all."""
        if i:
            return Way(b"", [], False, {})
        state, calls = self.envs[0].whole_state(), as_settings(self.envs.log.of(0, 1 << 62))
        if not (by_replay or state.lost):
            return Way(dumps((state.pack(), None)), calls, False, {})
        try:
            if not (self._handle.is_ale and self._handle.is_bare) and state.lost:
                raise NotJournalled("a reset may not bring that back")
            return Way(dumps((None, self.journal.history(rows))), calls, True, {})
        except NotJournalled as error:
            what = next((f"{name} {why}" for name, why in state.lost.items()), "")
            raise StateError(
                f"{what or 'a capture misses something'}, so it has to be played again from its "
                f"last whole reset, but {error}. Use single envs, or raise journal_size. Or: {CURE}"
            ) from None

    def bring_to(self, before: Rows, out: Rows, saved: dict[int, SavedEnv]) -> None:
        state, earlier = pickle.loads(saved[0].way)
        loaded = earlier, [] if earlier else [leaf.copy() for leaf in out.obs]
        self._set_anchor(before, out, dumps((None, None, state, False, loaded)))
        obs, leaves = (
            self._restore_loaded(state, loaded, out.episode_seed[0]),
            self.layout.spec.obs_leaves,
        )
        self.require_rows([leaf.pick(obs, "obs") for leaf in leaves], out)
        self._changed = False

    def answer(self, call: Call) -> list[Any]:
        if call.kind == "fingerprint" and call.name == "state":
            return [None] * self.size
        handle = self._handle
        each = handle.passes_on(call) or call.name == "render"
        result = handle.invoke(call)
        self._changed = self._changed or handle.acts(call)
        return list(result) if each and result is not None else [result] * self.size


def _refuse(rows: np.ndarray, message: str) -> None:
    if rows.any():
        error = ValueError(f"{message} (rows {np.flatnonzero(rows)[:8].tolist()} of the shard)")
        vars(error)["bad_rows"] = rows
        raise error
