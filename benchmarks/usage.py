"""CPU time and memory of a learner together with its helper processes. Linux only."""

import time
from collections.abc import Iterable

import psutil


def family(*roots: int) -> list[psutil.Process]:
    """This process, ``roots``, and all their descendants."""
    heads = [psutil.Process(), *map(psutil.Process, roots)]
    return list({*heads, *(child for head in heads for child in head.children(recursive=True))})


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    # psutil counts in ticks of 10 ms. This is the id that clock_getcpuclockid(3) would give.
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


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
