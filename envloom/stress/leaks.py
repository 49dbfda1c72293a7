"""What a pool must not leave behind: processes, descriptors and segments."""

import gc
import os
import time
from collections import Counter

from envloom.shared import system

_SETTLING_SECONDS = 2.0  # for an old standby to end, or a new template to close what it inherited


class Leaks:
    """Make one before the pool, so that it knows what this process held already."""

    def __init__(self) -> None:
        gc.collect()
        self._descriptors, self._mapped = _descriptors(os.getpid()), system.mapped_segments()
        self._server, self._others = 0, descendants(os.getpid())
        system.adopt_orphans()  # so that whatever outlives the server comes here
        self._first: dict[str, int] = {}
        self._most = 0  # processes
        self._segments: set[str] = set()

    def opened(self, server_pid: int) -> None:
        """Record a new pool's processes and segments."""
        self._server = server_pid
        self._first, self._most = self._held(), len(descendants(server_pid))
        self._segments = system.mapped_segments() - self._mapped

    def in_server(self) -> list[str]:
        """What an idle server has that it had not at first, such as a standby too many."""
        deadline = time.monotonic() + _SETTLING_SECONDS
        while (found := self._surplus()) and time.monotonic() < deadline:
            time.sleep(0.01)
        return found

    def _held(self) -> dict[str, int]:
        servers = {"coordinator": self._server, "template": template_of(self._server)}
        return {name: _descriptors(pid).total() for name, pid in servers.items()}

    def _surplus(self) -> list[str]:
        found = [
            f"the {name} went from {self._first[name]} descriptors to {now}"
            for name, now in self._held().items()
            if now > self._first[name]
        ]
        if (count := len(descendants(self._server))) > self._most:
            found.append(f"the server went from {self._most} processes to {count}")
        return found

    def after_close(self) -> list[str]:
        """What is left once the pool is closed and its batches are dropped."""
        gc.collect()
        processes = sorted(descendants(os.getpid()) - self._others)
        system.adopt_orphans(enabled=False)
        descriptors = _descriptors(os.getpid()) - self._descriptors
        segments = {
            x for x in self._segments if os.path.exists(x)
        } | system.mapped_segments() - self._mapped
        return [
            *(f"process {pid} was left" for pid in processes),
            *(f"a descriptor was left: {target}" for target in descriptors),
            *(f"a segment was left: {name}" for name in sorted(segments)),
        ]


def template_of(server_pid: int) -> int:
    """0 while there is none. The coordinator has other children once it has adopted workers."""
    for pid in system.children_of(server_pid):
        if system.title_of(pid).startswith("envloom template"):
            return pid
    return 0


def descendants(root: int) -> set[int]:
    """The live processes under ``root``. A server adopts those whose parents have died."""
    children = {pid for pid in system.children_of(root) if not system.has_ended(pid)}
    return children.union(*map(descendants, children))


def _descriptors(pid: int) -> Counter[str]:
    return Counter(system.descriptor_names(pid))
