"""One shard's part of one output slot, as the server sees it."""

from __future__ import annotations

import pickle
from functools import cached_property
from typing import Any

import numpy as np

from envloom.server.slots.obs_writer import is_flat, summable
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.layout import Phase
from envloom.shared.memory.mailbox import HEADER, Mailboxes

# Fields by what becomes of them in a row whose env does not step. The rest are carried or fixed.
_DECISION = ("obs.", "masks", "actor", "decision_", "needs_action", "agent.episode_")
_OF_THE_STEP = (
    "rewards", "terminated", "truncated", "valid", "agent.rewards", "agent.terminated",
    "agent.truncated", "agent.valid", "column.", "seat_rewards", "reward_components", "event",
)  # fmt: skip
_NOT_REPEATED = (
    "valid", "agent.valid", "state_fingerprint", "events_fingerprint", "mask_fingerprint",
    "event_counts", "event_codes",
)  # fmt: skip
_CARRIED = ("episode_index", "anchor")
_SEEDS = ("episode_seed", "seed_origin")
_CLEARED = ("terminated", "truncated", "engine_status", "phase")


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class Rows:
    """Arrays are for whole shards. A memoryview stores one number in a third of the time."""

    def __init__(self, buffers: Buffers, slot: int, worker: int) -> None:
        layout = buffers.layout
        self.fields = fields = buffers.slot(slot, layout.shards[worker])
        leaves = range(len(layout.spec.obs_leaves))
        self.obs = [fields[f"obs.{k}"] for k in leaves]
        self.float_obs = [summable(x) for x in self.obs if _is_float(x)]
        self.finals = [
            (column, fields[name.removeprefix("final_")])
            for name, column in fields.items()
            if name.startswith("final_") and "_i16" not in name
        ]
        self.final_obs = [pair for pair in self.finals if any(pair[1] is x for x in self.obs)]
        self.rewards32: np.ndarray = fields["rewards"]
        self.rewards64: np.ndarray = fields["rewards64"]
        self.returns: np.ndarray = fields["episode_return"]
        self.lengths: np.ndarray = fields["episode_length"]
        self.decision_ids: np.ndarray = fields["decision_id"]

        self.reward: Any = self.rewards64.data
        self.episode_return: Any = self.returns.data
        self.episode_length = self.lengths.data
        self.decision_id = self.decision_ids.data
        self.terminated: Any = fields["terminated"].data
        self.truncated: Any = fields["truncated"].data
        self.valid: Any = fields["valid"].data
        self.status: memoryview = fields["engine_status"].data
        self.phase: memoryview = fields["phase"].data
        self.anchor: memoryview = fields["anchor"].data
        self.episode_index: memoryview = fields["episode_index"].data
        self.episode_seed: memoryview = fields["episode_seed"].data
        self._totals: np.ndarray = buffers[f"{slot}/totals"][worker]
        self.totals: Any = self._totals.data
        own = range(worker, worker + 1)
        self.step_infos: Mailboxes = buffers.part(f"{slot}/step_infos", own)
        self.reset_infos: Mailboxes = buffers.part(f"{slot}/reset_infos", own)

        self._decision = [name for name in fields if name.startswith(_DECISION)]
        self._of_the_step = [x for name, x in fields.items() if name.startswith(_OF_THE_STEP)]
        self._flat = is_flat(layout.spec)
        self.is_step = False  # else it is being written by a reset
        self.reseeded = True  # its seeds may differ from the other slot's
        self.opening: list[tuple[memoryview, Any]] = []

    @cached_property
    def obs_rows(self) -> list[Any]:
        """Each env's row of the observation, if that is one array."""
        if len(self.obs) != 1 or isinstance(self.obs[0], Mailboxes):
            return [None] * len(self.phase)
        rows = [self.obs[0][i, ...] for i in range(len(self.phase))]
        return [row.data for row in rows] if self._flat else rows

    @classmethod
    def pair(cls, buffers: Buffers, worker: int) -> tuple[Rows, Rows]:
        """Both slots, each with the copies that open a step into it."""
        pair = cls(buffers, 0, worker), cls(buffers, 1, worker)
        for before, out in pair, pair[::-1]:
            count = len(out.phase)
            out.opening = [
                (_bytes_of(out._totals), _bytes_of(before._totals)),
                *((_bytes_of(out.fields[x]), _bytes_of(before.fields[x])) for x in _CARRIED),
                *((_bytes_of(out.fields[x]), bytes(count)) for x in _CLEARED),
                (_bytes_of(out.fields["valid"]), b"\1" * count),
                *((box.header(0), bytes(HEADER)) for box in (out.step_infos, out.reset_infos)),
            ]
        return pair

    def round_rewards(self) -> None:
        try:
            self.rewards32[...] = self.rewards64
        except FloatingPointError:  # an underflow, in an env that has turned NumPy's errors on
            with np.errstate(all="ignore"):
                self.rewards32[...] = self.rewards64

    def copy_seeds(self, before: Rows) -> None:
        for name in _SEEDS:
            self.fields[name][...] = before.fields[name]

    def clear_fingerprints(self) -> None:
        for kind in ("state", "events", "mask"):
            self.fields[f"{kind}_fingerprint"].fill(0)

    def hold(self, before: Rows) -> None:
        """Repeat ``before``, but not as transitions: those have been learned from once."""
        for name, column in self.fields.items():
            if isinstance(column, Mailboxes):
                for i, data in enumerate(before.fields[name]):
                    column[i] = b"" if name == "events" else data
            elif name in _NOT_REPEATED:
                column.fill(0)
            else:
                column[...] = before.fields[name]
        self._totals[:] = before._totals
        self.is_step, self.reseeded = False, True
        self.step_infos[0] = self.reset_infos[0] = b""

    def sit_out(self, before: Rows, i: Any) -> None:
        """Row ``i``, or a batched env's rows, show the same decision again and no step."""
        for name in self._decision:
            self.fields[name][i] = before.fields[name][i]
        self.clear_step(i)

    def clear_step(self, i: Any) -> None:
        for column in self._of_the_step:
            if not isinstance(column, Mailboxes):
                column[i] = 0
            elif isinstance(i, int):  # only single envs fill mailboxes
                column[i] = b""

    def steps_into_episode(self, i: int) -> int:
        fresh = self.phase[i] in (Phase.FRESH, Phase.UNSTARTED)
        return 0 if fresh else self.episode_length[i]

    def save_row(self, i: int) -> bytes:
        return pickle.dumps({name: column[i] for name, column in self.fields.items()})

    def set_seed(self, i: int, seed: int) -> None:
        self.episode_seed[i], self.reseeded = seed, True

    def load_row(self, i: int, saved: bytes) -> None:
        self.reseeded = True
        for name, value in pickle.loads(saved).items():
            self.fields[name][i] = value

    def obs_bytes(self, i: int) -> bytes:
        return obs_bytes(self.obs, i)


def obs_bytes(leaves: list[Any], i: int) -> bytes:
    return b"".join(x[i] if isinstance(x, Mailboxes | list) else x[i].tobytes() for x in leaves)


def _is_float(column: Any) -> bool:
    return isinstance(column, np.ndarray) and column.dtype.kind == "f" and column.size > 0
