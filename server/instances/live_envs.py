"""A worker holds many single envs, or one batched simulator."""

from collections.abc import Callable
from dataclasses import dataclass

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.instances.muting import Constructing
from envloom.shared.faults.call_log import CallLog


@dataclass(slots=True)
class Core:
    """This is what a worker knows of the core of one env."""

    has_crashed: bool = False  # the next reset builds a new one
    stale_in: int | None = None  # the last episode in which a standby's earlier copy took its place
    is_capturable: bool = True
    builds_harmlessly: bool = False  # as a rehearsal of its constructor has shown


class LiveEnvs:
    """This holds a worker's envs, and knows in what condition each is."""

    def __init__(self, count: int, build: Callable[[int], EnvHandle], capture_limit: int) -> None:
        self.log = CallLog(count)  # as the coordinator's; a new env gets the settings in it
        self.handles: list[EnvHandle | None] = [None] * count
        self.cores = [Core() for _ in range(count)]
        self.build, self._capture_limit = build, capture_limit

    def __getitem__(self, i: int) -> EnvHandle:
        """Returns env ``i``, and builds it if that has not been done."""
        handle = self.handles[i]
        if handle is None:
            handle = self.build(i)
            if self.cores[i].is_capturable:
                handle.prepare_captures(self._capture_limit)
            self.handles[i], self.cores[i].has_crashed = handle, False
            handle.repeat(self.log.settings(i))
        return handle

    def for_reset(self, i: int) -> EnvHandle:
        """Does the same, and gives one that crashed a new core under its wrappers."""
        handle = self.handles[i]
        if handle is None or not self.cores[i].has_crashed:
            return self[i]
        handle.close_core()
        with Constructing():
            fresh = self.build(i)
            fresh.repeat(self.log.settings(i))
        self.handles[i] = handle = handle.with_core_of(fresh)
        self.cores[i].has_crashed = False
        return handle

    def give_up_captures(self, i: int) -> None:
        """Notes that a worker has died over capturing env ``i``."""
        self.cores[i].is_capturable = False
        if handle := self.handles[i]:
            handle.give_up_captures()

    def discard(self, i: int) -> None:
        handle, self.handles[i] = self.handles[i], None
        if handle:
            handle.close()
