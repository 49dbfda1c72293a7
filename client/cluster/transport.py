"""The transport over Ray. What takes one command here is a group of a node's workers.

A command is kept until its answer has been applied, and applying one twice does no harm. So it
can be sent again: after a KeyboardInterrupt, or to the actor that replaces a lost one.
"""

import contextlib
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple, cast

import numpy as np

from envloom.client.cluster import rollouts
from envloom.client.cluster.node_handle import LOOK_SECONDS, Frozen, NodeHandle, own_error
from envloom.client.cluster.packing import PackedFrame
from envloom.client.cluster.ray_session import import_ray
from envloom.client.cluster.starting import start_nodes
from envloom.client.cluster.stats import ClusterStats
from envloom.client.cluster.worker_group import CHUNK, ROLL, Actions, Entries, Resumption
from envloom.client.core.countdown import Countdown
from envloom.client.core.rollouts.arrays import Request, Result
from envloom.client.core.rollouts.orders import unlike_extras
from envloom.client.frames import Frame, JoinedFrame
from envloom.client.keeping.rollouts import Spares
from envloom.shared.errors import RESUME, ServerGone
from envloom.shared.faults.call_log import CallLog, as_settings
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.faults.panic import Alert, Panic
from envloom.shared.memory.control import ASIDE, CALL, LOAD, STEP, STEP_SOME, Call, Reply, Requests
from envloom.shared.memory.fields import Discovered, Phase
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.memory.mailbox import Mailboxes, dumps
from envloom.shared.protocol.launch import ResolvedLaunch
from envloom.shared.protocol.stats import Stats
from envloom.shared.saving.saved_env import Put, SavedEnv, Unfit
from envloom.shared.text import printable

MAX_FAILED_STARTS = 3  # of one node in a row
_CLOSE_SECONDS = 20.0
_NONE = dumps(None)


class _Command(NamedTuple):
    sequence: int
    slot: int  # alternates as a local pool's does
    operation: int
    request: Any
    answers: list[bytes | Unfit | None] | None = None  # where an ASIDE's go


class _Flight(NamedTuple):
    sequence: int
    generation: int
    reference: object


@dataclass
class GroupState:
    """The learner's end of one group."""

    node: NodeHandle
    group: int  # within the node
    rows: PackedFrame
    generation: int = 0  # of the actor that knows these rows
    done: int = 0
    flight: _Flight | None = None
    replies: list[Reply] = field(default_factory=list)
    rolled: tuple[Reply | None, rollouts.Packed] = field(default_factory=lambda: (None, {}))
    policy: tuple[int, int] | None = None  # the one that it has: the actor's generation, its key
    calls: CallLog = field(default_factory=CallLog)
    wrappers: dict[int, bytes] = field(default_factory=dict)  # their states, by env

    def record(self, calls: Mapping[int, Call]) -> None:
        for (env, call), reply in zip(calls.items(), self.replies, strict=True):
            if reply.worked and call.recorded and call.persists(returned_none=reply.data == _NONE):
                self.calls.add(env, RecordedCall(0, 0, *call, True))

    def take_settings(self, puts: Mapping[int, Put]) -> None:
        for env, put in puts.items():
            self.calls.forget(env)
            for call in as_settings(SavedEnv.unpack(put.state).calls):
                self.calls.add(env, call)

    def lighten(self, request: Request) -> Request:
        """Without the policy's structure, if the group has that."""
        policy = request.policy
        if policy and self.policy == (self.node.generation, policy.key):
            return request._replace(policy=policy._replace(structure=b""))
        return request

    def resumption(self) -> Resumption:
        each = [[(env, x.call) for x in self.calls.of(env, 1)] for env in range(self.rows.size)]
        calls: list[Entries] = [dict(filter(None, x)) for x in zip_longest(*each)]
        return Resumption(self.rows.pieces, calls, self.wrappers)


