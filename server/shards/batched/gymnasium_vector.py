"""A shard that is one Gymnasium vector env, which resets its envs by itself."""

import pickle
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv

from envloom.server.instances.attributes import get_attribute, set_attribute
from envloom.server.instances.env_handle import EnvHandle, Seed
from envloom.server.instances.live_envs import LiveEnvs
from envloom.server.instances.player import Deadline, NotRestored, diverged, moves
from envloom.server.shards.base import MAX_REWARD, ShardContext
from envloom.server.shards.batched.base import STEP_MARK, BatchedShard, Seeds
from envloom.server.slots.journal import Origin
from envloom.server.slots.reward_vectors import store_vectors, sums_of
from envloom.server.slots.rows import Rows
from envloom.server.slots.transitions import Event
from envloom.shared.errors import Refused
from envloom.shared.faults.status import Status
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import Call, Stage, Start
from envloom.shared.memory.fields import Phase, Total
from envloom.shared.memory.mailbox import dumps
from envloom.shared.memory.vector_infos import Info, encode_vector_infos
from envloom.shared.options import Autoreset
from envloom.shared.spaces.casting import exact_array
from envloom.shared.spaces.leaves import assemble, leaves_of
from envloom.shared.spaces.spec import Spec
from envloom.shared.speedups import store_array
from envloom.shared.state.env_state import EnvState
from envloom.shared.state.recording import Recording, Stretch
from envloom.shared.system import usable_cores

_FRESH, _BROKEN = np.uint8(Phase.FRESH), (int(Phase.BROKEN), int(Phase.RETIRED))
_STEPS, _ANCHORED_AT = int(Total.STEPS), int(Total.ANCHORED_AT)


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
    def action_space(self) -> Space[Any]:
        return self.env.single_action_space

    def seed_argument(self, seeds: Seeds, chosen: np.ndarray) -> Seed:
        """Returns the seeds of the chosen envs, in the form that this vector env takes."""
        if not seeds:
            return None
        each = list(map(seeds.get, range(len(chosen))))
        if hasattr(self.core, "ale"):  # int32, for just the envs that are reset; -1 is no seed
            return np.array([-1 if x is None else x % 2**31 for x in each], np.int32)[chosen]
        if 0 in seeds and each == list(range(seeds[0], seeds[0] + len(each))):
            return seeds[0]  # which is all that some vector envs take
        return each

    def passes_on(self, call: Call) -> bool:
        named = call.kind in ("get", "call", "set", "set_outer")
        first = call.name.partition(".")[0]
        return named and hasattr(self.core, "call") and self.find(first, self) is self


