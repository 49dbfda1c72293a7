"""The envs that one worker holds: many single ones, or one batched simulator."""

import logging
from collections.abc import Callable, Iterable

from envloom.server.capture.new_core import close_core
from envloom.server.instances.env_handle import EnvHandle
from envloom.server.instances.muting import Constructing
from envloom.shared.faults.call_log import CallLog
from envloom.shared.faults.episode import RecordedCall
from envloom.shared.text import one_line

logger = logging.getLogger("envloom.worker")


class LiveEnvs:
    def __init__(self, count: int, build: Callable[[int], EnvHandle], capture_limit: int) -> None:
        self.log = CallLog(count)  # as the coordinator's, for saved states
        self.handles: list[EnvHandle | None] = [None] * count
        self.calls: dict[int, list[RecordedCall]] = {}  # for each env to get when it is built
        self.crashed: set[int] = set()  # these get a new core with their next reset
        # Those that go on with an earlier copy of their core, and from which episode.
        self.stale: dict[int, int] = {}
        self.uncapturable: set[int] = set()
        self.build, self._capture_limit = build, capture_limit

    def __getitem__(self, i: int) -> EnvHandle:
        """Env ``i``, built now if it has not been."""
        handle = self.handles[i]
        if handle is None:
            handle = self.build(i)
            if i not in self.uncapturable:
                handle.prepare_captures(self._capture_limit)
            self.handles[i] = handle
            self.crashed.discard(i)
            apply_calls(handle, self.calls.get(i, []))
        return handle

    def for_reset(self, i: int) -> EnvHandle:
        """The same. One that crashed keeps its wrappers, around a core that is built anew."""
        handle = self.handles[i]
        if handle is None or i not in self.crashed:
            return self[i]
        handle.old_core = handle.old_core or close_core(handle.env)
        with Constructing():
            fresh = self.build(i)
            apply_calls(fresh, self.calls.get(i, []))
        self.handles[i] = handle = handle.with_core_of(fresh)
        self.crashed.remove(i)
        return handle

    def note_call(self, i: int, call: RecordedCall) -> None:
        self.log.add(i, call)
        if call.persistent and i in self.crashed:
            self.calls.setdefault(i, []).append(call)

    def take_calls(self, calls: dict[int, list[RecordedCall]], overflowed: dict[int, int]) -> None:
        """The coordinator's record, in a worker that replaces another."""
        self.calls = {i: [x for x in each if x.persistent] for i, each in calls.items()}
        self.log = CallLog(len(self.handles))
        for i, each in calls.items():
            for call in each:
                self.log.add(i, call)
        self.log.overflowed |= overflowed

    def discard(self, i: int) -> None:
        handle, self.handles[i] = self.handles[i], None
        if handle:
            handle.close()


def apply_calls(handle: EnvHandle, calls: Iterable[RecordedCall]) -> None:
    for recorded in calls:
        try:
            handle.invoke(recorded.call)
        except Exception as error:
            if recorded.persistent:
                text = one_line(repr(error))
                logger.warning(
                    "a rebuilt env refused the earlier setting %r: %s", recorded.name, text
                )
