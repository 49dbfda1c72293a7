"""The server's clients: learners, which lease workers, and watchers, which only ask."""

from __future__ import annotations

import os
import socket
from collections import deque
from dataclasses import dataclass, field

from envloom.server.coordinator.stats import Scope
from envloom.shared import system
from envloom.shared.errors import Refused
from envloom.shared.faults.panic import Alert
from envloom.shared.protocol.channel import MAX_REQUEST, Channel

MAX_SESSIONS = 256
MAX_ALERTS = 4096


@dataclass(eq=False)
class Session:
    channel: Channel
    pid: int | None
    # A learner's forks keep its socket open, so its death is watched for by itself.
    death: int | None
    owner: bool = False
    greeted: bool = False
    workers: range = range(0)
    scope: Scope | None = None  # of the statistics of a named server's learner
    alerts: deque[Alert] = field(default_factory=lambda: deque(maxlen=MAX_ALERTS))

    @classmethod
    def open(cls, connection: socket.socket, pid: int | None, *, owner: bool = False) -> Session:
        connection.setblocking(False)
        death = system.watch_process(pid) if pid else None
        return cls(Channel(connection, MAX_REQUEST), pid, death, owner)

    def close(self) -> None:
        self.channel.close()
        if self.death is not None:
            os.close(self.death)


def lease(shards: list[range], taken: set[int], num_envs: int | None) -> range:
    """The first run of free workers that has exactly ``num_envs`` envs; all of them for None."""
    wanted = shards[-1].stop if num_envs is None else num_envs
    sizes = set()
    for first in range(len(shards)):
        for last in range(first, len(shards)):
            if last in taken:
                break
            size = shards[last].stop - shards[first].start
            if size == wanted:
                return range(first, last + 1)
            sizes.add(size)
    if not sizes:
        cure = "Wait for one to close, or serve more envs."
        raise Refused(f"all {shards[-1].stop} envs are leased to other learners. {cure}")
    offer = ", ".join(map(str, sorted(sizes)[:20]))
    raise Refused(
        f"a learner leases whole workers, and {len(taken)} of {len(shards)} are taken: expected "
        f"num_envs to be one of {offer} but received {num_envs}"
    )
