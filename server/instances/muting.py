"""Keeps an env's logs whole while its steps are taken again, or its constructor runs again.

A log is the terminal, or a file that is open only for writing. The worker that died has written
these lines once, so now they are collected in memory. No file is ever made shorter.
"""

from __future__ import annotations

import builtins
import contextlib
import fcntl
import io
import os
import stat
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

from envloom.server import exiting
from envloom.shared import system

_CREATING = os.O_CREAT | os.O_EXCL | os.O_TRUNC

# The size and time that a constructor left each file with.
constructed: dict[str, tuple[int, int]] = {}


def open_logs() -> list[int]:
    """Lists the descriptors of this process that are logs."""
    return [descriptor for descriptor in system.open_descriptors() if is_log(descriptor)]


def is_log(descriptor: int) -> bool:
    if descriptor in (1, 2) or os.isatty(descriptor):
        return descriptor != 0
    access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
    is_file = stat.S_ISREG(os.fstat(descriptor).st_mode)
    return (is_file and access == os.O_WRONLY) or any(_is_same(descriptor, x) for x in (1, 2))


class _Muted(NamedTuple):
    real: int | str  # a copy of the descriptor, or the path that was to be opened
    flags: int
    start: int | None  # where in the file the repeated lines begin, if that is known
    inode: int  # of the scratch file that collects them


class Mute:
    """This mutes the open logs until ``end``, and any file that Python opens as a log.

    A file that is not there is made as usual. ``starts`` says that the env has the buffers of the
    one that died, and where in each file the two parted. Lines that died in a buffer are saved.
    """

    active = 0  # how many of them mute the terminal now

    def __init__(
        self,
        starts: Mapping[int, int | None] | None = None,
        *,
        held: bool = True,
        opened: bool = True,
    ) -> None:
        self.ends: dict[int, int] = {}  # afterwards: the `starts` of what is repeated next
        self._saves_lines, self._is_held = starts is not None, held
        self._muted: dict[int, _Muted] = {}
        self._created: set[str] = set()
        self._open, self._os_open, self._is_on = builtins.open, os.open, True
        if starts is None and held:
            _flush(open_logs())  # these lines are new
        for descriptor in open_logs() if held else ():
            flags, sink = fcntl.fcntl(descriptor, fcntl.F_GETFL), system.scratch_file("envloom-log")
            self._note(descriptor, os.dup(descriptor), flags, (starts or {}).get(descriptor), sink)
            system.move_descriptor(sink, descriptor)
        self._patched = opened
        if opened:
            vars(builtins)["open"] = vars(io)["open"] = self._open_file
            vars(os)["open"] = self._open_descriptor
        Mute.active += held

    def __enter__(self) -> Mute:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def _note(
        self, descriptor: int, real: int | str, flags: int, start: int | None, sink: int
    ) -> None:
        if (closed := self._muted.get(descriptor)) and isinstance(closed.real, int):
            os.close(closed.real)
        self._muted[descriptor] = _Muted(real, flags, start, os.fstat(sink).st_ino)
        os.lseek(sink, start or 0, os.SEEK_SET)  # for an env that asks where it is

    def _open_file(self, file: Any, *args: Any, **kwargs: Any) -> IO[Any]:
        # An env may keep this function, as a logging handler does.
        if self._is_on and len(args) < 7 and not kwargs.get("opener"):
            kwargs["opener"] = lambda path, flags: self._open_descriptor(path, flags, 0o666)
        return self._open(file, *args, **kwargs)

    def _open_descriptor(self, path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        if not (self._is_on and flags & os.O_ACCMODE) or kwargs.get("dir_fd") is not None:
            return self._os_open(path, flags, *args, **kwargs)
        name = os.path.realpath(os.fsdecode(path))
        if name in self._created or not os.path.isfile(name) or self._lets_through(name, flags):
            self._created |= set() if flags & os.O_APPEND and os.path.exists(name) else {name}
        elif flags & os.O_ACCMODE == os.O_WRONLY:
            sink = system.scratch_file("envloom-log")
            self._note(sink, name, flags, None if flags & os.O_APPEND else 0, sink)
            return sink
        elif not self._is_held:
            flags &= ~os.O_TRUNC
        return self._os_open(path, flags, *args, **kwargs)

    def _lets_through(self, name: str, flags: int) -> bool:
        return False

    def end(self) -> None:
        """Ends the muting. Each log that is still open goes on at the end of its file."""
        if not self._is_on:
            return
        self._is_on = False
        Mute.active -= self._is_held
        if self._patched:
            vars(builtins)["open"] = vars(io)["open"] = self._open
            vars(os)["open"] = self._os_open
        held = system.open_descriptors()
        still = {
            x: m for x, m in self._muted.items() if x in held and os.fstat(x).st_ino == m.inode
        }
        flushed = {descriptor: os.fstat(descriptor).st_size for descriptor in still}
        _flush(list(still))
        for descriptor, muted in self._muted.items():
            if descriptor in still:
                with contextlib.suppress(OSError):  # its file has gone meanwhile
                    self._give_back(descriptor, muted, flushed[descriptor])
            elif isinstance(muted.real, int):
                os.close(muted.real)

    def _give_back(self, descriptor: int, muted: _Muted, flushed: int) -> None:
        real, start, size = muted.real, muted.start or 0, os.fstat(descriptor).st_size
        repeated = os.pread(descriptor, max(size - start, 0), start)
        if isinstance(real, str):
            real = self._os_open(real, muted.flags & ~_CREATING)
            os.lseek(real, 0, os.SEEK_END)
        system.move_descriptor(real, descriptor)
        if not self._saves_lines:
            return
        missing = repeated[max(flushed - start, 0) :]  # what was still in a buffer
        if muted.start is not None:
            with contextlib.suppress(OSError), system.read_from_start(descriptor) as file:
                file.seek(start)
                if repeated.startswith(written := file.read(len(repeated))):
                    missing, self.ends[descriptor] = repeated[len(written) :], start + len(repeated)
        with open(descriptor, "wb", closefd=False) as log:
            log.write(missing)


class Constructing(Mute):
    """In here, a constructor that runs again empties no file that its env has written to.

    What it writes to such a log is dropped. It prints and appends as usual, and it may write anew
    a file that is still as a constructor left it, such as a simulator's settings.
    """

    def __init__(self, *, again: bool = True) -> None:
        super().__init__(held=False)
        self._again = again

    def _lets_through(self, name: str, flags: int) -> bool:
        is_untouched = flags & os.O_WRONLY and constructed.get(name) == _version_of(name)
        return bool(not self._again or flags & os.O_APPEND or is_untouched)

    def end(self) -> None:
        super().end()
        constructed.update({x: _version_of(x) for x in self._created if os.path.isfile(x)})


def _version_of(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def _flush(descriptors: list[int]) -> None:
    files = exiting.written_files() if set(descriptors) - {1, 2} else []
    exiting.flush(file for file in files if _number_of(file) in descriptors)


def _number_of(file: io.IOBase) -> int | None:
    try:
        return file.fileno()
    except Exception:
        return None


def _is_same(descriptor: int, other: int) -> bool:
    """Tells whether both lead to one pipe or file, and the first only writes to it."""
    try:
        access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        return access != os.O_RDONLY and os.path.sameopenfile(descriptor, other)
    except OSError:
        return False
