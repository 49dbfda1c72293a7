"""Checking a learner's actions, all of them before any is written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from envloom.shared.memory.mailbox import MAX_MESSAGE, dumps_by_value
from envloom.shared.spaces.action_map import ActionMap, stack_actions
from envloom.shared.spaces.casting import exact_array
from envloom.shared.spaces.leaves import Leaf
from envloom.shared.spaces.spec import Spec


def is_action_map(spec: Spec, actions: Any) -> bool:
    """Whether the keys name entities, and not the parts of a Dict space."""
    if isinstance(actions, ActionMap):
        return True
    if not isinstance(actions, Mapping):
        return False
    space = spec.action_space
    if isinstance(space, spaces.Dict) and (
        not space.spaces or any(key in space.spaces for key in actions)
    ):
        return False
    return not any(isinstance(key, str) for key in actions)


def from_action_map(spec: Spec, actions: Any, env_ids: Sequence[int], needed: Any) -> Any:
    entities: list[Any] = [(env, a) for env in env_ids for a in range(len(spec.agents) or 1)]
    if not spec.agents and not any(isinstance(key, tuple) for key in actions):
        entities = list(env_ids)
    return stack_actions(spec.action_space, actions, entities, needed)


def action_columns(spec: Spec, actions: Any, envs: int) -> list[Any]:
    """Per leaf, an array ``[envs, (agents,) ...]`` or a list of pickles."""
    agents = (len(spec.agents),) if spec.agents else ()
    rows = envs * (len(spec.agents) or 1)
    # A list of dicts can only be one action per env. A list for a Tuple space is its parts.
    per_env = isinstance(spec.action_space, spaces.Dict) and isinstance(actions, (list, tuple))
    parts = len(spec.action_space) if isinstance(spec.action_space, spaces.Tuple) else None
    if parts is not None and hasattr(actions, "__len__") and len(actions) != parts:
        raise ValueError(
            f"actions: expected a tuple of {parts} batched parts but received {len(actions)}"
        )
    if isinstance(spec.action_space, spaces.Dict) and isinstance(actions, Mapping):
        known = list(spec.action_space.spaces)
        if len(actions) > len(known):
            raise ValueError(f"actions: expected the keys {known} but received {list(actions)}")
    columns: list[Any] = []
    for leaf in spec.action_leaves:
        if per_env:
            value = [leaf.pick(action, "action") for action in actions]
        else:
            value = leaf.pick(actions, "actions")
        if leaf.opaque:
            columns.append(_pickles(leaf, value, rows))
        else:
            array = exact_array(value, leaf.dtype, (rows, *leaf.shape), leaf.label("actions"))
            columns.append(array.reshape(envs, *agents, *leaf.shape))
    return columns


def _pickles(leaf: Leaf, values: Any, rows: int) -> list[bytes]:
    what = leaf.label("actions")
    if not isinstance(values, (list, tuple, np.ndarray)):
        raise TypeError(f"{what}: expected a list of {rows} actions but received {values!r:.80}")
    if len(values) != rows:
        raise ValueError(f"{what}: expected {rows} actions but received {len(values)}")
    pickles = [dumps_by_value(value) for value in values]
    if (largest := max(map(len, pickles))) > MAX_MESSAGE:
        raise ValueError(f"{what}: expected at most {MAX_MESSAGE:,} bytes but received {largest:,}")
    return pickles
