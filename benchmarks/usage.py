"""CPU time and memory of a learner together with its helper processes. Linux only."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil


def family(*roots: int) -> list[psutil.Process]:
    """This process, ``roots``, and all their descendants."""
    heads = [psutil.Process(), *map(psutil.Process, roots)]
    return list({*heads, *(child for head in heads for child in head.children(recursive=True))})


def descendants(pid: int | None = None) -> list[psutil.Process]:
    return psutil.Process(pid).children(recursive=True)


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """Their CPU time so far, with that of the children they have reaped, such as old standbys."""
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess, OSError):  # It is in its parent's count by now.
            reaped = process.cpu_times()
            # psutil counts in ticks of 10 ms. This is the id that clock_getcpuclockid(3) gives.
            own = time.clock_gettime(~process.pid << 3 | 2)
            total += own + reaped.children_user + reaped.children_system
    return total


def cpu_used(run: Callable[[], object]) -> float:
    """CPU seconds of this process and its descendants during ``run``, without the counting's."""
    before = cpu_seconds(descendants()) + time.process_time()
    run()
    return time.process_time() + cpu_seconds(descendants()) - before


def memory(processes: Iterable[psutil.Process]) -> int:
    """Total PSS in bytes, with shared-memory segments counted whole.

    A segment is reserved when it is made, but PSS would count only the pages touched so far.
    """
    total, segments = 0, {}
    for process in processes:
        for mapping in process.memory_maps(grouped=False):
            if mapping.path.startswith(("/dev/shm/", "/memfd:")):
                segments[mapping.path] = max(mapping.size, segments.get(mapping.path, 0))
            else:
                total += mapping.pss
    return total + sum(segments.values())
