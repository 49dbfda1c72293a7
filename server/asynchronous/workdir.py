"""The folder that an env has to itself under ``workdir=True``, and a branch's copy of it."""

import gc
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator

from envloom.server.recovery.held_files import Obstacle
from envloom.shared.asynchronous.folders import Folders
from envloom.shared.system.mounts import mount_privately

MAX_COPY_BYTES, MAX_COPY_ENTRIES = 1 << 30, 100_000


class Workdir:
    def __init__(self, folders: Folders, process: int, *, can_mount: bool) -> None:
        """Makes the folder, and moves this process into it."""
        self._folders, self._can_mount = folders, can_mount
        self._home = self._real_home = folders.of_env(process)  # as seen here, and from outside
        for name in "work", "tmp":
            os.makedirs(f"{self._home}/{name}")
        self._enter(self.path)

    @property
    def path(self) -> str:
        """This is where other processes find the env's working folder."""
        return f"{self._real_home}/work"

    def _enter(self, cwd: str) -> None:
        os.chdir(cwd)
        os.environ["PWD"] = cwd
        os.environ["TMPDIR"] = tempfile.tempdir = f"{self._home}/tmp"

    def check_copy(self) -> None:
        """Raises ``Obstacle`` if a branch cannot have a copy that is exact and its own."""
        size = 0
        for count, entry in enumerate(_entries(self._home), 1):
            status = entry.stat(follow_symlinks=False)
            size += status.st_size
            if size > MAX_COPY_BYTES or count > MAX_COPY_ENTRIES:
                most = f"{MAX_COPY_BYTES:,} bytes or {MAX_COPY_ENTRIES:,} files"
                raise Obstacle(f"its folder has more than {most}, which is the most that is copied")
            if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                raise Obstacle(f"its folder has a pipe, a socket or a device ({entry.name})")
            if entry.is_symlink() and not self._can_mount:
                self._refuse_if_inside(os.readlink(entry))
        for text in () if self._can_mount else _texts_in_memory(self, os.environ, vars(tempfile)):
            self._refuse_if_inside(text)

    def _refuse_if_inside(self, text: str) -> None:
        if f"{self._home}/" in text or text == os.path.basename(self._folders.root):  # in a Path
            raise Obstacle(
                f"it holds its folder's full path ({text[:200]}), by which a branch would write to "
                "its source's files. Use relative paths, or a system that allows user namespaces"
            )

    def move_to_a_copy(self, process: int) -> None:
        """Call it in a new branch, whose source waits meanwhile."""
        cwd, place = os.getcwd(), self._folders.of_branch(process)
        self._source, self._real_home = self._home, f"{place}/{os.path.basename(self._home)}"
        copies: dict[int, str] = {}

        def copy(old: str, new: str) -> None:  # two names of one file stay so
            if (first := copies.setdefault(os.stat(old).st_ino, new)) == new:
                shutil.copy2(old, new)
            else:
                os.link(first, new)

        shutil.copytree(self._home, self._real_home, symlinks=True, copy_function=copy)
        if self._can_mount:
            mount_privately(place, self._folders.envs)
        else:
            self._home = self._real_home
        self._enter(self.in_the_copy(cwd))

    def in_the_copy(self, path: str) -> str:
        """Returns what a path of the source is in this branch."""
        is_inside = f"{path}/".startswith(f"{self._source}/")
        return self._home + path.removeprefix(self._source) if is_inside else path


def _entries(folder: str) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            yield entry
            if entry.is_dir(follow_symlinks=False):
                yield from _entries(entry.path)


def _texts_in_memory(*spared: object) -> Iterator[str]:
    """Yields those that objects hold which were made since the template froze its own."""
    skipped = {id(x) for each in spared for x in (each, getattr(each, "__dict__", None))}
    holders = [x for x in gc.get_objects() if id(x) not in skipped]
    seen = set(map(id, holders)) | skipped
    while holders:
        holder = holders.pop()
        keys = list(holder) if type(holder) is dict else []
        for value in (*gc.get_referents(holder), *keys):
            if type(value) is str:
                yield value
            elif type(value) in (dict, tuple) and not (gc.is_tracked(value) or id(value) in seen):
                seen.add(id(value))
                holders.append(value)
