"""A worker's part in a rollout: between two steps, it has the actor choose the next one."""

import pickle

from envloom.server.shards.base import Shard, failed_reply
from envloom.server.worker.chunks import Chunks
from envloom.shared.errors import EnvloomError
from envloom.shared.memory.control import (
    DRAWS,
    HALT,
    IDLE_MARK,
    MARKER,
    NEXT_COMMAND,
    NEXT_DRAWS,
    ROLLED,
    ROLLOUT,
    STEP,
    Control,
    Stage,
)
from envloom.shared.memory.doorbell import fence
from envloom.shared.memory.fields import Total
from envloom.shared.memory.rollout import Actor, Order, Outcome, RolloutMemory

_STEPS, _POLICY_MARK = int(Total.STEPS), Stage.POLICY.mark()


class Rollouts:
    """This gives a shard the steps of its rollouts."""

    def __init__(
        self, shard: Shard, words: Control, memory: RolloutMemory, doomed: tuple[int, str] = (0, "")
    ) -> None:
        """``doomed`` names the last rollout whose policy ended a worker, and says how."""
        self._shard, self._control, self._memory, self._doomed = shard, words, memory, doomed
        self._index, self._buffers = (index := shard.context.worker), shard.buffers
        self._progress, self._notices = words.progress[index].data, words.notices[index].data
        self.chunks = Chunks(shard, words, memory)  # whose steps it gives itself too
        self._actor: Actor | None = None
        self._order: Order | None = None

    def are_due(self) -> bool:
        return self._notices[ROLLOUT] != self._progress[ROLLED]

    def go_on(self, last: int) -> bool:
        """Give this worker its next STEP, after command ``last``. False if the rollout is over."""
        order, slot, number = self._order, last & 1, self._notices[ROLLOUT]
        try:
            order = order or self._begin(number)
            assert self._actor is not None
            self._progress[MARKER] = _POLICY_MARK
            step = int(self._shard.episodes.committed[slot].totals[_STEPS]) - order.first_step
            if step:
                self._actor.record(step - 1, slot)
            if step < order.steps and self._notices[HALT] != number:
                self._actor.act(step, slot)
                self._progress[MARKER] = IDLE_MARK
                command = last - last % NEXT_COMMAND + NEXT_COMMAND | STEP | 1 - slot
                self._control.commands[self._index] = command
                return True
        except BaseException as error:
            self._shard.leave_if_forked(error)
            outcome = Outcome(failure=failed_reply(error))
            self._buffers["outcomes"][self._index] = pickle.dumps(outcome)
            if self._order:
                self._control.notices[self._order.lease, HALT] = number
        self._order, self._progress[MARKER] = None, IDLE_MARK
        fence()
        self._progress[ROLLED] = number
        return False

    def _begin(self, number: int) -> Order:
        self._progress[MARKER] = Stage.IMPORT.mark()  # a policy may bring torch
        self._progress[DRAWS] = self._notices[NEXT_DRAWS]
        order = self._order = pickle.loads(self._buffers["orders"][self._index])
        if self._doomed[0] == number:
            raise EnvloomError(f"the policy ended its worker: {self._doomed[1]}")
        self._actor = self._actor or order.make_actor(self._buffers, self._index, self._memory)
        self._actor.begin(order)
        return order
