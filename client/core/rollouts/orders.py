"""The learner's side of a rollout in this machine's shared memory."""

import pickle

import numpy as np

from envloom.client.core.rollouts.actor import Details, ShardActor
from envloom.client.core.rollouts.arrays import Plan, Request, Result, plan_of, rows_of
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import Reply
from envloom.shared.memory.fields import Total
from envloom.shared.memory.mailbox import dumps
from envloom.shared.memory.rollout import Order, Outcome, RolloutMemory, require_memory


class Orders:
    def __init__(self, buffers: Buffers, lease: range, memory: RolloutMemory) -> None:
        self._buffers, self._lease, self._memory = buffers, lease, memory
        self._rows = rows_of(buffers.layout, lease)
        self.first_env_id = 0  # of a learner's lease, from which its draws count
        self._policy_stretch, _, *self._array_stretches = memory.stretches(lease)
        self._structure = (None, 0)  # the key and the size of the one that is in the memory

    def place(self, request: Request, slots: list[int]) -> None:
        """Write all that the workers will read. ``slots`` has each one's current rows."""
        policy, buffers = request.policy, self._buffers
        key, start = (policy.key, len(policy.structure)) if policy else (None, 0)
        is_there = key == self._structure[0]
        start = self._structure[1] if is_there else start
        weights = policy.weights if policy else []
        end = start + sum(map(len, weights))
        self._steps = request.steps
        state = request.state_entries()
        self._plan = plan_of(buffers.layout, request.steps, self._rows, state)
        self._stretch = stretch = self._array_stretches[request.buffer]
        if self._plan.end > (held := self._memory.mapped(stretch)):
            require_memory(self._plan.end, held)
        arrays = self._plan.arrays(self._memory.take(stretch, self._plan.end))
        if policy:
            memory = self._memory.take(self._policy_stretch, end)
            self._structure = None, 0
            if not is_there:
                memory[:start] = np.frombuffer(policy.structure, np.uint8)
            self._structure = key, start  # type: ignore[assignment]
            if weights:
                np.concatenate(weights, out=memory[start:end])
        for k, column in enumerate(request.actions):
            arrays[f"actions.{k}"][...] = column
        for k, part in enumerate(request.state):
            arrays[f"state.{k}"][...] = part
        for worker, slot in zip(self._lease, slots, strict=True):
            seed = int(buffers[f"{slot}/seed_origin"][buffers.layout.shards[worker].start, 0])
            details = Details(
                self._policy_stretch,
                stretch,
                key,
                start,
                end,
                seed,
                request.first_draw,
                self.first_env_id,
                request.state_form and request.state_form.on_cpu(),
                state,
            )
            first_step = int(buffers[f"{slot}/totals"][worker, Total.STEPS])
            order = Order(ShardActor, self._lease, first_step, request.steps, details)
            buffers["orders"][worker], buffers["outcomes"][worker] = pickle.dumps(order), b""

    def result(self) -> Result:
        """Once every worker has ended."""
        cells = self._buffers.part("outcomes", self._lease)
        outcomes: list[Outcome] = [pickle.loads(x) if x else Outcome() for x in cells]
        for failure in filter(None, (outcome.failure for outcome in outcomes)):
            return Result({}, failure)
        if len(kinds := {outcome.extras for outcome in outcomes}) > 1:
            return Result({}, unlike_extras(kinds))
        named = ((f"extra.{name}", dtype, shape) for name, dtype, shape in kinds.pop())
        extras = Plan(self._plan.end, self._steps, self._rows, named)
        memory = self._memory.take(self._stretch, extras.end)
        return Result(self._plan.arrays(memory) | extras.arrays(memory), None)


def unlike_extras(kinds: object) -> Reply:
    text = f"extras: expected the same names, dtypes and shapes in every shard but received {kinds}"
    return Reply(False, dumps(ValueError(text)), text)
