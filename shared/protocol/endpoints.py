"""Where servers listen: sockets that only their user can reach."""

import contextlib
import errno
import fcntl
import os
import re
import socket
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from envloom.shared import system
from envloom.shared.errors import Refused, ServerGone
from envloom.shared.options import suggestion

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


def check_name(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"name: expected up to 64 letters, digits, '_', '.' or '-', starting with a letter "
            f"or digit, but received {name!r:.100}"
        )
    return name


def runtime_folder() -> Path:
    if chosen := os.environ.get("ENVLOOM_RUNTIME_DIR"):
        folder = Path(chosen).absolute()
    else:
        # Not XDG_RUNTIME_DIR: that goes at logout, and differs between a shell and a service.
        shared = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
        folder = Path(shared) / f"envloom-{os.geteuid()}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise PermissionError("it is a link, or another user's")
        if found.st_mode & 0o077 and not chosen:  # a chosen one may hold the user's own files
            folder.chmod(0o700)
    except OSError as error:
        raise Refused(
            f"cannot keep sockets in {folder}: {error}. Set ENVLOOM_RUNTIME_DIR to your own folder."
        ) from None
    return folder


def server_names() -> list[str]:
    """The names that have a socket. Some may be stale."""
    return sorted(path.stem for path in runtime_folder().glob("*.sock"))


@contextlib.contextmanager
def _address(folder: Path, name: str) -> Iterator[str]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield system.short_path(descriptor, folder, f"{name}.sock")
    finally:
        os.close(descriptor)


def dial(name: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        with _address(runtime_folder(), check_name(name)) as address:
            connection.settimeout(10)
            connection.connect(address)
            connection.settimeout(None)
        if system.peer_of(connection)[1] != os.geteuid():
            raise PermissionError("it is another user's")
    except BaseException as error:
        connection.close()
        if isinstance(error, FileNotFoundError):
            hint = suggestion(name, server_names()) or " Start one with `envloom serve`."
            raise ServerGone(f"no server is named {name!r}.{hint}") from None
        if isinstance(error, ConnectionRefusedError):
            cure = "Start it again with `envloom serve`."
            raise ServerGone(f"server {name!r} has died and left a stale socket. {cure}") from None
        if isinstance(error, OSError):
            cure = "`envloom status` shows how it is."
            raise ServerGone(f"cannot reach server {name!r}: {error}. {cure}") from None
        raise
    return connection


class Listener:
    """A server's claim on a name. The kernel drops the lock however the server ends.

    It removes only files that it has made, or that a dead server has left.
    """

    def __init__(self, name: str) -> None:
        folder, self._name = runtime_folder(), check_name(name)
        self._own: dict[Path, os.stat_result] = {}
        lock, path = folder / f"{name}.lock", folder / f"{name}.sock"
        self._lock = self._claim(lock)
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            left_by_a_server = lock not in self._own and not os.fstat(self._lock).st_size
            if path.is_socket() and not path.is_symlink() and (left_by_a_server or _is_dead(name)):
                path.unlink()
                if left_by_a_server:
                    self._own[lock] = os.fstat(self._lock)
            if os.path.lexists(path):
                raise Refused(f"{path} is no server's socket. Pick another name with --name.")
            with _address(folder, name) as address:
                self.socket.bind(address)
            self._own = {path: path.lstat(), **self._own}  # the lock goes last
            path.chmod(0o600)
            self.socket.listen(128)
            self.socket.setblocking(False)
        except BaseException:
            self.close()
            raise

    def _claim(self, path: Path) -> int:
        while True:
            is_new = not os.path.lexists(path)
            lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # forks do not inherit this kind
            except OSError:
                os.close(lock)
                raise Refused(
                    f"the name {self._name!r} is in use. Pick another with --name, or run "
                    f"`envloom stop {self._name}`."
                ) from None
            if os.fstat(lock).st_nlink:  # else its last holder removed it before we locked it
                if is_new:
                    self._own[path] = os.fstat(lock)
                return lock
            os.close(lock)

    def close(self) -> None:
        for path, made in self._own.items():
            with contextlib.suppress(OSError):
                if os.path.samestat(made, path.lstat()):  # not another's that took its place
                    path.unlink()
        self.socket.close()
        os.close(self._lock)


def _is_dead(name: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe, _address(runtime_folder(), name) as address:
        probe.setblocking(False)
        return probe.connect_ex(address) == errno.ECONNREFUSED
