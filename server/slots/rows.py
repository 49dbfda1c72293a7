"""Rows are one shard's part of one output slot, as the server sees it."""

from __future__ import annotations

import struct
from functools import cached_property
from zlib import crc32

import numpy as np

from envloom.shared.memory.buffers import KEPT, Buffers
from envloom.shared.memory.fields import Discovered, Lifetime, Phase, Total, Values
from envloom.shared.memory.mailbox import Mailboxes
from envloom.shared.speedups import copy_row

Index = int | np.ndarray
NO_ROWS = np.empty(0, np.intp)
_ENDING = struct.Struct("d??")
_EXTRAS, _STEPS = int(Discovered.EXTRAS), int(Total.STEPS)


class Rows:
    """This has each field as an array, and some as memoryviews, which store one number sooner.

    With ``kept``, these are the rows as they were committed, whatever a learner wrote since.
    """

    def __init__(self, buffers: Buffers, slot: int, worker: int, *, kept: bool = False) -> None:
        self.slot, self._layout = slot, buffers.layout
        self.fields = fields = buffers.slot(slot + KEPT * kept, self._layout.shards[worker])
        self.phases: np.ndarray = fields["phase"]
        self.phases.flags.writeable = False  # `Episodes` has the only way to change one
        self.obs = [fields[f"obs.{k}"] for k in range(len(self._layout.spec.obs_leaves))]
        self.float_obs = [
            x.reshape(-1)
            for x in self.obs
            if type(x) is np.ndarray and x.dtype.kind == "f" and x.size
        ]
        self.rewards32: np.ndarray = fields["rewards"]
        self.rewards64: np.ndarray = fields["rewards64"]
        self.returns: np.ndarray = fields["episode_return"]
        self.lengths: np.ndarray = fields["episode_length"]
        self.decision_ids: np.ndarray = fields["decision_id"]

        self.reward: memoryview[float] = fields["rewards64"].data
        self.episode_return: memoryview[float] = fields["episode_return"].data
        self.episode_length, self.decision_id = self.lengths.data, self.decision_ids.data
        self.terminated: memoryview = fields["terminated"].data
        self.truncated: memoryview = fields["truncated"].data
        self.valid: memoryview = fields["valid"].data
        self.status: memoryview = fields["engine_status"].data
        self.phase = self.phases.data
        self.anchor_side: memoryview = fields["anchor_side"].data
        self.checksum: memoryview = fields["checksum"].data
        self.episode_index: memoryview = fields["episode_index"].data
        self.episode_seed: memoryview = fields["episode_seed"].data
        self.totals: memoryview[float] = buffers[f"{slot}/totals"][worker].data
        own = range(worker, worker + 1)
        self.step_infos: Mailboxes = buffers.part(f"{slot}/step_infos", own)
        self.reset_infos: Mailboxes = buffers.part(f"{slot}/reset_infos", own)
        self.is_step = False  # else it is being written by a reset
        self.held: np.ndarray = fields["held"]
        self.sat_out = NO_ROWS  # of the command in hand

        self._discovered = buffers["discovered"].data
        self._names: dict[Lifetime, list[str]] = {lifetime: [] for lifetime in Lifetime}
        for name, field in self._layout.slot_fields.items():
            self._names[field.lifetime].append(name)
        finals = self._names[Lifetime.FINAL]  # the observation's leaves come first
        self.finals = [(fields[name], fields[name.removeprefix("final_")]) for name in finals]
        self._final_obs = self.finals[: len(self.obs)]
        arrays = [x for x in self.obs if type(x) is np.ndarray]
        self._obs_bytes = [(bytes_of(x), x[0].nbytes) for x in arrays if x.size]
        of_step = [fields[x] for x in self._names[Lifetime.STEP] + self._names[Lifetime.BATCH]]
        self._step_arrays = [(x, None) for x in of_step if type(x) is np.ndarray]
        self._step_is_arrays = len(self._step_arrays) == len(of_step)
        self._finals_are_arrays = all(type(x) is np.ndarray for x, _ in self.finals)

    @cached_property
    def obs_rows(self) -> list[Values]:
        """Lists each env's row of the observation, or None for each if that is not one array."""
        whole, spec = self.obs[0] if len(self.obs) == 1 else None, self._layout.spec
        if type(whole) is not np.ndarray or spec.obs_leaves[0].path or spec.agents:
            return [None] * len(self.phase)
        return [whole[i, ...] for i in range(len(whole))]

    @cached_property
    def outputs(self) -> tuple[list[Values], np.ndarray, np.ndarray, np.ndarray]:
        """Returns where ``step_envs`` stores. It passes on the result of an env with no row."""
        rows = [None] * len(self.phase) if self._layout.spec.reward_shape else self.obs_rows
        return rows, self.rewards64, self.fields["terminated"], self.fields["truncated"]

    def check_ending(self, i: int) -> None:
        """Adds an episode's last step to the checksum, since a reset takes it out of the row."""
        ending = _ENDING.pack(self.episode_return[i] + 0.0, self.terminated[i], self.truncated[i])
        checksum = crc32(ending, self.checksum[i])
        for leaf, width in self._obs_bytes:
            checksum = crc32(leaf[i * width : i * width + width], checksum)
        self.checksum[i] = checksum

    def keep_finals(self, rows: Index) -> None:
        pairs = self.finals if self._discovered[_EXTRAS] else self._final_obs
        if self._finals_are_arrays and _is_plain(rows):
            copy_row(pairs, rows)
        else:
            for final, current in pairs:
                final[rows] = current[rows]

    def repeat_decision(self, before: Rows, rows: Index) -> None:
        for name in self._names[Lifetime.DECISION]:
            self.fields[name][rows] = before.fields[name][rows]

    def clear_step(self, rows: Index) -> None:
        if self._step_is_arrays and _is_plain(rows):
            copy_row(self._step_arrays, rows)
        else:
            self.clear(Lifetime.STEP, rows)
            self.clear(Lifetime.BATCH, rows)
        if self._layout.spec.seats:
            self.fields["last_actor"][rows] = -1

    def clear(self, lifetime: Lifetime, rows: Index | slice) -> None:
        for name in self._names[lifetime]:
            values = self.fields[name]
            if isinstance(values, Mailboxes):
                for i in np.ravel(np.arange(len(values))[rows]).tolist():
                    values[i] = b""
            else:
                values[rows] = 0

    def steps_into_episode(self, i: int) -> int:
        return 0 if self.phase[i] in (Phase.FRESH, Phase.UNSTARTED) else self.episode_length[i]

    def own_steps(self, i: int) -> int:
        """Counts the steps that env ``i`` took part in, which gives its place in the journal."""
        return int(self.totals[_STEPS]) - int(self.held[i])

    def shard_age(self) -> int:
        """Counts the shard's steps and its envs' resets, and no reset of another shard's.

        A batched shard has no one episode, so this places its calls.
        """
        begun = np.count_nonzero(self.phases != Phase.UNSTARTED)
        return int(self.totals[_STEPS]) + int(self.fields["episode_index"].sum()) + int(begun)

    def obs_bytes(self, i: int) -> bytes:
        return b"".join(x[i] if isinstance(x, Mailboxes) else x[i].tobytes() for x in self.obs)


def _is_plain(rows: Index) -> bool:
    """Tells whether the compiled loops take these rows."""
    return type(rows) is int or (type(rows) is np.ndarray and rows.dtype == np.intp)


def bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
