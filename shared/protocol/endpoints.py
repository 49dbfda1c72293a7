"""Where servers listen and reports go: folders that only their user can enter."""

import contextlib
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
        if found.st_mode & 0o077:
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
            raise ServerGone(f"server {name!r} has died and left a stale socket") from None
        if isinstance(error, OSError):
            raise ServerGone(f"cannot reach server {name!r}: {error}") from None
        raise
    return connection


class Listener:
    """A server's claim on a name. The kernel drops the lock however the server ends."""

    def __init__(self, name: str) -> None:
        self._folder = runtime_folder()
        self._name = check_name(name)
        self._lock = self._claim(self._folder / f"{name}.lock")
        (self._folder / f"{name}.sock").unlink(missing_ok=True)
        self.socket = socket.socket(socket.AF_UNIX)
        with _address(self._folder, name) as address:
            self.socket.bind(address)
        self.socket.listen(128)
        self.socket.setblocking(False)

    def _claim(self, path: Path) -> int:
        while True:
            lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # forks do not inherit this kind
            except OSError:
                os.close(lock)
                raise Refused(
                    f"the name {self._name!r} is in use. Pick another with --name, or run "
                    f"`envloom stop {self._name}`."
                ) from None
            if os.fstat(lock).st_nlink:  # else its last holder removed it before we locked it
                return lock
            os.close(lock)

    def close(self) -> None:
        self.socket.close()
        for suffix in ("sock", "lock"):
            with contextlib.suppress(OSError):
                (self._folder / f"{self._name}.{suffix}").unlink()
        os.close(self._lock)
