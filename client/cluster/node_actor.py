"""The Ray actor on each node: the learner's stand-in towards one private server."""

import os
import pickle
import socket
import sys
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from envloom.client.cluster.packing import FieldDeltas
from envloom.client.cluster.rollouts import Packed
from envloom.client.cluster.worker_group import ROLL, Resumption, WorkerGroup
from envloom.client.core.connection import Connection
from envloom.client.core.rollouts.arrays import Request
from envloom.shared.errors import SpecMismatch
from envloom.shared.faults.panic import Alert, Panic
from envloom.shared.faults.reports import Report
from envloom.shared.memory.control import ASIDE, Control
from envloom.shared.protocol.launch import Launch
from envloom.shared.protocol.stats import NodeStats, Stats


@dataclass(frozen=True)
class NodeUpdate:
    """What the server has had to say since it was last asked."""

    alerts: list[Alert]
    panics: list[Panic]
    reports: dict[Path | None, Report]  # by the paths in their panics
    stats: Stats


class NodeActor:
    """Groups step in threads of their own, so calls may come in any order."""

    def __init__(self, launch: Launch, groups: list[range], spec_hash: int | None) -> None:
        self._launch = replace(launch, hands_over_reports=True)
        self._plan, self._spec_hash = groups, spec_hash
        self._lock = threading.Lock()  # for the connection
        self._group_locks = [threading.Lock() for _ in groups]
        self._answered: list[tuple[int, bytes, Packed]] = [(0, b"", {})] * len(groups)
        self._connection: Connection | None = None
        self._groups: list[WorkerGroup] = []
        self._alerts_seen = self._panics_seen = 0
        sys.path += launch.recipe.path  # a space may be of the learner's own class

    def whereabouts(self) -> NodeStats:
        """Answered as soon as Ray has found room."""
        import ray

        node_id = ray.get_runtime_context().get_node_id()
        return {"node_id": node_id, "host": socket.gethostname(), "actor_pid": os.getpid()}

    def describe(self) -> tuple[bytes, list[FieldDeltas], NodeUpdate]:
        """Start the server. Return its spec, and each group's rows before any reset."""
        return self._open().welcome.spec, [x.changes() for x in self._groups], self.update()

    def exchange(self, message: bytes) -> bytes:
        """One group's command and its answer. Ray passes bytes on without looking into them."""
        return self._answer(*pickle.loads(message))[0]

    def roll(self, message: bytes, request: Request) -> tuple[bytes, Packed]:
        """The same for a rollout. Its arrays stay arrays, which Ray's object store carries."""
        group, sequence, operation, _, resumption = pickle.loads(message)
        return self._answer(group, sequence, operation, request, resumption)

    def halt(self, groups: list[int]) -> None:
        """Answered at once, whatever else is going on. With no groups it is a sign of life."""
        for group in groups if self._groups else ():
            self._groups[group].halt()

    def _answer(
        self, group: int, sequence: int, operation: int, request: Any, resumption: Resumption | None
    ) -> tuple[bytes, Packed]:
        if not self._groups:
            self._open()
        with self._group_locks[group]:
            if operation == ASIDE:  # which changes nothing, and has no place in the sequence
                if resumption:
                    self._groups[group].resume(resumption)
                answers = self._groups[group].carry_out(ASIDE, request)
                return pickle.dumps((answers, {}, resumption and self.update()), 5), {}
            # A learner that was interrupted cannot tell whether it had sent this.
            if self._answered[group][0] < sequence:
                if resumption:
                    self._groups[group].resume(resumption)
                result: object
                if operation == ROLL:
                    *result, arrays = self._groups[group].roll(request)
                else:
                    result, arrays = self._groups[group].carry_out(operation, request), {}
                wrappers = self._groups[group].wrappers(operation, request)
                has_news = resumption or self._alerts[0] != self._alerts_seen
                update = self.update() if has_news else None
                answer = pickle.dumps((result, wrappers, update), 5)
                self._answered[group] = sequence, answer, arrays
            return self._answered[group][1:]

    def update(self) -> NodeUpdate:
        connection = self._open()
        with self._lock:
            self._alerts_seen = self._alerts[0]
            alerts, new = connection.alerts(), connection.panics(self._panics_seen)
            self._panics_seen = new.total
            return NodeUpdate(alerts, new.panics, pickle.loads(new.reports), connection.stats())

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()

    def _open(self) -> Connection:
        with self._lock:
            connection = self._connection = self._connection or Connection.to_private(self._launch)
            if not self._groups:
                layout = connection.layout()
                if self._spec_hash not in (None, layout.spec_hash):
                    raise SpecMismatch(f"its envs now have other spaces: {layout.spec.summary()}")
                control = Control.map(connection.welcome.fds[0], len(layout.shards))
                self._alerts = control.alerts.data
                self._groups = [WorkerGroup(connection, workers) for workers in self._plan]
            return connection
