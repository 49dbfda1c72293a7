"""A worker: it waits at its doorbell, carries out one command on its shard, and rings back."""

import os
import pickle
from time import perf_counter_ns

from envloom.server.shards.base import Shard, failed_reply
from envloom.server.worker.catch_up import Command
from envloom.server.worker.upkeep import Upkeep
from envloom.shared.memory import control
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import (
    BUSY_NS,
    CALL,
    DONE,
    IDLE_MARK,
    MARKER,
    RING,
    STEP,
    Control,
)
from envloom.shared.memory.doorbell import Spinner, has_spare_core
from envloom.shared.memory.fields import Total
from envloom.shared.protocol.channel import Channel
from envloom.shared.protocol.messages import Called


class Worker:
    def __init__(
        self, shard: Shard, buffers: Buffers, words: Control, link: Channel, upkeep: Upkeep
    ) -> None:
        self._shard, self._control, self._link, self._upkeep = shard, words, link, upkeep
        self._index = shard.context.worker
        self._requests, self._replies = buffers["requests"], buffers["replies"]

    def serve(self, go_bell: int, done_bell: int) -> None:
        # After a sleep the caches are cold, and a line here costs several times what it would in
        # a hot loop. So everything is a local, and a step takes the shortest way.
        index, shard, upkeep = self._index, self._shard, self._upkeep
        command = self._control.commands[index : index + 1].data
        progress, notices = self._control.progress[index].data, self._control.notices[index].data
        durations = self._control.step_ns[index].data
        slots, committed = shard.episodes.slots, shard.episodes.committed
        step, keep, derivations = shard.step, shard.episodes.keep, shard.derivations
        spin = Spinner(command).spin if has_spare_core(shard.options.num_workers) else None
        read, write, timed = os.read, os.write, 0
        attention, operation_bits, timed_steps = (
            control.ATTENTION,
            control.OPERATION_BITS,
            control.TIMED_STEPS,
        )

        last, busy, seen = progress[DONE], progress[BUSY_NS], -1
        while True:
            word = command[0]
            if word == last:
                if notices[attention] == seen:
                    if spin:
                        spin(last + 1)
                    read(go_bell, 8)
                    continue
            else:
                began, slot = perf_counter_ns(), word & 1
                if word & operation_bits == STEP:
                    out = slots[slot]
                    step(committed[1 - slot], out)
                    for derive in derivations:
                        derive(out)
                    keep(out)
                    durations[timed] = took = perf_counter_ns() - began
                    timed = (timed + 1) % timed_steps
                else:
                    self._carry_out(word)
                    took = perf_counter_ns() - began
                progress[BUSY_NS] = busy = busy + took
                progress[DONE] = last = word
                progress[MARKER] = IDLE_MARK
                try:  # noqa: SIM105
                    write(done_bell, RING)
                except BlockingIOError:  # full of rings that no learner took
                    pass
                upkeep.commands_left -= 1
                if busy < upkeep.due_ns and upkeep.commands_left > 0 and notices[attention] == seen:
                    continue
            seen = notices[attention]
            if notices[control.LEAVE] and command[0] != last:
                seen = -1
            elif notices[control.LEAVE] or not upkeep.attend(shard, last, busy):
                return

    def _carry_out(self, word: int) -> None:
        """Any command but a step."""
        shard, request = self._shard, self._requests[self._index]
        rows = shard.episodes.committed[self._control.done(self._index) & 1]
        self._upkeep.log(Command(word, int(rows.totals[Total.STEPS]), request))
        if word & control.OPERATION_BITS != CALL:
            shard.carry_out(word, pickle.loads(request))
            return
        replies, calls = shard.call(rows, pickle.loads(request), word)
        try:
            self._replies[self._index] = pickle.dumps(replies)
        except ValueError as error:
            too_large = ValueError(f"one worker's results are too large to send: {error}")
            self._replies[self._index] = pickle.dumps([failed_reply(too_large)] * len(replies))
        if calls:
            self._link.send(Called(word, pickle.dumps(calls, 5)))
