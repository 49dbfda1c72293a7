"""How a pool reaches its workers: the seam between a ``Pool`` and local or Ray workers."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from envloom.client.core.rollouts.arrays import Request, Result
from envloom.client.frames import Frame
from envloom.shared.faults.panic import Alert, Panic
from envloom.shared.memory.control import Reply, Requests
from envloom.shared.memory.layout import MemoryLayout
from envloom.shared.memory.mailbox import Mailboxes
from envloom.shared.protocol.stats import Stats
from envloom.shared.saving.saved_env import Unfit


class Transport(Protocol):
    """Its ``workers`` number what takes one command: a local worker, or a node's group of them.

    The transport holds the truth about what is in flight. A KeyboardInterrupt may come anywhere,
    and ``nudge`` or ``wait_idle`` then picks up where things stand.
    """

    layout: MemoryLayout
    env_ids: range
    shards: list[range]  # each worker's envs, numbered from 0 within the pool
    everyone: range
    actions: Sequence[np.ndarray | Mailboxes | list[bytes]]  # per leaf: what a step will send
    shares_rollouts: bool  # whether a rollout is views of memory that will be written again
    outlasts_learner: bool  # whether the next learner gets the same memory
    alerts: Sequence[int]  # one counter, which rises when `take_alerts` has something
    draws: int  # the steps of rollouts since all envs were last seeded; `start_roll` counts them
    next_seed: int | None  # after an evaluation: for a reset that is given none

    @property
    def server_pid(self) -> int: ...

    def slot(self, worker: int) -> int:
        """Where the worker's latest command puts its rows."""

    def step_everyone(self, slot: int) -> None:
        """A whole synchronous step into ``slot``."""

    def step_chunk(self, columns: Sequence[np.ndarray]) -> None:
        """A whole chunk of all workers, which are idle. It writes both slots."""

    def start(self, operation: int, workers: Sequence[int]) -> None:
        """Give a command to some idle workers."""

    def ask(self, operation: int, requests: Requests) -> None:
        """Give any other command, with each worker's own request."""

    def aside(self, requests: Requests) -> list[bytes | Unfit | None]:
        """Each env's answer to an ASIDE, once its worker has done the command in flight.

        A signal handler may call this in the midst of any other method.
        """

    def start_roll(self, request: Request) -> None:
        """Start a rollout of all workers, which are idle."""

    def await_roll(self, timeout: float | None) -> bool:
        """Wait up to ``timeout`` for that rollout to end. Returns whether it has."""

    def finish_roll(self) -> Result:
        """Wait for that rollout, and return what came of it."""

    def halt(self) -> None:
        """Have a rollout that was interrupted end soon. ``wait_idle`` waits for that."""

    def reply(self, worker: int) -> list[Reply]: ...

    def is_done(self, worker: int) -> bool: ...

    def nudge(self, workers: Sequence[int]) -> None:
        """See that their commands are on their way."""

    def wait_idle(self, workers: Sequence[int]) -> None: ...

    def finished(self, workers: Sequence[int], timeout: float | None) -> list[int]:
        """Wait up to ``timeout`` for one of these workers to finish. Returns some that have."""

    def frame(self, workers: Sequence[int], *, kept: bool = False) -> Frame:
        """The latest rows of some workers, given in rising order.

        With ``kept``, as the server wrote them, whatever the learner has done to a batch since.
        """

    def worker_pids(self) -> list[int]: ...

    def take_alerts(self) -> list[Alert]: ...

    def panics(self) -> list[Panic]: ...

    def stats(self) -> Stats: ...

    def close(self) -> None: ...


def write_actions(
    transport: Transport, envs: slice | np.ndarray, columns: Sequence[np.ndarray | list[bytes]]
) -> None:
    for target, values in zip(transport.actions, columns, strict=True):
        if isinstance(target, np.ndarray):
            target[envs] = values
        else:
            for env, data in zip(np.arange(len(target))[envs].tolist(), values, strict=True):
                target[env] = data
