"""A shard that is one Gymnasium vector env, which resets its envs by itself."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.shards.base import MAX_REWARD, step_status
from envloom.server.shards.batched.base import BatchedShard
from envloom.server.shards.batched.vector_infos import read_decision, read_step, split_infos
from envloom.server.slots.derived_fields import fingerprints_due
from envloom.server.slots.obs_writer import ObsWriter, has_nan
from envloom.server.slots.rows import Rows
from envloom.shared.errors import Refused
from envloom.shared.faults.status import Status
from envloom.shared.fingerprints import hash_bytes
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import WHOLE_SHARD, Call, Stage, Start
from envloom.shared.memory.layout import Phase, Total
from envloom.shared.memory.mailbox import dumps
from envloom.shared.spaces.casting import exact_array
from envloom.shared.spaces.leaves import assemble, leaves_of
from envloom.shared.spaces.spec import Spec

_MAX_CHECKPOINT = 64 << 20


class VectorHandle(EnvHandle):
    def invoke(self, call: Call) -> Any:
        """A vector env that holds single envs passes on what it does not have itself."""
        if not self.passes_on(call):
            return super().invoke(call)
        if call.kind == "get":
            return self.core.get_attr(call.name)
        payload = pickle.loads(call.payload)
        if call.kind == "call":
            return self.core.call(call.name, *payload[0], **payload[1])
        return self.core.set_attr(call.name, [payload] * self.core.num_envs)

    def passes_on(self, call: Call) -> bool:
        named = call.kind in ("get", "call", "set", "set_outer")
        return named and hasattr(self.core, "call") and self.find(call.name, self) is self


class VectorShard(BatchedShard):
    def attach(self, buffers: Buffers) -> None:
        super().attach(buffers)
        self._writer = ObsWriter(self.layout.spec)
        self._checkpoints = bool(self.journal.size)
        self._changed = False  # in a way that the anchor and the actions do not capture

    def build(self) -> EnvHandle:
        env = self.job.builder.build_batched(self.job.envs)
        if not isinstance(env, VectorEnv) or env.num_envs != self.size:
            raise Refused(
                f"batched=True: expected a Gymnasium vector env of {self.size} envs but received "
                f"{env!r:.100}"
            )
        return VectorHandle(env)

    def describe(self) -> Spec:
        env, options = self.handle.env, self.job.options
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
        seats = int(self.handle.find("num_seats") or 0)
        return Spec(
            *spaces, dict(env.metadata), env.render_mode, seats=seats, autoreset=mode.name.lower()
        )

    def advance(self, before: Rows, out: Rows) -> None:
        if before.phase[0] in (Phase.BROKEN, Phase.RETIRED):  # these are only ever all or none
            self._after_loss(before, out)
            return
        actions = assemble(self.layout.spec.action_space, [x.copy() for x in self.actions])
        self.marker[0] = Stage.STEP.mark(WHOLE_SHARD)
        try:
            self._checkpoint(before, out)
            result = self.handle.env.step(actions)
        except BaseException as error:
            raise self.fault(step_status(error), Stage.STEP, error) from None
        try:
            self._store_step(before, out, *result)
        except BaseException as error:
            culprits = getattr(error, "bad_rows", slice(None))
            raise self.fault(Status.BAD_OUTPUT, Stage.STEP, error, culprits=culprits) from None

    def _after_loss(self, before: Rows, out: Rows) -> None:
        out.sit_out(before, slice(None))
        out.returns[:] = out.lengths[:] = 0
        out.fields["phase"][:] = before.phase[0]
        if before.phase[0] == Phase.RETIRED:
            out.fields["engine_status"][:] = Status.RETIRED
        else:
            self.restart(before, out, dict.fromkeys(range(self.size), Start()))

    def _store_step(
        self, before: Rows, out: Rows, obs: Any, rewards: Any, ended: Any, cut: Any, info: Any
    ) -> None:
        fields, shape = out.fields, (self.size,)
        self._store_obs(out.obs, obs)
        out.rewards64[...] = exact_array(rewards, out.rewards64.dtype, shape, "rewards")
        if not np.vdot(out.rewards64, out.rewards64) < 1e76:
            _refuse(~(np.abs(out.rewards64) <= MAX_REWARD), "rewards: expected finite float32s")
        fields["terminated"][...] = exact_array(ended, np.dtype(bool), shape, "terminated")
        fields["truncated"][...] = exact_array(cut, np.dtype(bool), shape, "truncated")
        np.add(before.decision_ids, np.uint32(1), out.decision_ids)
        begun = self.rows_in(before, Phase.ENDED)
        fields["valid"][begun] = False
        done = self.account(before, out)
        out.returns[begun] = out.lengths[begun] = 0
        last = info
        if self.layout.same_step:
            begun, last = done, info.get("final_info", {})
            for i in done.tolist():
                self._writer.store([final for final, _ in out.final_obs], i, info["final_obs"][i])
                if not self.options.allow_nan:
                    self._writer.refuse_nan([final for final, _ in out.final_obs], i)
        else:
            fields["phase"][done] = Phase.ENDED
        fields["phase"][begun] = Phase.FRESH
        fields["episode_index"][begun] += np.uint32(1)
        out.decision_ids[begun] = 0
        self.noted = {Phase.FRESH: begun, Phase.ENDED: done[: 0 if self.layout.same_step else None]}
        if info or self.layout.columns or self.handle.action_masks or not self.layout.plain_obs:
            read_step(self, before, out, info, last, done)
            read_decision(self, out, info, self.all)
        if info and self.options.infos:
            self._put_vector_infos(out, split_infos(info), split_infos(last), begun, done)
        if fingerprints_due(self.layout, out):
            fields["state_fingerprint"][:] = [
                hash_bytes(out.obs_bytes(i)) for i in range(self.size)
            ]

    def _put_vector_infos(
        self, out: Rows, infos: Any, last: Any, begun: np.ndarray, done: np.ndarray
    ) -> None:
        of_reset = {i: infos.pop(i) for i in begun.tolist() if i in infos}
        infos.update({i: last[i] for i in done.tolist() if i in last})
        problems = self.put_infos(out.step_infos, infos, of_reset=False)
        problems.update(self.put_infos(out.reset_infos, of_reset, of_reset=True))
        for problem in problems.values():
            raise problem

    def _store_obs(self, columns: list[Any], obs: Any) -> None:
        for leaf, column in zip(self.layout.spec.obs_leaves, columns, strict=True):
            label = leaf.label("obs")
            values = exact_array(leaf.pick(obs, "obs"), leaf.dtype, column.shape, label)
            if values.ndim == 2 and values.shape[1] <= 8 and not values.flags.c_contiguous:
                for k in range(values.shape[1]):  # NumPy would loop over the short axis innermost
                    column[:, k] = values[:, k]
            else:
                column[...] = values
            if leaf.dtype.kind == "f" and not self.options.allow_nan and has_nan(column):
                rows = np.isnan(column).reshape(self.size, -1).any(axis=1)
                _refuse(rows, f"{label} holds NaN; allow_nan=True lets it through")

    def begin(self, before: Rows, out: Rows, starts: dict[int, Start]) -> None:
        first = next(iter(starts.values()))
        partial = len(starts) < self.size
        seeds = [starts[i].seed if i in starts else None for i in range(self.size)]
        if self.unseeded and not partial and not any(x is not None for x in seeds):
            base = self.own_seed(out, 0, out.episode_index[0])
            seeds = list(range(base, base + self.size))
        self.unseeded = False
        for i, given in enumerate(seeds):
            if given is not None:
                out.set_seed(i, given)
        seed: Any = None if all(x is None for x in seeds) else seeds
        if seeds[0] is not None and seeds == list(range(seeds[0], seeds[0] + self.size)):
            seed = seeds[0]  # which is all that some vector envs take
        options = first.options
        if partial:
            mask = np.isin(self.all, list(starts))
            options = dumps({**(pickle.loads(options) if options else {}), "reset_mask": mask})
        self._set_anchor(before, out, b"")
        if not partial and self.journal.size:
            anchor = self.handle.anchor(seed, options)
            self._set_anchor(before, out, dumps((anchor, None)))
        obs, info = self.handle.reset(seed, options)
        self._store_obs(out.obs, obs)
        if partial:
            self._notice_unasked_resets(before, out, np.flatnonzero(~mask))
        read_decision(self, out, info, np.array(list(starts)))
        if info and self.options.infos:
            for problem in self.put_infos(
                out.reset_infos, split_infos(info), of_reset=True
            ).values():
                raise problem
        self._changed = partial or seed is None

    def _notice_unasked_resets(self, before: Rows, out: Rows, others: np.ndarray) -> None:
        """Some vector envs ignore ``reset_mask``, and their other envs lose their episodes."""
        if all(before.obs_bytes(i) == out.obs_bytes(i) for i in others.tolist()):
            return
        fields = out.fields
        for (final, _), last_good in zip(out.final_obs, before.obs, strict=False):
            final[others] = last_good[others]
        out.clear_step(others)
        fields["engine_status"][others] = Status.COLLATERAL
        fields["truncated"][others] = fields["phase"][others] <= Phase.FRESH
        fields["phase"][others] = Phase.FRESH
        fields["episode_index"][others] += np.uint32(1)
        out.decision_ids[others] = 0

    def _set_anchor(self, before: Rows, out: Rows, anchor: bytes) -> None:
        if self.journal.size:
            out.anchor[0] = side = 1 - before.anchor[0]
            self.journal.anchors[side] = anchor
            out.totals[Total.ANCHORED_AT] = out.totals[Total.STEPS]

    def _checkpoint(self, before: Rows, out: Rows) -> None:
        """The env never begins again as a whole, so it is pickled before the journal runs out.

        That is done before a step, whose observations then show whether the pickle was whole.
        """
        age = before.totals[Total.STEPS] - before.totals[Total.ANCHORED_AT]
        if not self._checkpoints or not (self._changed or age >= self.journal.size):
            return
        self._changed = False
        try:
            checkpoint = dumps(self.handle.env)
        except Exception:
            checkpoint = b""
        self._checkpoints = 0 < len(checkpoint) <= _MAX_CHECKPOINT
        if self._checkpoints:
            self._set_anchor(before, out, dumps((None, checkpoint)))
            out.totals[Total.ANCHORED_AT] -= 1

    def replay(self, history: dict[str, Any], out: Rows | None) -> list[np.ndarray]:
        anchor, checkpoint = pickle.loads(history["anchors"][0])
        if checkpoint is None:
            obs, _ = self.handle.reset_from(anchor, int(history["book"]["episode_seed"][0]))
        else:
            self.discard()
            self.adopt(VectorHandle(pickle.loads(checkpoint)), calls=False)
        for step in range(history["steps"][0]):
            self.beat()
            columns = [ring[step].copy() for ring in history["actions"]]
            obs = self.handle.env.step(assemble(self.layout.spec.action_space, columns))[0]
        columns = out.obs if out else [np.empty_like(x) for x in self.slots[0].obs]
        self._store_obs(columns, obs)
        return columns

    def answer(self, call: Call) -> list[Any]:
        if call.kind == "fingerprint" and call.name == "state":
            return [None] * self.size
        handle = self.handle
        each = (
            isinstance(handle, VectorHandle) and handle.passes_on(call)
        ) or call.name == "render"
        result = handle.invoke(call)
        self._changed = self._changed or call.recorded
        return list(result) if each and result is not None else [result] * self.size


def _refuse(rows: np.ndarray, message: str) -> None:
    if rows.any():
        error: Any = ValueError(
            f"{message} (rows {np.flatnonzero(rows)[:8].tolist()} of the shard)"
        )
        error.bad_rows = rows
        raise error
