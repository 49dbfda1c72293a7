"""What a pool must not leave behind: processes, descriptors and segments. It reads /proc."""

import contextlib
import gc
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple


class Lineage(NamedTuple):
    parent: int
    session: int


def lineage(pid: int) -> Lineage:
    """Zeros for a process that has gone."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return Lineage(int(fields[1]), int(fields[3]))
    except (OSError, IndexError):
        return Lineage(0, 0)


class Leaks:
    """Make one before the pool, so that it knows what this process held already."""

    def __init__(self) -> None:
        gc.collect()
        self._descriptors, self._mapped = _descriptors(os.getpid()), _segments()
        self._session = 0
        self._servers: dict[int, int] = {}
        self._segments: set[str] = set()

    def opened(self, server_pid: int) -> None:
        """Record a new pool's processes and segments. A private server leads its own session."""
        self._session = server_pid
        templates = [pid for pid in _processes() if lineage(pid).parent == server_pid]
        self._servers = {pid: _descriptors(pid).total() for pid in (server_pid, *templates)}
        self._segments = _segments() - self._mapped

    def in_server(self) -> list[str]:
        """What the coordinator and the template, when idle, hold that they did not at first."""
        now = {pid: _descriptors(pid).total() for pid in self._servers}
        return [
            f"server process {pid} went from {first} descriptors to {now[pid]}"
            for pid, first in self._servers.items()
            if now[pid] > first
        ]

    def after_close(self) -> list[str]:
        """What is left once the pool is closed and its batches are dropped."""
        gc.collect()
        processes = [pid for pid in _processes() if lineage(pid).session == self._session]
        descriptors = _descriptors(os.getpid()) - self._descriptors
        segments = {x for x in self._segments if os.path.exists(x)} | _segments() - self._mapped
        return [
            *(f"process {pid} was left" for pid in processes),
            *(f"a descriptor was left: {target}" for target in descriptors),
            *(f"a segment was left: {name}" for name in sorted(segments)),
        ]


def _processes() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _descriptors(pid: int) -> Counter[str]:
    targets: Counter[str] = Counter()
    for name in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):  # the listing's own
            targets[os.readlink(f"/proc/{pid}/fd/{name}")] += 1
    return targets


def _segments() -> set[str]:
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return {line.split()[5] for line in lines if " /dev/shm/" in line}
