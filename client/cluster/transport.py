"""What ``Pool`` expects of a barrier, over Ray. Its "workers" are groups.

A command is kept until its answer has been applied, and applying one twice does no harm. So it
can be sent again: after a KeyboardInterrupt, or to the actor that replaces a lost one.
"""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from envloom.client.cluster.node_actor import NodeUpdate
from envloom.client.cluster.node_handle import LOOK_SECONDS, NodeHandle, own_error
from envloom.client.cluster.packing import PackedFrame
from envloom.client.cluster.ray_session import import_ray
from envloom.client.cluster.settings import Settings
from envloom.client.cluster.stats import ClusterStats
from envloom.client.core.frames import Frame, JoinedFrame
from envloom.shared.errors import ServerGone, SpecMismatch, StartError
from envloom.shared.faults.panic import Panic
from envloom.shared.memory.control import CALL, STEP
from envloom.shared.memory.layout import Discovered, MemoryLayout, Phase
from envloom.shared.protocol.channel import Message
from envloom.shared.protocol.launch import Launch
from envloom.shared.text import printable

MAX_FAILED_STARTS = 3  # of one node in a row
_CLOSE_SECONDS = 20.0


class _Command(NamedTuple):
    sequence: int = 0
    slot: int = 0  # alternates as a local pool's does, so that batches go stale alike
    operation: int = 0
    request: Any = None


class _Flight(NamedTuple):
    sequence: int
    generation: int
    reference: Any


@dataclass
class GroupState:
    """The learner's end of one group."""

    node: NodeHandle
    group: int  # within the node
    rows: PackedFrame
    generation: int = 0  # of the actor that knows these rows
    done: int = 0
    flight: _Flight | None = None
    replies: Any = None
    settings: Settings = field(default_factory=Settings)


