"""The envs that one worker holds: many single ones, or one batched simulator."""

from collections.abc import Callable

from envloom.server.instances.env_handle import EnvHandle
from envloom.server.instances.restore import apply_calls
from envloom.shared.faults.episode import RecordedCall


class LiveEnvs:
    def __init__(self, count: int, build: Callable[[int], EnvHandle]) -> None:
        self.handles: list[EnvHandle | None] = [None] * count
        self.calls: dict[int, list[RecordedCall]] = {}  # for each env to get when it is built
        self._build = build

    def __getitem__(self, i: int) -> EnvHandle:
        """Env ``i``, built now if it has not been."""
        handle = self.handles[i]
        if handle is None:
            handle = self.handles[i] = self._build(i)
            apply_calls(handle, self.calls.get(i, []))
        return handle

    def discard(self, i: int) -> None:
        handle, self.handles[i] = self.handles[i], None
        if handle:
            handle.close()
