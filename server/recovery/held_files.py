"""A standby lets go of the files that its worker's envs hold, and opens them when it wakes.

Otherwise it would keep a lock, or a deleted file's room, after its worker has closed the file.
"""

import contextlib
import fcntl
import os
import socket
import stat
from typing import NamedTuple

from envloom.shared import system
from envloom.shared.system.effects import HARMLESS_DEVICES
from envloom.shared.system.mappings import shared_mappings

_NETLINK, _NETLINK_KOBJECT_UEVENT = 16, 15


class Obstacle(Exception):
    """The message says why a worker can have no standby."""


class HeldFile(NamedTuple):
    """This is a reader, a log or a folder, as it was at a standby's fork."""

    path: str
    inode: int
    flags: int
    offset: int | None  # for a log: where its next line goes, if that is known
    lock: int  # the kind of `flock` that it had, or 0

    @property
    def is_log(self) -> bool:
        return self.flags & os.O_ACCMODE == os.O_WRONLY


def held_files(descriptors: set[int], inherited: set[int], holds: str) -> dict[int, HeldFile]:
    """Describes the envs' descriptors. Raises ``Obstacle`` if a copy could not go on with one.

    The ``inherited`` ones are the template's too, and so stay as they are. ``holds`` begins the
    obstacle's sentence.
    """
    files = {x for x in descriptors if stat.S_ISREG(os.fstat(x).st_mode)}
    descriptors = descriptors - {x for x in files if system.is_scratch_file(x)}
    found, shared = {}, {os.fstat(x)[1:3] for x in inherited & system.open_descriptors()}
    mapped = {x.name for x in shared_mappings()} if descriptors else set()
    for descriptor in descriptors:
        status, flags = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
        name, access = system.descriptor_name(descriptor), flags & os.O_ACCMODE
        if status[1:3] in shared or os.isatty(descriptor) or name in HARMLESS_DEVICES:
            continue
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            if not (stat.S_ISSOCK(status.st_mode) and _watches_for_devices(descriptor)):
                kind = "device" if name.startswith("/dev/") else "connection"
                raise Obstacle(f"{holds} a {kind} ({name})")
        elif access == os.O_RDWR:  # a copy would write back what it has cached of a database
            if name.removesuffix(" (deleted)") not in mapped:
                raise Obstacle(f"{holds} a file that is read and written ({name})")
        elif not status.st_nlink:
            raise Obstacle(f"{holds} a file that has no name ({name})")
        else:
            offset = status.st_size if access or flags & os.O_PATH else os.lseek(descriptor, 0, 1)
            found[descriptor] = HeldFile(
                name, status.st_ino, flags, offset, system.lock_of(descriptor)
            )
    return found


def _watches_for_devices(descriptor: int) -> bool:
    """Tells whether this socket only hears of new devices, as those of ``pygame.init()`` do."""
    blocks, watcher = os.get_blocking(descriptor), socket.socket(fileno=descriptor)
    try:
        return (watcher.family, watcher.proto) == (_NETLINK, _NETLINK_KOBJECT_UEVENT)
    finally:
        os.set_blocking(watcher.detach(), blocks)  # a default timeout would have changed it


def let_go(files: dict[int, HeldFile]) -> None:
    """Closes them, and keeps their numbers. Until ``reopen``, reads fail and writes are lost."""
    for descriptor in files:
        system.move_descriptor(os.open(os.devnull, os.O_WRONLY), descriptor)


def reopen(files: dict[int, HeldFile]) -> None:
    """Opens those that are still under their names, with the places and locks that they had."""
    for descriptor, file in files.items():
        with contextlib.suppress(OSError):
            if os.stat(file.path).st_ino == file.inode:
                system.move_descriptor(os.open(file.path, file.flags), descriptor)
                os.lseek(descriptor, *((0, os.SEEK_END) if file.is_log else (file.offset or 0, 0)))
                if file.lock:
                    fcntl.flock(descriptor, file.lock | fcntl.LOCK_NB)