class RayTransport:
    def __init__(
        self, launch: Launch, nodes: list[NodeHandle], on_close: Callable[[], None]
    ) -> None:
        self._nodes, self._on_close = nodes, on_close
        self._pid = os.getpid()
        self._lost = import_ray().exceptions.RayError
        self._ledger = ClusterStats(launch)
        self._lines: list[GroupState] = []
        try:
            self._open(launch)
        except BaseException:
            self.close()
            raise
        self.env_ids = range(launch.options.num_envs)
        self.shards = [shard for node in nodes for shard in node.shards]
        self.everyone = range(len(self.shards))
        self.alerts = self._ledger.alerted
        rows = (len(self.env_ids), *self.layout.agent_shape)
        self.actions: list[Any] = [
            [b""] * rows[0] if leaf.opaque else np.zeros((*rows, *leaf.shape), leaf.dtype)
            for leaf in self.layout.spec.action_leaves
        ]
        self.whole = [self.frame(self.everyone)] * 2
        self._commands = dict.fromkeys(self.everyone, _Command())
        self._sequence = 0
        self._rung: dict[int, None] = {}  # groups that `finished` has yet to return

    def _open(self, launch: Launch) -> None:
        for node in self._nodes:
            node.place(None)
        found = np.zeros(len(Discovered), np.uint32)
        for node, reference in [(x, x.actor.describe.remote()) for x in self._nodes]:
            try:
                spec, rows, news = node.wait(reference)
            except self._lost as error:
                why = StartError(f"{node} could not start: {printable(str(error))}")
                raise own_error(error) or why from None
            layout = MemoryLayout(pickle.loads(spec), launch.options)
            if not self._lines:
                self.layout = layout
            elif layout.spec_hash != self.layout.spec_hash:
                raise SpecMismatch(
                    f"the envs of a pool must have the same spaces, but env {node.envs[0]} has "
                    f"{layout.spec.summary()} and env 0 has {self.layout.spec.summary()}"
                )
            node.answered = True
            self._hear(node, news)
            for group, (shard, pieces) in enumerate(zip(node.shards, rows, strict=True)):
                frame = PackedFrame(self.layout, found, len(shard), {}).after(pieces)
                self._lines.append(GroupState(node, group, frame))

    @property
    def server_pid(self) -> int:
        return self._nodes[0].stats.get("pid", 0)

    def slot(self, worker: int) -> int:
        return self._commands[worker].slot

    def step_everyone(self, slot: int) -> None:
        self.start(STEP, self.everyone)
        self.wait_idle(self.everyone)
        self.whole[slot] = self.frame(self.everyone)

    def start(self, operation: int, workers: Sequence[int]) -> None:
        self.ask(operation, {worker: self._actions_of(self.shards[worker]) for worker in workers})

    def _actions_of(self, envs: range) -> list[Any]:
        parts = (column[envs.start : envs.stop] for column in self.actions)
        return [part.tobytes() if isinstance(part, np.ndarray) else part for part in parts]

    def ask(self, operation: int, requests: dict[int, Any]) -> None:
        self._sequence += 1
        flip = operation != CALL
        commands = {
            worker: _Command(self._sequence, self.slot(worker) ^ flip, operation, request)
            for worker, request in requests.items()
        }
        self._commands.update(commands)  # in one step, which an interrupt cannot split
        self.nudge(list(requests))

    def reply(self, worker: int) -> Any:
        return self._lines[worker].replies

    def is_done(self, worker: int) -> bool:
        return self._lines[worker].done == self._commands[worker].sequence

    def nudge(self, workers: Sequence[int]) -> None:
        """Send the commands that are not on their way."""
        for worker in workers:
            line, command = self._lines[worker], self._commands[worker]
            if self.is_done(worker) or (line.flight and line.flight.sequence == command.sequence):
                continue
            node = line.node
            NodeHandle.ray()
            replaced = line.generation != node.generation
            resumption = (line.rows.pieces, line.settings.rounds()) if replaced else None
            message = pickle.dumps(
                (line.group, command.sequence, command.operation, command.request, resumption), 5
            )
            reference = node.actor.exchange.remote(message)
            line.flight = _Flight(command.sequence, node.generation, reference)
            node.traffic["bytes_sent"] += len(message)

    def wait_idle(self, workers: Sequence[int]) -> None:
        self.nudge(workers)
        for worker in workers:
            while not self.is_done(worker):
                self._collect(worker)

    def finished(self, timeout: float | None) -> list[int]:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while busy := [worker for worker in self.everyone if not self.is_done(worker)]:
            self.nudge(busy)
            # The oldest first, since Ray returns the first of those that are ready.
            busy.sort(key=lambda worker: self._commands[worker].sequence)
            flights = {x.reference: worker for worker in busy if (x := self._lines[worker].flight)}
            seconds = 0 if self._rung else min(max(deadline - time.monotonic(), 0), LOOK_SECONDS)
            wanted = 1 if seconds else len(flights)
            ready, _ = NodeHandle.ray().wait(list(flights), num_returns=wanted, timeout=seconds)
            for reference in ready:
                self._collect(flights[reference])
            if not self._rung:
                for node in self._nodes:
                    node.check_room()
            if self._rung or not seconds:
                break
        rung, self._rung = self._rung, {}
        return [worker for worker in rung if self.is_done(worker)]

    def _collect(self, worker: int) -> None:
        """Wait for a group's answer and apply it. If its node is lost, send the command again."""
        line, command = self._lines[worker], self._commands[worker]
        node, flight = line.node, line.flight
        assert flight is not None
        current = flight.generation == node.generation
        try:
            # An earlier actor's answer must not wait for room to be found for the present one.
            answer = (
                node.wait(flight.reference) if current else NodeHandle.ray().get(flight.reference)
            )
        except self._lost as error:
            if current:
                self._replace(node, error)
            line.flight = None
            self.nudge([worker])
            return
        result, news = pickle.loads(answer)
        if command.operation == CALL:
            line.replies = result
            line.settings.record(command.request, result)
        else:
            line.rows = line.rows.after(result)
        self._rung[worker] = None
        line.generation, line.done, line.flight = flight.generation, command.sequence, None
        node.traffic["messages"] += 1
        node.traffic["bytes_received"] += len(answer)
        if current:
            node.answered, node.failures = True, 0
        if news:
            self._hear(node, news, current=current)

    def _hear(self, node: NodeHandle, news: NodeUpdate, *, current: bool = True) -> None:
        self._ledger.hear(news)
        if current:
            node.stats = news.stats

    def _replace(self, node: NodeHandle, error: BaseException) -> None:
        why = str(own_error(error) or error)
        if node.answered:
            lines = [line for line in self._lines if line.node is node]
            rows = [line.rows for line in lines if line.generation == node.generation]
            episodes = sum(int((x.per_env("phase") <= Phase.FRESH).sum()) for x in rows)
            self._ledger.lose(node, why, episodes)
        else:
            node.failures += 1
        if node.failures >= MAX_FAILED_STARTS:
            raise ServerGone(f"{node} cannot be started again: {printable(why)}") from None
        node.place(self.layout.spec_hash)

    def frame(self, workers: Sequence[int]) -> Frame:
        # Joining copies, even one part, so the learner gets arrays that it may write to.
        return JoinedFrame([self._lines[worker].rows for worker in workers])

    def worker_pids(self) -> list[int]:
        return [worker["pid"] for worker in self.stats()["workers"]]

    def take_alerts(self) -> list[Message]:
        alerts = self._ledger.alerts
        return [alerts.popleft() for _ in range(len(alerts))]

    def panics(self) -> list[Panic]:
        self._gather_news()
        return self._ledger.panics()

    def stats(self) -> dict[str, Any]:
        self._gather_news()
        totals = np.concatenate([line.rows.totals for line in self._lines])
        return self._ledger.stats(self._nodes, totals, self.layout.spec_hash)

    def _gather_news(self) -> None:
        """From the nodes that are up: one that is being started again is not waited for."""
        NodeHandle.ray()
        for node, reference in [(x, x.actor.news.remote()) for x in self._nodes if x.answered]:
            try:
                self._hear(node, node.wait(reference))
            except self._lost as error:
                self._replace(node, error)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        try:
            with contextlib.suppress(ServerGone):  # Ray has gone, and its actors with it
                ray = NodeHandle.ray()
                closing = [x.actor.close.remote() for x in self._nodes if self._can_close(x)]
                if closing:
                    ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
                for node in self._nodes:
                    node.kill()
        finally:
            self._on_close()

    def _can_close(self, node: NodeHandle) -> bool:
        """Else it has no server yet, or its one thread is waiting for a step: it is just killed."""
        stepping = any(line.flight for line in self._lines if line.node is node)
        return node.answered and (len(node.groups) > 1 or not stepping)