class VectorShard(BatchedShard):
    """This is a shard of one Gymnasium vector env."""

    @classmethod
    def build(cls, context: ShardContext, i: int) -> EnvHandle:
        options, size = context.launch.options, len(context.envs)
        threads = min(max(usable_cores() * options.groups // options.num_workers, 1), size)
        mode = AutoresetMode[(options.autoreset or "next_step").upper()]
        for_envpool = {"num_threads": threads, "autoreset_mode": mode}
        env = context.builder.build_batched(context.envs, for_envpool)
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
        return Spec(
            *spaces,
            dict(env.metadata),
            env.render_mode,
            seats=int(handle.find("num_seats") or 0),
            batched=True,
            saves_as_one=True,
            autoreset=cast(Autoreset, mode.name.lower()),
        )

    def __init__(self, context: ShardContext, envs: LiveEnvs, buffers: Buffers) -> None:
        super().__init__(context, envs, buffers)
        self._is_capturable = True
        self._changed = True  # in a way that the anchor and the actions do not capture
        self._everyone = np.ones(self.size, bool)

    @property
    def _handle(self) -> VectorHandle:
        return cast(VectorHandle, self.envs[0])

    def step(self, before: Rows, out: Rows) -> None:
        super().step(before, out)
        self._capture_if_broken(before, out)

    def _capture_if_broken(self, before: Rows, out: Rows) -> None:
        """Replaying the journal would run into the fault again."""
        if out.phase[0] == _BROKEN[0] and self.envs.handles[0]:
            self._renew_origin(before, out, out.own_steps(0))

    def simulate(self, before: Rows, out: Rows) -> Any:
        if before.phase[0] in _BROKEN:  # these are only ever all or none
            return None
        self.marker[0] = STEP_MARK
        # The env never begins again as a whole, so it is captured before the journal runs out.
        # That is done before a step, whose observations then show whether the state was whole.
        age = before.totals[_STEPS] - before.totals[_ANCHORED_AT]
        if self._changed or age >= self.journal.size:
            self._renew_origin(before, out, before.own_steps(0))
        actions = assemble(self.layout.spec.action_space, [x.copy() for x in self.actions])
        return self.envs[0].env.step(actions)

    def store_step(self, before: Rows, out: Rows, result: Any) -> list[int]:
        """The env has reset some rows already. They go through the same events as any others."""
        fields, episodes, extras = out.fields, self.episodes, self.extras
        if before.phase[0] in _BROKEN:
            return episodes.apply_each(before, out, self.all, Event.WAITED).tolist()
        obs, rewards, terminated, truncated, info = result
        if self.layout.spec.reward_shape:
            rewards = store_vectors(out, rewards)
        _store(out.rewards64, rewards, "rewards")
        _store(fields["terminated"], terminated, "terminated")
        _store(fields["truncated"], truncated, "truncated")
        self._store_obs(out, obs)
        if episodes.account[out.slot]():
            _refuse(~(np.abs(out.rewards64) <= MAX_REWARD), "rewards: expected finite float32s")
            self._refuse_nan(out)
        begun, done = self.resting(before), self.ended(out)
        if len(begun):
            episodes.pass_over(out, begun)
            done = done[fields["valid"][done]]
        last = info.get("final_info", {}) if self.layout.same_step else info
        if info and not extras.active:
            extras.notice([info, last])
        if extras.active:
            extras.read_step(before, out, fields["valid"].nonzero()[0], info)
            extras.read_reset(out, begun, info)
        if len(done) and self.layout.same_step:
            self._store_last_steps(before, out, done, info)
        if len(done) and episodes.finish(out, done):
            begun = done
            for leaf, target in zip(self.layout.spec.obs_leaves, out.obs, strict=True):
                target[done] = np.asarray(leaf.pick(obs, "obs"))[done]
        if len(begun):
            episodes.number(out, begun)
            episodes.begin(out, begun)
        if extras.active:
            extras.read_decision(out, slice(None), info, self.envs[0].action_masks)
        if info and self.options.infos:
            parts = [(info, self._everyone)]
            if len(begun):
                is_fresh = out.phases == _FRESH
                out.reset_infos[0] = encode_vector_infos((info, is_fresh))
                parts = [(info, ~is_fresh), *[(last, is_fresh)] * (last is not info)]
            out.step_infos[0] = encode_vector_infos(*parts)
        if extras.due:
            fields["state_fingerprint"][:] = [*map(hash_bytes, map(out.obs_bytes, self.mates(0)))]
        return []

    def _store_last_steps(self, before: Rows, out: Rows, done: np.ndarray, info: Info) -> None:
        """Under ``same_step``, what those rows held before the env reset them."""
        for i in done.tolist():
            self.writer.store(out.obs, i, info["final_obs"][i])
            if not self.options.allow_nan:
                self.writer.refuse_nan(out.obs, i)
        if self.extras.active:
            self.extras.read_step(before, out, done, info.get("final_info", {}))
            self.extras.read_decision(out, done, info.get("final_info", {}))

    def _store_obs(self, out: Rows, obs: Any) -> None:
        for leaf, target in zip(self.layout.spec.obs_leaves, out.obs, strict=True):
            if not store_array(target, values := leaf.pick(obs, "obs")):
                _store(target, values, leaf.label("obs"))

    def _refuse_nan(self, out: Rows) -> None:
        for leaf, values in zip(self.layout.spec.obs_leaves, out.obs, strict=True):
            if leaf.dtype.kind == "f" and not self.options.allow_nan:
                rows = np.isnan(values).reshape(self.size, -1).any(axis=1)
                _refuse(rows, f"{leaf.label('obs')} holds NaN; allow_nan=True lets it through")

    def show(self, out: Rows, obs: Any) -> None:
        self._store_obs(out, obs)
        self._refuse_nan(out)

    def restart(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        """A failed simulator is reset as a whole, except by hand under ``disabled``."""
        waits = self.options.autoreset == "disabled" and Phase.RETIRED not in out.phase
        others = np.setdiff1d(np.flatnonzero(out.phases >= Phase.BROKEN), list(starts))
        if starts and not waits:
            due = self.episodes.apply_each(before, out, others, Event.RESET_ASKED)
            starts = starts | dict.fromkeys(due.tolist(), Start())
        super().restart(before, out, starts)
        if starts:  # else its age is the same, and the latest calls would be made twice
            self._capture_if_broken(before, out)

    def seeds(self, out: Rows, starts: dict[int, Start]) -> Seeds:
        given = {i: start.seed for i, start in starts.items() if start.seed is not None}
        if given or out.phase[min(starts)] not in _BROKEN:
            return given
        base = self.own_seed(out, min(starts))
        return {i: base + i for i in starts}

    def begin(self, before: Rows, out: Rows, rows: np.ndarray, seeds: Seeds, options: Any) -> Any:
        handle, chosen, partial = self._handle, np.isin(self.all, rows), len(rows) < self.size
        seed = handle.seed_argument(seeds, chosen)
        if partial:
            options = dumps({**(pickle.loads(options) if options else {}), "reset_mask": chosen})
            if min(out.phase) >= Phase.BROKEN:  # it may be new, and take no mask yet
                handle.reset(self.own_seed(out, 0), None)
        if self.writes_anchors:
            self.journal.put_anchor(before, out, 0, b"")
            if (state := self._capture(whole=partial)) or not partial:
                recording = Recording(state, [Stretch(handle.coming_reset(seed, options))])
                self.put_origin(before, out, 0, Origin(out.own_steps(0), recording))
        return handle.reset(seed, options)

    def store_reset(self, before: Rows, out: Rows, rows: np.ndarray, result: Any) -> None:
        obs, info = result
        self.show(out, obs)
        self._changed = False
        others = np.setdiff1d(self.all, rows)
        out.repeat_decision(before, others[out.phases[others] >= Phase.BROKEN])
        pairs = zip(before.obs, out.obs, strict=True)
        if any(old[others].tobytes() != new[others].tobytes() for old, new in pairs):
            # Some vector envs ignore `reset_mask`, and their other envs lose their episodes.
            self.episodes.apply_each(before, out, others, Event.LOST, Status.COLLATERAL)
            self._store_obs(out, obs)
            self.episodes.number(out, others)
            self.episodes.begin(out, others)
            rows = self.all
        self.extras.notice([info])
        if self.extras.active:
            self.extras.read_reset(out, rows[~out.fields["truncated"][rows]], info)
            self.extras.read_decision(out, rows, info, self.envs[0].action_masks)
        if info and self.options.infos:
            out.reset_infos[0] = encode_vector_infos((info, np.isin(self.all, rows)))

    def record(self, rows: Rows, i: int, *, large: bool = True) -> Recording:
        return super().record(rows, i, large=large).but(calls=self.envs.log.settings(0))

    def put_origin(self, before: Rows, out: Rows, i: int, origin: Origin) -> None:
        if not i:
            super().put_origin(before, out, i, origin)
            out.totals[Total.ANCHORED_AT], self._changed = origin.step, False

    def _capture(self, *, whole: bool = True) -> EnvState | None:
        """With ``whole``, returns a state only if the env could go on from it with no reset."""
        if not self.writes_anchors or (whole and not self._is_capturable):
            return None
        mark, self.marker[0] = self.marker[0], Stage.CAPTURE.mark()
        state = self.envs[0].capture(core=self.options.state_by != "replay")
        self.marker[0] = mark
        self._is_capturable = bool(
            state and state.has_core and not any(x.in_core for x in state.losses())
        )
        return state if self._is_capturable or not whole else None

    def _renew_origin(self, before: Rows, out: Rows, step: int) -> None:
        self._changed = False
        if state := self._capture():
            self.put_origin(before, out, 0, Origin(step, Recording(state)))

    def replay(self, rows: Rows, recordings: Mapping[int, Recording], deadline: Deadline) -> Any:
        recording, seed, obs = recordings[0], rows.episode_seed[0], None
        if recording.pickled_env:
            self.envs.discard(0)
            self.envs.handles[0] = VectorHandle(pickle.loads(recording.pickled_env))
            self.envs[0].repeat([x for x in self.envs.log.settings(0) if x.kind != "call"])
        handle, reset = self.envs[0], recording.stretches[0].reset
        if reset and reset.options and "reset_mask" in pickle.loads(reset.options):
            handle.reset(seed, None)  # a new env takes no mask
        for move in moves(handle, recording, seed, deadline):
            obs, *outcome = move.make()
            if move.step is not None and move.stretch.ends:
                _check_step(move.stretch.rewards[move.step], move.stretch.ends[move.step], *outcome)
        return obs

    def answer(self, i: int, call: Call) -> list[Any]:
        if call.kind == "fingerprint" and call.name == "state":
            return [None] * self.size
        handle = self._handle
        self._changed |= handle.acts(call)
        each, result = handle.passes_on(call) or call.name == "render", handle.invoke(call)
        return list(result) if each and result is not None else [result] * self.size


def _store(target: np.ndarray, values: Any, what: str) -> None:
    if not store_array(target, values):
        target[...] = exact_array(values, target.dtype, target.shape, what)


def _check_step(
    then: np.ndarray | None,
    ended: np.ndarray,
    rewards: Any,
    terminated: Any,
    truncated: Any,
    _: Info,
) -> None:
    """Holds a step that is taken again to the journal's rewards and ends of its first rows."""
    if then is None:
        return
    rows = np.flatnonzero(~np.isnan(then))
    if (sums_of(rewards)[rows] != then[rows]).any():
        raise NotRestored(diverged("rewards"))
    if (np.logical_or(terminated, truncated)[rows] != ended[rows]).any():
        raise NotRestored(diverged("phase"))


def _refuse(rows: np.ndarray, message: str) -> None:
    if rows.any():
        error = ValueError(f"{message} (rows {np.flatnonzero(rows)[:8].tolist()} of the shard)")
        vars(error)["bad_rows"] = rows
        raise error
