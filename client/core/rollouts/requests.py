"""Checking what ``Pool.rollout`` was given."""

from typing import Any

import numpy as np

from envloom.client.core.rollouts import policies
from envloom.client.core.rollouts.arrays import Request, plan_of
from envloom.client.core.rollouts.outputs import without_tensors
from envloom.client.core.rollouts.policy_state import StateForm
from envloom.shared.checks import integer
from envloom.shared.errors import UsageError
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.spaces.casting import exact_array

MAX_STEPS = 1 << 48


def request_for(
    layout: MemoryLayout, envs: int, policy: Any, steps: object, state: Any, *, sends_policy: bool
) -> tuple[Request, int]:
    """Also the size of its arrays."""
    spec, count = layout.spec, integer(1, MAX_STEPS)("steps", steps)
    rows = envs * (len(spec.agents) or 1)
    if layout.options.autoreset == "disabled":
        raise UsageError("a rollout needs autoreset: pass 'same_step' or 'next_step' to make")
    if any(leaf.opaque for leaf in spec.obs_leaves + spec.action_leaves):
        raise ValueError(f"a rollout needs spaces of fixed size but has {spec.summary()}")
    form = None if state is None else StateForm.of(state)
    parts = [x.copy() for x in form.arrays(state, rows)] if form else []
    request = Request(count, None, [], form, parts)
    size = plan_of(layout, count, rows, request.state_entries()).end
    if callable(policy):
        return request._replace(policy=policies.pack(policy) if sends_policy else None), size
    if form:
        raise TypeError("state: only a policy has one, but received the actions themselves")
    if not hasattr(policy, "__len__") or isinstance(policy, str):
        expected = "a function of (batch, rng), or actions [steps, rows, ...],"
        raise TypeError(f"policy: expected {expected} but received {policy!r:.80}")
    given, columns = without_tensors(policy), []
    for leaf in spec.action_leaves:
        shape, what = (count, rows, *leaf.shape), leaf.label("actions")
        # A copy, since the learner may change them while a cluster has yet to send them.
        columns.append(np.array(exact_array(leaf.pick(given, "actions"), leaf.dtype, shape, what)))
    return request._replace(actions=columns), size
