"""The one writer of the files that envloom saves. docs/files.md has what it promises.

The contents go to a draft beside the file, which takes the file's name only when it is whole.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from blake3 import blake3

StrPath = str | os.PathLike[str]
Chunks = Iterable[bytes | memoryview]


def write_file(path: StrPath, chunks: Chunks, *, private: bool) -> None:
    """Write a file that the user has named, whole or not at all. Raises OSError.

    A new file is its owner's alone if ``private``, and one that is there keeps its permissions.
    Links are followed, and a pipe or a terminal is written into.
    """
    with _errors_naming(path):
        old = _writable_status(path)
        if old and not stat.S_ISREG(old.st_mode):
            return _write_stream(path, chunks)
        target = Path(os.path.realpath(path))
        with _draft(target, chunks, private=private or old is not None) as draft:
            if old:
                _copy_permissions(target, old, draft.name)
            os.fsync(draft.fileno())
            os.replace(draft.name, target)
        with contextlib.suppress(OSError), _opened(target.parent, os.O_RDONLY) as folder:
            os.fsync(folder)  # so that the new name outlasts a power cut, where that can be had


def write_new_file(path: Path, chunks: Chunks, *, private: bool, number_at: int) -> Path:
    """Write a file whose name envloom has chosen, and return its path. Nothing is replaced.

    If the name is taken, "-2", "-3" and so on is put in at the index ``number_at``.
    """
    with _errors_naming(path), _draft(path, chunks, private=private) as draft:
        free, number = path, 1
        while not _claim(free):
            number += 1
            free = path.with_name(f"{path.name[:number_at]}-{number}{path.name[number_at:]}")
        try:
            os.replace(draft.name, free)
        except OSError:
            free.unlink()
            raise
    return free


def check_writable(path: StrPath) -> None:
    """Raise the OSError that ``write_file`` would begin with, before long work is done for it."""
    with _errors_naming(path):
        old = _writable_status(path)
        if old is None or stat.S_ISREG(old.st_mode):
            with _draft(Path(os.path.realpath(path)), [], private=True):
                pass


@contextlib.contextmanager
def _errors_naming(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


@contextlib.contextmanager
def _opened(path: StrPath, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _writable_status(path: StrPath) -> os.stat_result | None:
    try:
        found = os.stat(path)
    except FileNotFoundError:
        if not os.path.basename(path):  # "runs/" must not become a file
            raise
        return None
    if stat.S_ISDIR(found.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if stat.S_ISSOCK(found.st_mode) or stat.S_ISBLK(found.st_mode):
        raise OSError(errno.EINVAL, "Is a socket or a disk, not a file")
    if not os.access(path, os.W_OK, effective_ids=True):  # a rename would not ask
        raise OSError(errno.EACCES, "Is read-only")
    return found


def _write_stream(path: StrPath, chunks: Chunks) -> None:
    # A pipe that nobody reads is then an error, and not a wait without end.
    with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY), "wb") as stream:
        os.set_blocking(stream.fileno(), True)
        stream.writelines(chunks)


def _claim(path: Path) -> bool:
    try:
        with _opened(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL):
            return True
    except FileExistsError:
        return False


@contextlib.contextmanager
def _draft(target: Path, chunks: Chunks, *, private: bool) -> Iterator[BinaryIO]:
    """A written file beside the target. Its lock tells that its writer lives, on any machine."""
    prefix = f".envloom-{blake3(os.fsencode(target.name)).hexdigest(4)}-"
    _remove_abandoned(target.parent, prefix)
    mode = 0o600 if private else 0o666
    while True:
        name = target.with_name(f"{prefix}{secrets.token_hex(8)}.tmp")
        try:
            with open(name, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as draft:
                with contextlib.suppress(OSError):  # some file systems have no locks
                    fcntl.flock(draft, fcntl.LOCK_EX)
                if name.exists():  # else another writer removed it before it was locked
                    draft.writelines(chunks)
                    draft.flush()
                    yield draft
                    return
        finally:
            with contextlib.suppress(OSError):
                name.unlink()


def _remove_abandoned(folder: Path, prefix: str) -> None:
    flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    for name in folder.glob(f"{prefix}*.tmp"):
        with contextlib.suppress(OSError), _opened(name, flags) as draft:
            fcntl.flock(draft, fcntl.LOCK_EX | fcntl.LOCK_NB)
            name.unlink()


def _copy_permissions(source: Path, old: os.stat_result, draft: str) -> None:
    for owner in -1, old.st_uid:  # only root may give a file away
        with contextlib.suppress(OSError):
            os.chown(draft, owner, old.st_gid)
    with contextlib.suppress(OSError):  # some file systems have no modes
        shutil.copystat(source, draft)  # access control lists too
        os.utime(draft)
        if os.stat(draft).st_gid != old.st_gid:  # another group gets none of that group's rights
            os.chmod(draft, stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG)
