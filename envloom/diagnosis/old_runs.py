"""Finding and removing the reports of runs that are over."""

import contextlib
import fcntl
import os
import re
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from envloom.shared import system
from envloom.shared.faults.reports import FORMAT

_RUN = re.compile(r"\d{8}-\d{6}-(\d{1,9})")
_REPORT = re.compile(r".+-[0-9a-f]{16}\.json")
_OPENING = re.compile(rb'\{\s*"format":\s*"%b"' % FORMAT.encode())
_DAY = 86_400


@dataclass(frozen=True)
class Run:
    folder: Path
    reports: dict[str, int]  # each file's size
    time: float  # of its last report
    is_live: bool


def runs_in(root: Path) -> tuple[list[Run], list[str]]:
    """The runs that have reports, the newest first, and the folders that could not be read."""
    runs, problems = [], []
    for folder in root.iterdir():
        if (named := _RUN.fullmatch(folder.name)) and folder.is_dir() and not folder.is_symlink():
            try:
                with _opened(folder) as descriptor:
                    found = _reports(descriptor)
                    last = max((x.st_mtime for x in found.values()), default=0)
                    is_live = _is_held(descriptor) or _ran_at(int(named[1]), last)
            except OSError as error:
                problems.append(f"cannot read {folder}: {error.strerror}")
                continue
            if found:
                runs.append(Run(folder, {x: y.st_size for x, y in found.items()}, last, is_live))
    return sorted(runs, key=lambda run: (run.time, run.folder), reverse=True), problems


def old_runs(runs: list[Run], *, days: float, keep: int) -> list[Run]:
    return [x for x in runs[keep:] if not x.is_live and x.time <= time.time() - days * _DAY]


def remove(run: Run) -> None:
    """Its reports, and its folder if that leaves it empty. Raises OSError."""
    with _opened(run.folder) as descriptor:
        for name in run.reports:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=descriptor)
        if not os.listdir(descriptor):
            run.folder.rmdir()


@contextlib.contextmanager
def _opened(name: Path | str, folder: int | None = None) -> Iterator[int]:
    descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _reports(folder: int) -> dict[str, os.stat_result]:
    found = {}
    for name in filter(_REPORT.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError), _opened(name, folder) as file:
            status = os.fstat(file)
            if stat.S_ISREG(status.st_mode) and _OPENING.match(os.read(file, 100)):
                found[name] = status
    return found


def _is_held(folder: int) -> bool:
    """A server locks its folder, which shows from another container too."""
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # any other means that this file system has no such locks
        return isinstance(error, BlockingIOError)
    return False


def _ran_at(pid: int, moment: float) -> bool:
    """Whether the process lives, and did then. This serves where a file system has no locks."""
    started = system.start_time(pid)
    return started is not None and not system.has_ended(pid) and started < moment + 2
