"""Reading a vector env's batched info, where ``_key`` says which envs have ``key``."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from envloom.server.shards.batched.base import BatchedShard
from envloom.server.slots.rows import Rows
from envloom.shared.memory.info_codec import Infos
from envloom.shared.memory.layout import MAX_REWARD_COMPONENTS, Discovered
from envloom.shared.spaces.casting import exact_array


def split_infos(info: dict[Any, Any]) -> Infos:
    infos: Infos = {}
    for key, values in info.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if is_mask or key in ("final_obs", "final_info"):
            continue
        if isinstance(values, dict):
            values = split_infos(values)
            present: Any = values
        else:
            mask = info.get(f"_{key}")
            present = range(len(values)) if mask is None else np.flatnonzero(mask).tolist()
        for i in present:
            infos.setdefault(i, {})[key] = values[i]
    return infos


def read_step(
    shard: BatchedShard, before: Rows, out: Rows, info: Any, last: Any, done: np.ndarray
) -> None:
    """``last`` holds the step's own info for the rows in ``done``, which may have been reset."""
    fields = out.fields
    fields["last_actor"][...] = before.fields["actor"]
    targets = {key: fields[f"column.{key}"] for key in shard.layout.columns}
    if "seat_rewards" in fields:
        targets["seat_rewards"] = fields["seat_rewards"]
    parts = info.get("reward_components", last.get("reward_components"))
    if "reward_components" in fields and parts is not None:
        width = min(np.shape(parts)[1], MAX_REWARD_COMPONENTS)
        targets["reward_components"] = fields["reward_components"][:, :width]
        shard.found[Discovered.REWARD_COMPONENTS] = width
    for key, target in targets.items():
        target[...] = 0
        _copy(info, key, target, shard.all)
        if last is not info:
            target[done] = 0
            _copy(last, key, target, done)
    if last is not info:
        for name, key, default in ("masks", "action_mask", 1), ("actor", "actor", 0):
            if name in fields:
                fields[f"final_{name}"][done] = default
                _copy(last, key, fields[f"final_{name}"], done)


def read_decision(shard: BatchedShard, out: Rows, info: Any, rows: np.ndarray) -> None:
    fields = out.fields
    for key in ("actor", "decision_kind", "decision_id"):
        if key in info and np.asarray(info[key]).dtype.kind in "iu":
            _copy(info, key, fields[key], rows)
    if "masks" not in fields:
        return
    masks = fields["masks"]
    if shard.handle.action_masks:
        info = {"action_mask": shard.handle.action_masks()}
    for leaf, column in zip(shard.layout.spec.obs_leaves, out.obs, strict=True):
        if leaf.path == ("action_mask",) and math.prod(leaf.shape) == masks.shape[1]:
            info = {"action_mask": column.reshape(masks.shape), **info}
    if "action_mask" in info:
        masks[rows] = True
        _copy(info, "action_mask", masks, rows)
        shard.found[Discovered.MASKS] = 1


def _copy(info: Any, key: str, target: np.ndarray, rows: np.ndarray) -> None:
    if key in info:
        values = exact_array(info[key], target.dtype, target.shape, f"info[{key!r}]")
        present = rows if f"_{key}" not in info else rows[info[f"_{key}"][rows]]
        target[present] = values[present]
