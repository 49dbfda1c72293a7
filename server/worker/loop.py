"""A worker: it waits at its doorbell, carries out one command on its shard, and rings back."""

import os
import pickle
import socket
from time import perf_counter_ns

from envloom.server.recovery import loading
from envloom.server.recovery.catch_up import Command
from envloom.server.recovery.saving import Saver
from envloom.server.shards.base import Shard, failed_reply
from envloom.server.worker.placement import Placement
from envloom.server.worker.rollouts import Rollouts
from envloom.server.worker.upkeep import Upkeep
from envloom.shared.memory import control
from envloom.shared.memory.control import (
    APART,
    BUSY_NS,
    CALL,
    DONE,
    GIVES_WAY,
    GOES_ON,
    IDLE_MARK,
    LEARNER_CORE,
    MARKER,
    STEP,
    TIMED_STEPS,
    Control,
)
from envloom.shared.memory.doorbell import Poller, fence, give_way, order, ring
from envloom.shared.memory.fields import Total
from envloom.shared.protocol.channel import Channel
from envloom.shared.protocol.messages import REHEARSER, Called, Done, Paused, Recycling, Save, Spawn
from envloom.shared.saving.protocol import Answer
from envloom.shared.saving.saved_env import Purpose, Take, Unfit
from envloom.shared.system import current_core


class Worker:
    def __init__(
        self, shard: Shard, words: Control, link: Channel, upkeep: Upkeep, rollouts: Rollouts
    ) -> None:
        self._shard, self._control, self._link, self._upkeep = shard, words, link, upkeep
        self._rollouts, self._chunks = rollouts, rollouts.chunks
        self._index, self._saver = shard.context.worker, Saver(shard, self._start_rehearser)

    def serve(self, go_bell: int, done_bell: int) -> None:
        # After a sleep the caches are cold, and a line here costs several times what it would in
        # a hot loop. So everything is a local, and a step takes the shortest way.
        index, shard, upkeep = self._index, self._shard, self._upkeep
        command = self._control.commands[index : index + 1].data
        progress, notices = self._control.progress[index].data, self._control.notices[index].data
        durations = self._control.step_ns[index].data
        slots, committed = shard.episodes.slots, shard.episodes.committed
        step, complete = shard.step, shard.complete
        asleep, awaited = self._control.asleep.data, self._control.awaited.data
        place = self._control.places[index].data
        placement = Placement(shard.options, self._control, index)
        poll = Poller(placement.waits_for_others).poll
        attention, operation_bits = control.ATTENTION, control.OPERATION_BITS
        placement.look()

        last, busy, seen, timed, asleep[index] = progress[DONE], progress[BUSY_NS], -1, 0, 0
        rolling, watching = False, upkeep.is_watching
        while True:
            word = command[0]
            if word != last:
                if order:
                    order()
                if word & GIVES_WAY:
                    placement.look()
                    give_way()
                began, slot = perf_counter_ns(), word & 1
                if word & operation_bits == STEP:
                    out = slots[slot]
                    step(committed[1 - slot], out)
                    complete(out)
                    durations[timed % TIMED_STEPS] = took = perf_counter_ns() - began
                    timed += 1
                else:
                    self._carry_out(word)
                    took = perf_counter_ns() - began
                progress[BUSY_NS] = busy = busy + took
                if watching:
                    upkeep.look_for_writes(shard, word, busy)
                if order:
                    order()
                progress[DONE] = last = word
                progress[MARKER] = IDLE_MARK
                fence()
                if awaited[index]:
                    ring(done_bell)
                if not timed & 15:
                    placement.look()
                upkeep.commands_left -= 1
                if busy >= upkeep.due_ns or upkeep.commands_left <= 0:
                    seen = -1
            if notices[attention] != seen:
                seen = notices[attention]
                if order:
                    order()
                if notices[control.PAUSE] and not (rolling or last & GOES_ON):
                    if not self._pause(last):
                        return
                    seen = -1
                elif notices[control.LEAVE] and command[0] != last:
                    seen = -1
                elif notices[control.LEAVE]:
                    return
                elif not upkeep.attend(shard, last, busy):
                    self._leave_states(last)
                    return
                rolling = self._rollouts.are_due()
            if last & GOES_ON and command[0] == last:
                self._chunks.go_on(last)
                seen = -1 if notices[control.PAUSE] else seen
                continue
            if rolling and command[0] == last:
                if rolling := self._rollouts.go_on(last):
                    continue
                ring(done_bell)
                if notices[control.PAUSE]:
                    seen = -1
                    continue
            # On the core of a learner to which it cannot give way, polling would hold that up.
            in_the_way = place[APART] and place[LEARNER_CORE] == current_core()
            if command[0] == last and (in_the_way or not poll(command, last)):
                asleep[index] = 1
                fence()
                if command[0] == last and notices[attention] == seen:
                    os.read(go_bell, 4096)
                asleep[index] = 0

    def _pause(self, last: int) -> bool:
        """Saves for the coordinator until that lets it go on. Returns False if it is to leave."""
        self._link.send(Paused())
        while isinstance(message := self._link.receive(), Save):
            self._link.send(Paused(pickle.dumps(self._states(last, Purpose.CHECKPOINT), 5)))
        return isinstance(message, Done)

    def _leave_states(self, last: int) -> None:
        """Hands the envs on to a new worker, since a fork of this one would carry its leak."""
        answers = self._states(last, Purpose.RECYCLING)
        self._link.send(Recycling([x if isinstance(x, bytes) else b"" for x in answers]))

    def _states(self, last: int, purpose: Purpose) -> list[Answer]:
        request = dict.fromkeys(range(self._shard.size), Take(purpose))
        return self._saver.answer(self._shard.episodes.committed[last & 1], request)

    def _start_rehearser(self, line: socket.socket) -> None:
        self._link.send(Spawn(REHEARSER, fds=[line.fileno()]))

    def _carry_out(self, word: int) -> None:
        """Carries out any command but a plain step, and logs it for the standby."""
        if word & control.OPERATION_BITS != control.ASIDE:
            rows = self._shard.episodes.committed[self._control.done(self._index) & 1]
            request = self._shard.buffers["requests"][self._index]
            self._upkeep.log(Command(word, int(rows.totals[Total.STEPS]), request))
        if calls := carry_out(self._shard, self._saver, word):
            self._link.send(Called(word, pickle.dumps(calls, 5)))
            self._upkeep.note_calls(calls)


def carry_out(shard: Shard, saver: Saver, word: int) -> loading.Calls:
    """Carries out any command but a plain step. Returns the calls that the journal is to record."""
    index, buffers, rows = shard.context.worker, shard.buffers, shard.episodes.committed[word & 1]
    if word & control.OPERATION_BITS == control.ASIDE:
        cells, cell = buffers["asides"], control.aside_cell(index, word)
        answers = saver.answer(rows, pickle.loads(cells[cell]))
        try:
            cells[cell + 1] = pickle.dumps(answers, 5)
        except ValueError as error:
            why = f"one worker's states are too large to send: {error}. Use more workers."
            cells[cell + 1] = pickle.dumps([Unfit(why)] * len(answers))
        return []
    request = pickle.loads(buffers["requests"][index])
    if word & control.OPERATION_BITS != CALL:
        return loading.carry_out(shard, word, request)
    replies, calls = shard.call(rows, request, word)
    try:
        buffers["replies"][index] = pickle.dumps(replies)
    except ValueError as error:
        too_large = ValueError(f"one worker's results are too large to send: {error}")
        buffers["replies"][index] = pickle.dumps([failed_reply(too_large)] * len(replies))
    return calls
