"""Keeping an env's logs whole while its steps are taken again, or its constructor is run again."""

import builtins
import contextlib
import fcntl
import io
import os
import socket
import stat
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from envloom.shared import system

Opener = Callable[..., IO[Any]]
_NETLINK_KOBJECT_UEVENT = 15


class OpenFiles(NamedTuple):
    """The descriptors that a worker's envs hold at one moment, by how to go back to it."""

    offsets: dict[int, int]  # readers, and writers that do not append
    at_their_end: set[int]  # writers whose files end at that offset
    streams: list[int]  # where a write cannot be taken back
    obstacle: str | None  # what no copy of the process could go on with


def open_files(ours: set[int], inherited: set[int]) -> OpenFiles:
    """``inherited`` descriptors are other processes' too, so their offsets are left alone."""
    found, obstacle = OpenFiles({}, set(), [], None), None
    for descriptor in system.open_descriptors() - ours:
        status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
        access, is_file = flags & os.O_ACCMODE, stat.S_ISREG(status.st_mode)
        if is_file and system.is_scratch_file(descriptor):
            continue
        if descriptor in inherited or (is_file and flags & os.O_APPEND):
            if access == os.O_WRONLY or descriptor in (1, 2) or flags & os.O_APPEND:
                found.streams.append(descriptor)
        elif is_file:
            offset = found.offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
            if access != os.O_RDONLY and offset == status.st_size:
                found.at_their_end.add(descriptor)
            elif access == os.O_RDWR:
                obstacle = f"a file that is read and written ({system.descriptor_name(descriptor)})"
        elif os.isatty(descriptor) or any(_is_same(descriptor, x) for x in inherited):
            found.streams.append(descriptor)
        elif stat.S_ISSOCK(status.st_mode) and _watches_for_devices(descriptor):
            continue
        elif not stat.S_ISDIR(status.st_mode):
            name = system.descriptor_name(descriptor)
            if name not in (os.devnull, "/dev/urandom", "/dev/random", "/dev/zero"):
                obstacle = f"a {'device' if name.startswith('/dev/') else 'connection'} ({name})"
    return found._replace(obstacle=obstacle)


def _watches_for_devices(descriptor: int) -> bool:
    """``pygame.init()`` opens such sockets, to hear of a keyboard or joystick being plugged in."""
    blocks, watcher = os.get_blocking(descriptor), socket.socket(fileno=descriptor)
    try:
        return (watcher.family, watcher.proto) == (socket.AF_NETLINK, _NETLINK_KOBJECT_UEVENT)
    finally:
        os.set_blocking(watcher.detach(), blocks)  # a default timeout would have changed it


def rewind(files: OpenFiles) -> None:
    """A fork shares its offsets. Set back, a reader goes on rightly and a writer writes again."""
    for descriptor, offset in files.offsets.items():
        os.lseek(descriptor, offset, os.SEEK_SET)
        if descriptor in files.at_their_end:
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, offset)


class Mute:
    """Until ``end``, what goes to these streams, or is appended to any file, is dropped."""

    active = 0  # how many have not ended

    def __init__(self, streams: list[int]) -> None:
        self._sink = system.scratch_file("envloom-muted")
        self._muted: list[tuple[int, int, bool]] = []  # each with a copy of the real one
        self._patches = contextlib.ExitStack()
        self._patches.callback(os.close, self._sink)
        Mute.active += 1
        self._patches.callback(lambda: setattr(Mute, "active", Mute.active - 1))
        self._patches.enter_context(_opening_through(self._open))
        self._patches.callback(setattr, os, "open", os.open)
        self._os_open, os.open = os.open, self._open_descriptor  # type: ignore[assignment]
        for descriptor in streams:
            self._mute(descriptor)

    def _open(self, real: Opener, *args: Any, **kwargs: Any) -> IO[Any]:
        file = real(*args, **kwargs)
        self._mute_if_appending(file.fileno())
        return file

    def _open_descriptor(self, *args: Any, **kwargs: Any) -> int:
        self._mute_if_appending(descriptor := self._os_open(*args, **kwargs))
        return descriptor

    def _mute_if_appending(self, descriptor: int) -> None:
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        if self._sink >= 0 and flags & os.O_APPEND and flags & os.O_ACCMODE == os.O_WRONLY:
            self._mute(descriptor)

    def _mute(self, descriptor: int) -> None:
        for entry in [x for x in self._muted if x[0] == descriptor]:  # closed, and used again
            self._muted.remove(entry)
            os.close(entry[1])
        inheritable = os.get_inheritable(descriptor)
        self._muted.append((descriptor, os.dup(descriptor), inheritable))
        os.dup2(self._sink, descriptor, inheritable)

    def end(self) -> None:
        while self._muted:
            descriptor, real, inheritable = self._muted.pop()
            if _is_same(descriptor, self._sink):
                os.dup2(real, descriptor, inheritable)
            os.close(real)
        self._patches.close()
        self._sink = -1


class KeptLogs(contextlib.ExitStack):
    """In here, a file that is opened afresh for writing, and stays open, is a log that goes on.

    At the end it has its earlier content back, without what was written meanwhile.
    """

    def __init__(self) -> None:
        super().__init__()
        self._appending: weakref.WeakSet[IO[Any]] = weakref.WeakSet()
        self._opened: list[tuple[str, str, weakref.ref[IO[Any]]]] = []
        self.callback(self._put_back)
        self.enter_context(_opening_through(self._open))

    def _open(self, real: Opener, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> IO[Any]:
        path = "" if isinstance(file, int) else os.path.realpath(os.fsdecode(file))
        aside = f"{path}.{os.getpid()}-{len(self._opened)}.kept"
        keeps = "w" in mode and "+" not in mode and os.path.isfile(path)
        if keeps := keeps and os.access(os.path.dirname(path), os.W_OK):
            os.rename(path, aside)
        try:
            opened = real(file, mode, *args, **kwargs)
        except BaseException:
            if keeps:
                os.rename(aside, path)
            raise
        if keeps:
            self._opened.append((path, aside, weakref.ref(opened)))
        elif "a" in mode:
            self._appending.add(opened)
        return opened

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Drops what is printed or appended too."""
        self._flush()
        mute = Mute([1, 2, *(file.fileno() for file in self._appending if not file.closed)])
        try:
            yield
        finally:
            self._flush()
            mute.end()

    def _flush(self) -> None:
        for file in (*self._appending, sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                file.flush()

    def _put_back(self) -> None:
        for path, aside, reference in reversed(self._opened):
            with contextlib.suppress(OSError):
                if (file := reference()) is None or file.closed:
                    os.unlink(aside)
                    continue
                file.flush()
                os.replace(aside, path)
                earlier = os.open(path, os.O_WRONLY)
                os.lseek(earlier, 0, os.SEEK_END)
                os.dup2(earlier, file.fileno(), inheritable=False)
                os.close(earlier)


_OPEN = builtins.open


@contextlib.contextmanager
def _opening_through(opener: Opener) -> Iterator[None]:
    real, is_on = builtins.open, True

    def open_(*args: Any, **kwargs: Any) -> IO[Any]:
        # An env may keep this function, as a logging handler does.
        return opener(real, *args, **kwargs) if is_on else _OPEN(*args, **kwargs)

    vars(builtins)["open"] = vars(io)["open"] = open_
    try:
        yield
    finally:
        is_on = False
        if builtins.open is open_:
            vars(builtins)["open"] = vars(io)["open"] = real


def _is_same(descriptor: int, other: int) -> bool:
    try:
        return os.path.sameopenfile(descriptor, other)
    except OSError:
        return False