class RayTransport:
    shares_rollouts = outlasts_learner = False

    def __init__(
        self, launch: ResolvedLaunch, nodes: list[NodeHandle], on_close: Callable[[], None]
    ) -> None:
        self._nodes, self._on_close = nodes, on_close
        self._pid = os.getpid()
        self._lost = import_ray().exceptions.RayError, Frozen
        self._stats = ClusterStats(launch)
        self._groups: list[GroupState] = []
        try:
            self._open(launch)
        except BaseException:
            self.close()
            raise
        self.env_ids = range(launch.options.num_envs)
        self.shards = [shard for node in nodes for shard in node.shards]
        self.everyone = range(len(self.shards))
        self.alerts: Sequence[int] = self._stats.alerted
        rows = (len(self.env_ids), *self.layout.agent_shape)
        self.actions: Sequence[np.ndarray | Mailboxes | list[bytes]] = [
            [b""] * rows[0] if leaf.opaque else np.zeros((*rows, *leaf.shape), leaf.dtype)
            for leaf in self.layout.spec.action_leaves
        ]
        self._commands = dict.fromkeys(self.everyone, _Command(0, 0, CALL, {}))
        self._sequence = self._asides = 0  # the second counts down
        self._spares = Spares()
        self.draws = 0
        self.next_seed: int | None = None
        self._rung: dict[int, None] = {}  # groups that `finished` has yet to return

    def _open(self, launch: ResolvedLaunch) -> None:
        spec, started = start_nodes(launch, self._nodes)
        self.layout = MemoryLayout(spec, launch.options)
        discovered = np.zeros(len(Discovered), np.uint32)
        for node, (_, rows, update) in started.items():
            node.answered = True
            self._stats.hear(node, update)
            for group, (shard, pieces) in enumerate(zip(node.shards, rows, strict=True)):
                frame = PackedFrame(self.layout, discovered, len(shard), {}).after(pieces)
                self._groups.append(GroupState(node, group, frame))

    @property
    def server_pid(self) -> int:
        return self._nodes[0].stats["pid"] if self._nodes[0].stats else 0

    def slot(self, worker: int) -> int:
        return self._commands[worker].slot

    def step_everyone(self, slot: int) -> None:
        self.start(STEP, self.everyone)
        self.wait_idle(self.everyone)

    def step_chunk(self, columns: Sequence[np.ndarray]) -> None:
        parts = ([x[envs.start : envs.stop].copy() for x in columns] for envs in self.shards)
        self._give(CHUNK, dict(enumerate(parts)))
        self.wait_idle(self.everyone)

    def start(self, operation: int, workers: Sequence[int]) -> None:
        self._give(operation, {worker: self._actions_of(self.shards[worker]) for worker in workers})

    def _actions_of(self, envs: range) -> Actions:
        parts = (cast(list[bytes], leaf)[envs.start : envs.stop] for leaf in self.actions)
        return [part.tobytes() if isinstance(part, np.ndarray) else part for part in parts]

    def ask(self, operation: int, requests: Requests) -> None:
        given: Mapping[int, Any] = requests
        if operation == STEP_SOME:
            given = {w: (self._actions_of(self.shards[w]), given[w]["moving"]) for w in given}
        self._give(operation, given)

    def _give(self, operation: int, requests: Mapping[int, Any]) -> None:
        self._sequence += 1
        flip = operation != CALL
        commands = {
            worker: _Command(self._sequence, self.slot(worker) ^ flip, operation, request)
            for worker, request in requests.items()
        }
        self._commands.update(commands)  # in one step, which an interrupt cannot split
        self.nudge(list(requests))

    def aside(self, requests: Requests) -> list[bytes | Unfit | None]:
        self.wait_idle(list(requests))
        self._asides -= 1
        asides = {
            w: _Command(self._asides, self.slot(w), ASIDE, x, []) for w, x in requests.items()
        }
        self._commands.update(asides)
        self.wait_idle(list(requests))
        return [answer for command in asides.values() for answer in command.answers or ()]

    def start_roll(self, request: Request) -> None:
        agents = len(self.layout.spec.agents) or 1
        rows = (slice(x.start * agents, x.stop * agents) for x in self.shards)
        self.draws = request.first_draw + request.steps
        self._give(ROLL, dict(enumerate(map(request.of_rows, rows))))

    def await_roll(self, timeout: float | None) -> bool:
        countdown = Countdown(timeout)
        while True:
            self.finished(self.everyone, left := countdown.left())
            if (done := all(map(self.is_done, self.everyone))) or not left:
                return done

    def finish_roll(self) -> Result:
        self.wait_idle(self.everyone)
        failures, packed = zip(*(state.rolled for state in self._groups), strict=True)
        for failure in filter(None, failures):
            return Result({}, failure)
        if len(kinds := {rollouts.extras_of(x) for x in packed}) > 1:
            return Result({}, unlike_extras(kinds))
        return Result(rollouts.Joined(list(packed), self._spares), None)

    def halt(self) -> None:
        for node in self._nodes:
            node.halt(list(range(len(node.groups))))

    def reply(self, worker: int) -> list[Reply]:
        return self._groups[worker].replies

    def is_done(self, worker: int) -> bool:
        return self._groups[worker].done == self._commands[worker].sequence

    def nudge(self, workers: Sequence[int]) -> None:
        """Send the commands that are not on their way."""
        for worker in workers:
            state, command = self._groups[worker], self._commands[worker]
            if self.is_done(worker) or (state.flight and state.flight.sequence == command.sequence):
                continue
            node = state.node
            NodeHandle.ray()
            replaced = state.generation != node.generation
            resumption = state.resumption() if replaced else None
            sequence, _, operation, request, _ = command
            apart = state.lighten(request) if operation == ROLL else None
            within = None if apart else request
            message = pickle.dumps((state.group, sequence, operation, within, resumption), 5)
            if apart:
                reference = node.actor.roll.remote(message, apart)
                node.bytes_sent += rollouts.size_of_request(apart)
            else:
                reference = node.actor.exchange.remote(message)
            state.flight = _Flight(sequence, node.generation, reference)
            node.bytes_sent += len(message)

    def wait_idle(self, workers: Sequence[int]) -> None:
        self.nudge(workers)
        for worker in workers:
            while not self.is_done(worker):
                self._collect(worker)

    def finished(self, workers: Sequence[int], timeout: float | None) -> list[int]:
        countdown = Countdown(timeout)
        while busy := [worker for worker in self.everyone if not self.is_done(worker)]:
            self.nudge(busy)
            # The oldest first, since Ray returns the first of those that are ready.
            busy.sort(key=lambda worker: self._commands[worker].sequence)
            flights = {x.reference: worker for worker in busy if (x := self._groups[worker].flight)}
            seconds = 0 if self._rung else countdown.left(LOOK_SECONDS)
            wanted = 1 if seconds else len(flights)
            ready, _ = NodeHandle.ray().wait(list(flights), num_returns=wanted, timeout=seconds)
            for reference in ready:
                self._collect(flights[reference])
            if not self._rung:
                for node in self._nodes:
                    self._look_at(node)
            if self._rung or not seconds:
                break
        rung, self._rung = self._rung, {}
        return [worker for worker in rung if self.is_done(worker)]

    def _look_at(self, node: NodeHandle) -> None:
        try:
            node.look()
        except Frozen as error:
            self._replace(node, error)

    def _collect(self, worker: int) -> None:
        """Wait for a group's answer and apply it. If its node is lost, send the command again."""
        state, command = self._groups[worker], self._commands[worker]
        node, flight = state.node, state.flight
        if flight is None:
            self.nudge([worker])
            return
        current = flight.generation == node.generation
        # An earlier actor's answer must not wait for room to be found for the present one.
        get = node.wait if current else NodeHandle.ray().get
        try:
            answer = get(flight.reference)
        except self._lost as error:
            if current:
                self._replace(node, error)
            state.flight = None
            self.nudge([worker])
            return
        answer, arrays = answer if command.operation == ROLL else (answer, {})
        result, wrappers, update = pickle.loads(answer)
        state.wrappers |= wrappers
        if command.operation == ROLL:
            state.rows, state.rolled = state.rows.after(result[0]), (result[1], arrays)
            policy = command.request.policy
            state.policy = (flight.generation, policy.key) if policy and arrays else None
            node.bytes_received += rollouts.size_of(arrays)
        elif command.operation == ASIDE:
            cast(list[Any], command.answers)[:] = result
        elif command.operation == CALL:
            state.replies = result
            state.record(cast(Mapping[int, Call], command.request))
        else:
            state.rows = state.rows.after(result)
            if command.operation == LOAD:
                state.take_settings(command.request)
        self._rung[worker] = None
        state.generation, state.done, state.flight = flight.generation, command.sequence, None
        node.messages += 1
        node.bytes_received += len(answer)
        if current:
            node.answered, node.failures = True, 0
        if update:
            self._stats.hear(node, update, current=current)

    def _replace(self, node: NodeHandle, error: BaseException) -> None:
        why = str(own_error(error) or error)
        if node.answered:
            states = [state for state in self._groups if state.node is node]
            rows = [state.rows for state in states if state.generation == node.generation]
            episodes = sum(int((x.per_env("phase") <= Phase.FRESH).sum()) for x in rows)
            self._stats.lose(node, why, episodes)
            for state in states if isinstance(error, Frozen) else ():
                state.flight = None  # whose end may never be told
        else:
            node.failures += 1
        if node.failures >= MAX_FAILED_STARTS:
            text = f"{node} cannot be started again: {printable(why)}\n{RESUME}"
            raise ServerGone(text) from None
        node.place(self.layout.spec_hash)

    def frame(self, workers: Sequence[int], *, kept: bool = False) -> Frame:
        # Joining copies, even one part, so the learner gets arrays that it may write to.
        return JoinedFrame([self._groups[worker].rows for worker in workers])

    def worker_pids(self) -> list[int]:
        return [worker["pid"] for worker in self.stats()["workers"]]

    def take_alerts(self) -> list[Alert]:
        alerts = self._stats.alerts
        return [alerts.popleft() for _ in range(len(alerts))]

    def panics(self) -> list[Panic]:
        self._gather_update()
        return self._stats.panics()

    def stats(self) -> Stats:
        self._gather_update()
        totals = np.concatenate([state.rows.totals for state in self._groups])
        return self._stats.stats(self._nodes, totals, self.layout.spec_hash)

    def _gather_update(self) -> None:
        """From the nodes that are up: one that is being started again is not waited for."""
        NodeHandle.ray()
        for node, reference in [(x, x.actor.update.remote()) for x in self._nodes if x.answered]:
            try:
                self._stats.hear(node, node.wait(reference))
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
                    patience = self.layout.options.time_to_close(max(map(len, self.layout.shards)))
                    seconds = min(_CLOSE_SECONDS + patience, 86_400)
                    ray.wait(closing, num_returns=len(closing), timeout=seconds)
                for node in self._nodes:
                    node.kill()
        finally:
            self._on_close()

    def _can_close(self, node: NodeHandle) -> bool:
        """Else it has no server yet, or its one thread is waiting for a step: it is just killed."""
        stepping = any(state.flight for state in self._groups if state.node is node)
        return node.answered and (len(node.groups) > 1 or not stepping)
