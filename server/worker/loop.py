"""A worker: it waits at its doorbell, carries out one command on its shard, and rings back."""

import os
import pickle
from time import perf_counter_ns

from envloom.server.shards.base import Shard, failed_reply
from envloom.shared import system
from envloom.shared.memory.buffers import Buffers
from envloom.shared.memory.control import (
    BUSY_NS,
    CALL,
    DONE,
    LEAVE,
    OPERATION_BITS,
    RESET,
    RING,
    STEP,
    TIMED_STEPS,
    Control,
)
from envloom.shared.memory.doorbell import Spinner, has_spare_core
from envloom.shared.protocol.channel import Channel
from envloom.shared.protocol.messages import Called, Recycling

_MEMORY_CHECK_NS = 2_000_000


class Worker:
    def __init__(
        self, shard: Shard, buffers: Buffers, words: Control, link: Channel, memory: int
    ) -> None:
        self._shard, self._control, self._link = shard, words, link
        self._index, self._options = shard.context.worker, shard.options
        self._requests, self._replies = buffers["requests"], buffers["replies"]
        # Restoring may leak as much as playing did. The margin keeps that from recycling for ever.
        limit = int(self._options.memory_limit or 0)
        self._memory_limit = limit if memory < limit or not limit else memory * 5 // 4
        self._memory_checked = 0

    def serve(self, go_bell: int, done_bell: int) -> None:
        # After a sleep the caches are cold, and a line here costs several times what it would in
        # a hot loop. So everything is a local, and a step takes the shortest way.
        index, shard = self._index, self._shard
        command = self._control.commands[index : index + 1].data
        progress, notices = self._control.progress[index].data, self._control.notices[index].data
        durations = self._control.step_ns[index].data
        slots, committed = shard.episodes.slots, shard.episodes.committed
        step, keep, derivations = shard.step, shard.episodes.keep, shard.derivations
        spin = Spinner(command).spin if has_spare_core(self._options.num_workers) else None
        read, write, limited, timed, pinned = os.read, os.write, self._memory_limit, 0, False

        last = progress[DONE]
        while not notices[LEAVE] or command[0] != last:
            if spin:
                spin(last + 1)
            read(go_bell, 8)
            word = command[0]
            if word == last:
                continue
            began, slot, operation = perf_counter_ns(), word & 1, word & OPERATION_BITS
            if operation == STEP:
                step(committed[1 - slot], slots[slot])
            elif operation == CALL:
                self._call(word)
            else:
                request = pickle.loads(self._requests[index])
                (shard.reset if operation == RESET else shard.resume)(
                    committed[1 - slot], slots[slot], request
                )
            if operation != CALL:
                for derive in derivations:
                    derive(slots[slot])
                keep(slots[slot])
            took = perf_counter_ns() - began
            progress[BUSY_NS] += took
            if operation == STEP:
                durations[timed] = took
                timed = (timed + 1) % TIMED_STEPS
            progress[DONE] = last = word
            try:  # noqa: SIM105
                write(done_bell, RING)
            except BlockingIOError:  # full of rings that no learner took
                pass
            if not pinned and timed:
                pinned = True
                self._pin()
            if limited and self._past_memory_limit(began):
                self._link.send(Recycling())
                return

    def _pin(self) -> None:
        """After the first step, by when an env has started any threads and children of its own.

        Those would inherit a pin, so a worker that has some is left as it is.
        """
        workers, cores = self._options.num_workers, system.allowed_cores()
        if workers >= len(cores) and system.runs_alone():
            system.wake_without_preempting()  # so that the learner rings every worker first
            if workers == len(cores):
                system.run_on([cores[self._index]])

    def _call(self, word: int) -> None:
        rows = self._shard.episodes.committed[word & 1]
        replies, calls = self._shard.call(rows, pickle.loads(self._requests[self._index]), word)
        try:
            self._replies[self._index] = pickle.dumps(replies)
        except ValueError as error:
            too_large = ValueError(f"one worker's results are too large to send: {error}")
            self._replies[self._index] = pickle.dumps([failed_reply(too_large)] * len(replies))
        if calls:
            self._link.send(Called(word, calls))

    def _past_memory_limit(self, now: int) -> bool:
        if now - self._memory_checked < _MEMORY_CHECK_NS:
            return False
        self._memory_checked = now
        return system.private_memory(os.getpid()) > self._memory_limit
