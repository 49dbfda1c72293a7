"""What the local and the inline transport share: commands and rows in this process's memory."""

import abc
import itertools
import pickle
from collections.abc import Sequence

import numpy as np

from envloom.client.core.chunks import ChunkOrders
from envloom.client.core.rollouts.arrays import Request, Result
from envloom.client.core.rollouts.orders import Orders
from envloom.client.frames import Frame, GatheredFrame, JoinedFrame, SlotFrame
from envloom.shared.errors import UsageError
from envloom.shared.memory import control
from envloom.shared.memory.buffers import KEPT, Buffers
from envloom.shared.memory.control import (
    CALL,
    GOES_ON,
    NEXT_COMMAND,
    RESET,
    STEP,
    Control,
    Reply,
    Requests,
)
from envloom.shared.memory.doorbell import fence, order
from envloom.shared.memory.layout import NESTED_ASIDES
from envloom.shared.memory.mailbox import Mailboxes
from envloom.shared.memory.rollout import RolloutMemory
from envloom.shared.saving.saved_env import Unfit

_MAX_CACHED_FRAMES = 4096


class MappedTransport(abc.ABC):
    shares_rollouts, outlasts_learner = True, False

    def __init__(
        self, words: Control, buffers: Buffers, lease: range, memory: RolloutMemory
    ) -> None:
        self.control, self.buffers, self._lease = words, buffers, lease
        self.layout = layout = buffers.layout
        shards = layout.shards[lease.start : lease.stop]
        envs = range(shards[0].start, shards[-1].stop)
        self.env_ids = range(layout.first_env_id + envs.start, layout.first_env_id + envs.stop)
        self.shards = [range(x.start - envs.start, x.stop - envs.start) for x in shards]
        self.everyone = range(len(lease))
        self.actions: Sequence[np.ndarray | Mailboxes | list[bytes]] = buffers.actions(envs)
        self.alerts: Sequence[int] = words.alerts.data
        self._requests: Mailboxes = buffers.part("requests", lease)
        self._replies: Mailboxes = buffers.part("replies", lease)
        self._commands = words.commands[lease.start : lease.stop]
        self._command = self._commands.data
        self._done = [words.progress[worker, :1].data for worker in lease]
        self._both_slots = {name: buffers[f"slots/{name}"] for name in layout.slot_fields}
        self._frames: dict[tuple[int, int, int], SlotFrame] = {}
        self.whole = [self._slot_frame(slot, 0, len(lease)) for slot in (0, 1)]
        self._sequence = self._last_sequence()
        self._orders = Orders(buffers, lease, memory)
        self._chunks = ChunkOrders(buffers, lease, memory)
        self._chunk_ends = words.notices[lease.start : lease.stop, control.CHUNK_END]
        self._may_roll = True  # the learner before may have left a rollout running
        self._asides = 0  # that are under way

    def slot(self, worker: int) -> int:
        return self._command[worker] & 1

    @abc.abstractmethod
    def start(self, operation: int, workers: Sequence[int]) -> None: ...

    def _write_commands(self, operation: int, workers: Sequence[int]) -> None:
        self._sequence += NEXT_COMMAND
        word, flip = self._sequence | operation, operation != CALL
        command = self._command
        if order:
            order()
        if len(workers) == 1:
            command[workers[0]] = word | (command[workers[0]] & 1) ^ flip
        else:
            self._commands.put(workers, [word | (command[w] & 1) ^ flip for w in workers])

    def step_chunk(self, columns: Sequence[np.ndarray]) -> None:
        horizon = columns[0].shape[1]
        self._chunks.place(columns)
        self._may_roll = True  # so that after an interrupt the sequence is read again
        self._chunk_ends.fill(end := self._sequence + horizon * NEXT_COMMAND)
        self.start(STEP | GOES_ON * (horizon > 1), self.everyone)
        self._await_chunk(end)
        self._sequence, self._may_roll = max(self._sequence, end), False
        for slot, run in itertools.groupby(self.everyone, self.slot):
            workers = list(run)
            frame = self._slot_frame(slot, workers[0], workers[-1] + 1)
            self._chunks.complete(frame.per_env, slot, range(workers[0], workers[-1] + 1))

    def _await_chunk(self, end: int) -> None:
        self._await_commands(self.everyone)

    def ask(self, operation: int, requests: Requests) -> None:
        for worker, request in requests.items():
            self._requests[worker] = pickle.dumps(request)
        self.start(operation, list(requests))

    @property
    def draws(self) -> int:
        return int(self.control.progress[self._lease, control.DRAWS].max())

    @draws.setter
    def draws(self, count: int) -> None:
        self.control.progress[self._lease, control.DRAWS] = count

    @property
    def next_seed(self) -> int | None:
        word = int(self.control.progress[self._lease.start, control.NEXT_SEED])
        return word - 1 if word else None

    @next_seed.setter
    def next_seed(self, seed: int | None) -> None:
        words = [0 if seed is None else seed + envs.start + 1 for envs in self.shards]
        self.control.progress[self._lease, control.NEXT_SEED] = np.array(words, np.uint64)

    def aside(self, requests: Requests) -> list[bytes | Unfit | None]:
        if (depth := self._asides) == NESTED_ASIDES:
            raise UsageError(f"signal handlers may save at most {depth - 1} deep in another save")
        try:
            self._asides = depth + 1
            if self._may_roll:
                self.await_roll(None)
            workers, boxes = list(requests), self.buffers["asides"]
            self._await_commands(workers)
            words = [control.next_aside(self._command[w], depth) for w in workers]
            cells = [control.aside_cell(self._lease[w], words[0]) for w in workers]
            if max(words) >= self._sequence + NEXT_COMMAND:
                self._sequence = max(words) // NEXT_COMMAND * NEXT_COMMAND
            for cell, request in zip(cells, requests.values(), strict=True):
                boxes[cell] = pickle.dumps(request, 5)
            fence()
            self._commands.put(workers, words)
            fence()
            self._await_commands(workers)
            return [answer for cell in cells for answer in pickle.loads(boxes[cell + 1])]
        finally:
            self._asides = depth

    def start_roll(self, request: Request) -> None:
        self._orders.place(request, [self.slot(worker) for worker in self.everyone])
        notices = self.control.notices[self._lease.start : self._lease.stop]
        notices[:, control.NEXT_DRAWS] = request.first_draw + request.steps
        self._may_roll = True
        fence()
        notices[:, control.ROLLOUT] = notices[:, control.ROLLOUT].max() + 1

    def finish_roll(self) -> Result:
        self.wait_idle(self.everyone)
        return self._orders.result()

    def halt(self) -> None:
        self.control.halt(self._lease)

    @abc.abstractmethod
    def await_roll(self, timeout: float | None) -> bool: ...

    @abc.abstractmethod
    def _await_commands(self, workers: Sequence[int]) -> None: ...

    def wait_idle(self, workers: Sequence[int]) -> None:
        if self._may_roll:
            self.await_roll(None)
            self._await_commands(self.everyone)
            self._sequence = max(self._sequence, self._last_sequence())
            # Workers that were cut short, or left by a learner that died, are in different slots.
            if strays := [w for w in self.everyone if self.slot(w) != self.slot(0)]:
                self.ask(RESET, {worker: {} for worker in strays})
                self._await_commands(strays)
            self._may_roll = False
        self._await_commands(workers)

    def _last_sequence(self) -> int:
        return int(self._commands.max()) // NEXT_COMMAND * NEXT_COMMAND

    def reply(self, worker: int) -> list[Reply]:
        return pickle.loads(self._replies[worker])

    def is_done(self, worker: int) -> bool:
        return self._done[worker][0] == self._command[worker] & ~GOES_ON

    def frame(self, workers: Sequence[int], *, kept: bool = False) -> Frame:
        command, first, last = self._command, workers[0], workers[-1]
        slots = [(command[worker] & 1) + KEPT * kept for worker in workers]
        if last - first == len(workers) - 1 and len(set(slots)) == 1:
            return self._slot_frame(slots[0], first, last + 1)
        parts = [self._slot_frame(slot, w, w + 1) for slot, w in zip(slots, workers)]  # noqa: B905
        return JoinedFrame(parts) if kept else GatheredFrame(self._both_slots, parts)

    def _slot_frame(self, slot: int, start: int, stop: int) -> SlotFrame:
        frame = self._frames.get((slot, start, stop))
        if frame is None:
            if len(self._frames) >= _MAX_CACHED_FRAMES:
                self._frames.clear()
            frame = SlotFrame(self.buffers, slot, self._lease[start:stop])
            self._frames[slot, start, stop] = frame
        return frame

    def worker_pids(self) -> list[int]:
        return self.control.notices[self._lease.start : self._lease.stop, control.PID].tolist()
